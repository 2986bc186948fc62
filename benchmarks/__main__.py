import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch

from builder.local import load_build

from . import changes, host, plot, report, summary
from .shapes import EXACT_MODELS, GRID, GUARDED, MODELS, OFF_GRID

SUITES = (
    "host",
    "exact",
    "backward",
    "shapes",
    "options",
    "everyday",
    "blocks",
    "sweep",
    "varlen_training",
    "sm80",
    "serving",
    "fp8",
    "topk",
    "model",
    "batching",
    "diffusion",
    "quantized",
    "mla",
    "scaling",
)
PLOTS = {"exact": "Exact attention", "backward": "The backward pass", "quantized": "Quantized attention"}


def measure(suites: list[str]) -> dict[str, Any]:
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a GPU, and torch sees none.")
    # Imported late: they need Triton's timer, which a CPU build of torch lacks.
    from . import (
        backward,
        blocks,
        everyday,
        forward,
        fp8,
        mla,
        options,
        overheads,
        quantized,
        scaling,
        serving,
        sweep,
        topk,
        varlen_training,
    )

    lib = load_build()
    torch.manual_seed(0)
    cudnn = torch.backends.cudnn.version() or 0
    machine = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "cudnn": f"{cudnn // 10000}.{cudnn // 100 % 100}",
    }
    results: dict[str, Any] = {"machine": machine}
    if "host" in suites:
        print("Timing the host", file=sys.stderr, flush=True)
        results["host"] = host.measure(lib)
    if "exact" in suites:
        print("Timing exact attention", file=sys.stderr, flush=True)
        results["exact"] = {
            "overheads": overheads.measure(lib),
            "grid": [forward.measure(lib, shape) for shape in GRID],
            "off_grid": [forward.measure(lib, shape) for shape in OFF_GRID],
        }
    if "backward" in suites:
        print("Timing the backward pass", file=sys.stderr, flush=True)
        results["backward"] = {"grid": [backward.measure(lib, x) for x in GRID], "scratch": backward.scratch(lib)}
    if "shapes" in suites:
        print("Timing both passes on models' shapes", file=sys.stderr, flush=True)
        results["shapes"] = [
            [{"model": name, **direction.measure(lib, shape)} for name, shape in (EXACT_MODELS | MODELS).items()]
            for direction in (forward, backward)
        ]
    if "options" in suites:
        print("Timing masks, windows and float32", file=sys.stderr, flush=True)
        results["options"] = options.measure(lib)
    for suite, module in (
        ("everyday", everyday),
        ("blocks", blocks),
        ("sweep", sweep),
        ("varlen_training", varlen_training),
    ):
        if suite in suites:
            print(f"Timing both passes: {suite}", file=sys.stderr, flush=True)
            results[suite] = module.measure(lib)
    if "sm80" in suites:
        print("Timing the mma.sync kernel", file=sys.stderr, flush=True)
        results["sm80"] = [forward.measure_sm80(lib, shape) for shape in GRID if shape.length == 4096]
    if "serving" in suites:
        print("Timing decode, pages and varlen", file=sys.stderr, flush=True)
        results["serving"] = serving.measure(lib)
    if "topk" in suites:
        print("Timing top-k attention and FlashMLA's functions", file=sys.stderr, flush=True)
        results["topk"] = topk.measure(lib)
    if "fp8" in suites:
        print("Timing FP8 tensors and caches", file=sys.stderr, flush=True)
        results["fp8"] = fp8.measure(lib)
    if "model" in suites:
        print("Timing whole models", file=sys.stderr, flush=True)
        # Only these two suites need transformers.
        from . import model

        results["model"] = model.measure(lib)
    if "batching" in suites:
        print("Timing continuous batching", file=sys.stderr, flush=True)
        from . import batching

        results["batching"] = batching.measure()
    if "diffusion" in suites:
        print("Timing diffusion models", file=sys.stderr, flush=True)
        # Only this suite needs diffusers.
        from . import diffusion

        results["diffusion"] = diffusion.measure(lib)
    if "quantized" in suites:
        print("Timing quantized attention", file=sys.stderr, flush=True)
        results["quantized"] = {
            "grid": [quantized.measure(lib, shape) for shape in GRID if shape.head_dim <= 128],
            "models": [{"model": name, **quantized.measure(lib, shape)} for name, shape in MODELS.items()],
            "guard": [quantized.guard_costs(lib, shape) for shape in GUARDED],
            "bandwidths": quantized.bandwidths(lib),
            "scratch": quantized.scratch(lib),
        }
    if "mla" in suites:
        print("Timing MLA", file=sys.stderr, flush=True)
        results["mla"] = mla.measure(lib)
    if "scaling" in suites:
        print("Timing each family at ten times its size", file=sys.stderr, flush=True)
        results["scaling"] = scaling.measure(lib)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time the build beside its peers.")
    parser.add_argument("--output", type=Path, default=Path("results"), help="where the figures and plots go")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES, help="by default, all")
    parser.add_argument("--redraw", type=Path, metavar="JSON", help="report an earlier run; needs no GPU")
    parser.add_argument("--against", type=Path, metavar="JSON", help="also say what changed since that run")
    arguments = parser.parse_args()

    earlier = json.loads(arguments.against.read_text()) if arguments.against else None
    results = json.loads(arguments.redraw.read_text()) if arguments.redraw else measure(arguments.suites)
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "speed.json").write_text(json.dumps(results, indent=1) + "\n")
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
