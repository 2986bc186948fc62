import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch

from builder.local import load_build

from . import report


def measure() -> dict[str, Any]:
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a GPU, and torch sees none.")
    # Imported late: they need Triton's timer, which a CPU build of torch lacks.
    from . import forward, overheads

    lib = load_build()
    torch.manual_seed(0)
    cudnn = torch.backends.cudnn.version() or 0
    machine = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "cudnn": f"{cudnn // 10000}.{cudnn // 100 % 100}",
    }
    results: dict[str, Any] = {"machine": machine, "overheads": overheads.measure(lib)}
    for suite, shapes in (("grid", forward.GRID), ("off_grid", forward.OFF_GRID)):
        print(f"Timing {len(shapes)} shapes ({suite})", file=sys.stderr, flush=True)
        results[suite] = [forward.measure(lib, shape) for shape in shapes]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time the build beside its peers.")
    parser.add_argument("--output", type=Path, default=Path("results"), help="where speed.json, .md and .png go")
    parser.add_argument("--redraw", type=Path, metavar="JSON", help="report an earlier run; needs no GPU")
    arguments = parser.parse_args()

    results = json.loads(arguments.redraw.read_text()) if arguments.redraw else measure()
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "speed.json").write_text(json.dumps(results, indent=1) + "\n")
    text = report.tables(results)
    (arguments.output / "speed.md").write_text(text, encoding="utf-8")
    report.plot(results, arguments.output / "speed.png")
    print(text)


if __name__ == "__main__":
    main()
