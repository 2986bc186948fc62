"""A call without options, checked and planned for given layouts."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torch import Tensor

from .._checks import resolve_scale
from .._gpu import gpu_of
from .._operand import Operand, in_reach
from .plan import Plan, make_plan
from .problem import UNBOUNDED, Call, Problem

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

    def run(self, q: Tensor, k: Tensor, v: Tensor, lse: Tensor | None) -> Tensor:
        out = q.new_empty_strided(self.out_shape, self.out_strides)
        self.plan.method.run(Call(q, k, v), self.scale, out, lse)
        return out

    def reordered(self, tensor: Tensor) -> Tensor:
        """From the caller's order of dimensions to the plan's, or back."""
        return tensor.transpose(1, 2) if self.heads_first else tensor


def to_operand(layout: Any, heads_first: bool) -> Operand:
    """From an aligned tensor's shape, strides, dtype and device."""
    return Operand(_ordered(layout[0], heads_first), _ordered(layout[1], heads_first), layout[2], layout[3], True)


@lru_cache(maxsize=4096)
def prepare(
    q: Any, k: Any, v: Any, scale: float | None, causal: bool, strategy: str, convention: int
) -> Prepared | None:
    """None if the reference runs, or a tensor has to be copied or broadcast."""
    if strategy == "reference" or any(len(x[0]) != 4 or x[0][3] % 8 for x in (q, k, v)):
        return None
    like_torch = convention != OURS
    q, k, v = (to_operand(x, like_torch) for x in (q, k, v))
    if not all(map(in_reach, (q, k, v))) or (convention == TORCH and q.shape[2] != k.shape[2]):
        return None
    problem = Problem(q, k, v, None, None, None, causal, (UNBOUNDED, UNBOUNDED), None, strategy, like_torch)
    plan = make_plan(problem, gpu_of(q.device))
    out_layout = (_ordered(x, like_torch) for x in plan.out_layout)
    return Prepared(plan, resolve_scale("scale", scale, q.shape[3]), like_torch, *out_layout)


def _ordered(sizes: tuple[int, ...], heads_first: bool) -> tuple[int, ...]:
    return (sizes[0], sizes[2], sizes[1], *sizes[3:]) if heads_first else sizes
