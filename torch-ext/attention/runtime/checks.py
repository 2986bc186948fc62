"""Checks of shapes and values that the kernel families share. Sizes may be symbolic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .device import HOPPER, OLDEST, Capability, Gpu
from .operand import Array, dtype_name

FLOAT32 = torch.finfo(torch.float32)
HALVES = (torch.float16, torch.bfloat16)
STRATEGIES = ("auto", "sm90", "sm80", "reference")


def require_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if isinstance(value, Tensor) or value not in choices:
        raise ValueError(f"{name} is {shown(value)}; it must be {' or '.join(map(repr, choices))}")


def shown(value: object) -> str:
    """Printing a tensor would wait for the GPU."""
    return "a Tensor" if isinstance(value, Tensor) else repr(value)


def check_shapes(q: Sequence[int], k: Sequence[int], v: Sequence[int], max_head_dim: int, names: Sequence[str]) -> None:
    """The shapes are (B, Sq, Hq, D), (B, Sk, Hkv, D) and (B, Sk, Hkv, Dv)."""
    q_name, k_name, v_name = names[:3]
    (sequences, _, heads, head_dim), (_, keys, kv_heads, _) = q, k
    for name, size in ((q_name, head_dim), (v_name, v[3])):
        if not 1 <= size <= max_head_dim:
            raise ValueError(f"{name} has head size {size}; it must be 1 to {max_head_dim}")
    for name, what, size, wanted, source in (
        (k_name, "batch size", k[0], sequences, q_name),
        (k_name, "head size", k[3], head_dim, q_name),
        (v_name, "batch size", v[0], sequences, q_name),
        (v_name, "length", v[1], keys, k_name),
        (v_name, "head count", v[2], kv_heads, k_name),
    ):
        if size != wanted:
            raise ValueError(f"{name} has {what} {size}; it must be {wanted}, like {source}'s")
    if heads != 0 and (kv_heads == 0 or heads % kv_heads != 0):
        raise ValueError(f"{k_name} and {v_name} have {kv_heads} heads; that must divide {q_name}'s {heads} heads")


def check_tensor(
    name: str,
    tensor: Array,
    dtypes: Sequence[torch.dtype],
    beside: Array,
    shape: Sequence[int] | None = None,
    like: str = "",
) -> None:
    if tensor.dtype not in dtypes:
        wanted = " or ".join(map(dtype_name, dtypes)) + f", like {like}" * bool(like)
        raise TypeError(f"{name} is {dtype_name(tensor.dtype)}; it must be {wanted}")
    if tensor.device != beside.device:
        raise ValueError(f"{name} is on {tensor.device}; it must be on {beside.device}, like the other tensors")
    if shape is not None and tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {tuple(shape)}")


def check_mask(name: str, mask: Array, beside: Array, scores: tuple[int, ...]) -> None:
    if mask.dtype != torch.bool and not mask.dtype.is_floating_point:
        raise TypeError(f"{name} is {dtype_name(mask.dtype)}; it must be bool or floating")
    check_tensor(name, mask, (mask.dtype,), beside)
    shape = mask.shape
    if len(shape) > len(scores) or any(size != 1 and size != full for size, full in zip(shape[::-1], scores[::-1])):
        raise ValueError(f"{name} has shape {tuple(shape)}; it must broadcast to that of the scores, {scores}")


def check_device(name: str, device: torch.device, gpu: Gpu | None, needed: Capability = OLDEST) -> None:
    """Hopper's own instructions are gone from later GPUs."""
    if gpu is None and device.type != "cpu":
        raise ValueError(f"{name} got tensors on {device}; they must be on a CUDA GPU or the CPU")
    if gpu is not None and (gpu.capability != needed if needed == HOPPER else gpu.capability < needed):
        later = "" if needed == HOPPER else " or later"
        raise RuntimeError(f"{name} needs compute capability {needed}{later}, but {device} has {gpu.capability}")


def resolve_scale(name: str, scale: float | None, head_dim: int) -> float:
    if scale is None:
        return 1 / math.sqrt(head_dim)
    if not math.isfinite(scale):
        raise ValueError(f"{name} is {scale}; it must be finite")
    return max(-FLOAT32.max, min(scale, FLOAT32.max))


def check_offsets(name: str, offsets: Tensor, total: int, what: str = "rows") -> None:
    previous = 0
    for index, offset in enumerate(offsets.tolist()):
        if not previous <= offset <= total:
            raise ValueError(
                f"{name}[{index}] is {offset}; it must be from {previous} to {total}, the number of {what}"
            )
        previous = offset
