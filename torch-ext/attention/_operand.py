"""What a plan may know about a tensor."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

# TMA and vector accesses move 16 bytes at a time.
ALIGNMENT = 16


class Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    aligned: bool  # whether the first element is

    def __str__(self) -> str:
        return f"{tuple(self.shape)} {dtype_name(self.dtype)}"


def describe(tensor: Tensor) -> Operand:
    return Operand(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % ALIGNMENT == 0)


def describe_fake(tensor: Tensor) -> Operand:
    """For a tensor that has no address, and perhaps symbolic sizes."""
    return Operand(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, True)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def may_overlap(first: Tensor, second: Tensor) -> bool:
    """Whether the address ranges of two tensors meet."""
    if first.is_meta or second.is_meta:
        return first.untyped_storage() is second.untyped_storage()
    return first.data_ptr() < _end(second) and second.data_ptr() < _end(first)


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()
