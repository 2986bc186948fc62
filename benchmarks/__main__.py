import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch

from builder.local import load_build

from . import changes, plot, report, summary
from .data_file import save
from .suites import SUITES

PLOTS = {"exact": "Exact attention", "backward": "The backward pass", "quantized": "Quantized attention"}
LIBRARIES = (
    "triton",
    "transformers",
    "diffusers",
    "flash_attn_3",
    "flash_attn",
    "sageattention",
    "flashinfer",
    "flash_mla",
)


def describe_machine() -> dict[str, str]:
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a GPU, and torch sees none.")
    cudnn = torch.backends.cudnn.version() or 0
    return {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "cudnn": f"{cudnn // 10000}.{cudnn // 100 % 100}",
    }


def measure(suites: list[str], path: Path, resumes: bool) -> dict[str, Any]:
    """The results are saved after each suite, so a run that fails late loses little."""
    machine, lib = describe_machine(), load_build()
    results: dict[str, Any] = json.loads(path.read_text()) if resumes else {"machine": machine, "versions": {}}
    if results["machine"] != machine:
        sys.exit(f"{path} is from another machine: {results['machine']}")
    for name, suite in SUITES.items():
        if name in suites and name not in results:
            print(f"Timing the suite {name}", file=sys.stderr, flush=True)
            torch.manual_seed(0)
            results[name] = suite(lib)
            used = {x: getattr(sys.modules.get(x), "__version__", None) for x in LIBRARIES}
            results["versions"] |= {library: version for library, version in used.items() if version}
            save(results, path)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time the build beside its peers.")
    parser.add_argument("--output", type=Path, default=Path("results"), help="where the figures and plots go")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES), help="by default, all")
    parser.add_argument("--resume", action="store_true", help="keep the suites that the output already has")
    parser.add_argument("--redraw", type=Path, metavar="JSON", help="report an earlier run; needs no GPU")
    parser.add_argument("--against", type=Path, metavar="JSON", help="also say what changed since that run")
    arguments = parser.parse_args()

    earlier = json.loads(arguments.against.read_text()) if arguments.against else None
    arguments.output.mkdir(parents=True, exist_ok=True)
    path = arguments.output / "speed.json"
    if arguments.redraw:
        save(results := json.loads(arguments.redraw.read_text()), path)
    else:
        results = measure(arguments.suites, path, arguments.resume)
    text = report.tables(results)
    if gains := list(summary.gains(results)):
        text = f"{summary.table_of_gains(results)}\n\n{text}"
        plot.draw_gains(
            gains, f"Speed over the fastest peer, {results['machine']['gpu']}", arguments.output / "gains.png"
        )
    (arguments.output / "speed.md").write_text(text, encoding="utf-8")
    for suite in results.keys() & PLOTS.keys():
        title = f"{PLOTS[suite]}, bfloat16, {results['machine']['gpu']}"
        plot.draw(results[suite]["grid"], title, arguments.output / f"{suite}.png")
    if models := [x for suite in ("model", "diffusion") for x in results.get(suite, []) if not x.get("new_lengths")]:
        plot.draw_models(
            models, f"Whole models, bfloat16, {results['machine']['gpu']}", arguments.output / "models.png"
        )
    print(text)
    if earlier:
        print(changes.table_of_changes(earlier, results))


if __name__ == "__main__":
    main()
