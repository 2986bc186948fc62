"""The suites of a run, in their order."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import (
    backward,
    blocks,
    everyday,
    forward,
    fp8,
    host,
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
from .shapes import EXACT_MODELS, GRID, GUARDED, MODELS, OFF_GRID


def _exact(lib: ModuleType) -> dict[str, Any]:
    return {
        "overheads": overheads.measure(lib),
        "grid": [forward.measure(lib, shape) for shape in GRID],
        "off_grid": [forward.measure(lib, shape) for shape in OFF_GRID],
    }


def _backward(lib: ModuleType) -> dict[str, Any]:
    return {"grid": [backward.measure(lib, shape) for shape in GRID], "scratch": backward.scratch(lib)}


def _shapes(lib: ModuleType) -> list[Any]:
    return [
        [{"model": name, **measure(lib, shape)} for name, shape in (EXACT_MODELS | MODELS).items()]
        for measure in (forward.measure, backward.measure)
    ]


def _sm80(lib: ModuleType) -> list[Any]:
    return [forward.measure_sm80(lib, shape) for shape in GRID if shape.length == 4096]


def _quantized(lib: ModuleType) -> dict[str, Any]:
    return {
        "grid": [quantized.measure(lib, shape) for shape in GRID if shape.head_dim <= 128],
        "models": [{"model": name, **quantized.measure(lib, shape)} for name, shape in MODELS.items()],
        "guard": [quantized.guard_costs(lib, shape) for shape in GUARDED],
        "bandwidths": quantized.bandwidths(lib),
        "scratch": quantized.scratch(lib),
    }


# These three import late, so that the others run without transformers and diffusers.
def _model(lib: ModuleType) -> list[Any]:
    from . import model

    return model.measure(lib)


def _batching(lib: ModuleType) -> list[Any]:
    from . import batching

    return batching.measure()


def _diffusion(lib: ModuleType) -> list[Any]:
    from . import diffusion

    return diffusion.measure(lib)


SUITES: dict[str, Callable[[ModuleType], Any]] = {
    "host": host.measure,
    "exact": _exact,
    "backward": _backward,
    "shapes": _shapes,
    "options": options.measure,
    "everyday": everyday.measure,
    "blocks": blocks.measure,
    "sweep": sweep.measure,
    "varlen_training": varlen_training.measure,
    "sm80": _sm80,
    "serving": serving.measure,
    "fp8": fp8.measure,
    "topk": topk.measure,
    "model": _model,
    "batching": _batching,
    "diffusion": _diffusion,
    "quantized": _quantized,
    "mla": mla.measure,
    "scaling": scaling.measure,
}
