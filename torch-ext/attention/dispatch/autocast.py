"""Casting inputs as autocast asks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..runtime.torch_private import is_any_autocast_enabled, without_autocast
from .library import LIBRARY


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    if not is_any_autocast_enabled():
        return None
    device_type = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else None
    if device_type is not None and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def autocast_inputs(*tensors: Tensor) -> tuple[Tensor, ...]:
    dtype = autocast_dtype(tensors[0]) if is_any_autocast_enabled() else None
    if dtype is None:
        return tensors
    return tuple(x.to(dtype) if x.dtype in (torch.float16, torch.bfloat16, torch.float32) else x for x in tensors)


def cast_first_under_autocast(op: Any) -> None:
    """This is for an op that users call directly. Its other tensors are written to, or already quantized."""

    def cast(first: Tensor, *others: Any) -> Any:
        (first,) = autocast_inputs(first) if first.dtype == torch.float32 else (first,)
        with without_autocast():
            return op(first, *others)

    for key in ("AutocastCPU", "AutocastCUDA"):
        LIBRARY.impl(op, cast, key)
