"""A call without options, checked and planned for given layouts."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from .._checks import resolve_scale
from .._gpu import gpu_of
from .._operand import Operand, in_reach
from .plan import Plan, make_plan
from .problem import UNBOUNDED, Problem

# How the heads and the rows are ordered, and a causal mask aligned: as in `attention`, or as in torch's function.
OURS, TORCH, TORCH_GROUPED = range(3)


@dataclass(frozen=True, eq=False)
class Prepared:
    """The kernels take the tensors as they lie. They read addresses alone, and so need no transposed views."""

    plan: Plan
    scale: float
    heads_first: bool
    out_shape: tuple[int, ...]
    out_strides: tuple[int, ...]


@lru_cache(maxsize=4096)
def prepare(
    q: Any, k: Any, v: Any, scale: float | None, causal: bool, strategy: str, convention: int
) -> Prepared | None:
    """From aligned tensors' shapes, strides, dtypes and devices. None if no kernel takes them as they are."""
    if strategy == "reference" or any(len(x[0]) != 4 or x[0][3] % 8 for x in (q, k, v)):
        return None
    like_torch = convention != OURS
    q, k, v = (Operand(_ordered(x[0], like_torch), _ordered(x[1], like_torch), x[2], x[3], True) for x in (q, k, v))
    if not all(map(in_reach, (q, k, v))) or (convention == TORCH and q.shape[2] != k.shape[2]):
        return None
    problem = Problem(q, k, v, None, None, None, causal, (UNBOUNDED, UNBOUNDED), None, strategy, like_torch)
    plan = make_plan(problem, gpu_of(q.device))
    out_layout = (_ordered(x, like_torch) for x in plan.out_layout)
    return Prepared(plan, resolve_scale("scale", scale, q.shape[3]), like_torch, *out_layout)


def _ordered(sizes: tuple[int, ...], heads_first: bool) -> tuple[int, ...]:
    return (sizes[0], sizes[2], sizes[1], *sizes[3:]) if heads_first else sizes
