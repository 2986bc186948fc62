"""The suites of a run. Each imports its module late: they need Triton's timer, and some transformers or diffusers."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from .shapes import EXACT_MODELS, GRID, GUARDED, MODELS, OFF_GRID

Suite = Callable[[ModuleType], Any]


def _module(name: str) -> Any:
    return import_module(f".{name}", __package__)


def _plain(name: str, lib: ModuleType) -> Any:
    return _module(name).measure(lib)


def _exact(lib: ModuleType) -> dict[str, Any]:
    forward = _module("forward")
    return {
        "overheads": _plain("overheads", lib),
        "grid": [forward.measure(lib, shape) for shape in GRID],
        "off_grid": [forward.measure(lib, shape) for shape in OFF_GRID],
    }


def _backward(lib: ModuleType) -> dict[str, Any]:
    backward = _module("backward")
    return {"grid": [backward.measure(lib, shape) for shape in GRID], "scratch": backward.scratch(lib)}


def _shapes(lib: ModuleType) -> list[Any]:
    return [
        [{"model": name, **direction.measure(lib, shape)} for name, shape in (EXACT_MODELS | MODELS).items()]
        for direction in (_module("forward"), _module("backward"))
    ]


def _sm80(lib: ModuleType) -> list[Any]:
    return [_module("forward").measure_sm80(lib, shape) for shape in GRID if shape.length == 4096]


def _quantized(lib: ModuleType) -> dict[str, Any]:
    quantized = _module("quantized")
    return {
        "grid": [quantized.measure(lib, shape) for shape in GRID if shape.head_dim <= 128],
        "models": [{"model": name, **quantized.measure(lib, shape)} for name, shape in MODELS.items()],
        "guard": [quantized.guard_costs(lib, shape) for shape in GUARDED],
        "bandwidths": quantized.bandwidths(lib),
        "scratch": quantized.scratch(lib),
    }


def _plain_suites(*names: str) -> dict[str, Suite]:
    return {name: partial(_plain, name) for name in names}


SUITES: dict[str, Suite] = {
    **_plain_suites("host"),
    "exact": _exact,
    "backward": _backward,
    "shapes": _shapes,
    **_plain_suites("options", "everyday", "blocks", "sweep", "varlen_training"),
    "sm80": _sm80,
    **_plain_suites("serving", "fp8", "topk", "model"),
    "batching": lambda lib: _module("batching").measure(),
    **_plain_suites("diffusion"),
    "quantized": _quantized,
    **_plain_suites("mla", "scaling"),
}
