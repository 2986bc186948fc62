"""The way of an eager call that has no options. Only the first with its layouts is checked and planned."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._library import autocast_dtype, may_skip_dispatcher
from .._operand import ALIGNMENT
from ..backward.plain import PlainAttention
from .prepared import Prepared, prepare
from .problem import Call


def attend_plainly(q: Any, k: Any, v: Any, scale: Any, causal: Any, strategy: Any, convention: int) -> Tensor | None:
    """None for whatever is unusual or wrong. The long way then does the work, or raises the error."""
    if not may_skip_dispatcher() or forward_ad._current_level >= 0:
        return None
    if type(q) is not Tensor or type(k) is not Tensor or type(v) is not Tensor:
        return None
    if q.is_neg() or k.is_neg() or v.is_neg():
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
    if prepared is None or autocast_dtype(q) not in (None, q.dtype):
        return None
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return _with_gradients(q, k, v, prepared)
    out = q.new_empty_strided(prepared.out_shape, prepared.out_strides)
    prepared.plan.method.run(Call(q, k, v), prepared.scale, out, None)
    return out


def _with_gradients(q: Tensor, k: Tensor, v: Tensor, prepared: Prepared) -> Tensor:
    if prepared.heads_first:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out: Tensor = PlainAttention.apply(q, k, v, prepared)
    return out.transpose(1, 2) if prepared.heads_first else out
