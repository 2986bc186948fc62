"""The way of an eager call that has no options. Only the first with its layouts is checked and planned.

It returns None for whatever is unusual or wrong, and the long way then does the work or raises the error.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._checks import resolve_scale
from .._gpu import gpu_of
from .._library import may_skip_dispatcher
from .._operand import ALIGNMENT, Operand, in_reach
from .plan import Method, make_plan
from .problem import UNBOUNDED, Call, Problem

# How the heads and the rows are ordered, and a causal mask aligned: as in `attention`, or as in torch's function.
OURS, TORCH, TORCH_GROUPED = range(3)


class Prepared(NamedTuple):
    method: Method
    scale: float
    out_shape: tuple[int, ...]
    out_strides: tuple[int, ...]


def attend_plainly(q: Any, k: Any, v: Any, scale: Any, causal: Any, strategy: Any, convention: int) -> Tensor | None:
    if not may_skip_dispatcher(q, k, v) or torch._C._is_any_autocast_enabled() or forward_ad._current_level >= 0:
        return None
    # As keys, True, 1 and 1.0 are equal.
    if type(causal) is not bool or type(strategy) is not str or not (scale is None or type(scale) is float):
        return None
    try:
        if not q.is_cuda or (q.data_ptr() | k.data_ptr() | v.data_ptr()) % ALIGNMENT:
            return None
        prepared = prepare(
            (q.shape, q.stride(), q.dtype, q.device),
            (k.shape, k.stride(), k.dtype, k.device),
            (v.shape, v.stride(), v.dtype, v.device),
            scale,
            causal,
            strategy,
            convention,
        )
    except (RuntimeError, TypeError, ValueError):
        return None
    if prepared is None:
        return None
    out: Tensor = q.new_empty_strided(prepared.out_shape, prepared.out_strides)
    prepared.method.run(Call(q, k, v), prepared.scale, out, None)
    return out


@lru_cache(maxsize=4096)
def prepare(q: Any, k: Any, v: Any, scale: float | None, causal: bool, strategy: str, convention: int) -> Prepared | None:
    """None unless kernels take the tensors as they lie. They read addresses alone, and so need no transposed views."""

    def ordered(sizes: tuple[int, ...]) -> tuple[int, ...]:
        return sizes if convention == OURS else (sizes[0], sizes[2], sizes[1], sizes[3])

    if strategy == "reference" or any(len(x[0]) != 4 or x[0][3] % 8 for x in (q, k, v)):
        return None
    q, k, v = (Operand(ordered(x[0]), ordered(x[1]), x[2], x[3], True) for x in (q, k, v))
    if not all(map(in_reach, (q, k, v))) or (convention == TORCH and q.shape[2] != k.shape[2]):
        return None
    problem = Problem(q, k, v, None, None, None, causal, (UNBOUNDED, UNBOUNDED), None, strategy, convention != OURS)
    plan = make_plan(problem, gpu_of(q.device))
    return Prepared(plan.method, resolve_scale("scale", scale, q.shape[3]), *map(ordered, plan.out_layout))
