"""Throughput of exact attention."""

from dataclasses import asdict
from functools import partial
from types import ModuleType
from typing import Any

from .peers import Contender, available_peers
from .shapes import Shape
from .timing import throughputs


def measure_sm80(lib: ModuleType, shape: Shape) -> dict[str, Any]:
    """The mma.sync kernel, beside the peer that uses the same instructions."""
    attend = partial(lib.attention, strategy="sm80")
    contenders = {
        "sm80": Contender(lambda q, k, v, causal: attend(q, k, v, causal=causal)),
        "FA2": available_peers()["FA2"],
    }
    return {**asdict(shape), "tflops": throughputs(contenders, shape)}


def measure(lib: ModuleType, shape: Shape) -> dict[str, Any]:
    """One row: each contender's TFLOP/s."""
    contenders = {"ours": Contender(lambda q, k, v, causal: lib.attention(q, k, v, causal=causal))}
    contenders |= available_peers()
    if shape.head_dim != shape.value_dim:
        del contenders["FA2"]
    return {**asdict(shape), "tflops": throughputs(contenders, shape)}
