"""What a planner may know about a tensor: its layout, and where its address will come from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

# TMA and vector accesses move 16 bytes at a time.
ALIGNMENT = 16
MAX_STRIDE_BYTES = 2**40  # TMA's limit

# A Tensor, or the Operand that stands for it while a call is planned. Checks work on both.
Array = Any


class Operand:
    """Stands for the memory that lies `offset` bytes into a program's tensor number `slot`."""

    __slots__ = ("aligned", "device", "dtype", "offset", "shape", "slot", "strides")

    def __init__(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        aligned: bool,
        slot: int,
        offset: int = 0,
    ) -> None:
        self.shape, self.strides, self.dtype, self.device = shape, strides, dtype, device
        self.aligned, self.slot, self.offset = aligned, slot, offset

    def __str__(self) -> str:
        return f"{tuple(self.shape)} {dtype_name(self.dtype)}"

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], skipped_bytes: int = 0) -> Operand:
        aligned, offset = self.aligned and skipped_bytes % ALIGNMENT == 0, self.offset + skipped_bytes
        return Operand(tuple(shape), tuple(strides), self.dtype, self.device, aligned, self.slot, offset)

    def like(self, dtype: torch.dtype) -> Operand:
        """Describe a contiguous copy that has no memory yet."""
        return Operand(self.shape, contiguous_strides(self.shape), dtype, self.device, True, 0)

    def transpose(self, first: int, second: int) -> Operand:
        shape, strides = list(self.shape), list(self.strides)
        shape[first], shape[second] = shape[second], shape[first]
        strides[first], strides[second] = strides[second], strides[first]
        return self.as_strided(shape, strides)

    def narrow(self, dim: int, start: int, length: int) -> Operand:
        shape = list(self.shape)
        shape[dim] = length
        return self.as_strided(shape, self.strides, start * self.strides[dim] * self.dtype.itemsize)

    def unsqueeze(self, dim: int) -> Operand:
        return self.as_strided((*self.shape[:dim], 1, *self.shape[dim:]), (*self.strides[:dim], 0, *self.strides[dim:]))

    def squeeze(self, dim: int) -> Operand:
        return self.as_strided(self.shape[:dim] + self.shape[dim + 1 :], self.strides[:dim] + self.strides[dim + 1 :])

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_contiguous(self) -> bool:
        pairs = zip(self.shape, self.strides, contiguous_strides(self.shape))
        return 0 in self.shape or all(size == 1 or stride == wanted for size, stride, wanted in pairs)

    def spanned_bytes(self) -> int:
        """Count the bytes from the first element to the end of the last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        return 0 if 0 in self.shape else (last + 1) * self.dtype.itemsize

    def byte_strides(self) -> list[int]:
        """A dimension of size 1 gets the stride 0, so that it broadcasts."""
        itemsize = self.dtype.itemsize
        return [stride * itemsize if size > 1 else 0 for size, stride in zip(self.shape, self.strides)]

    def is_tma_compatible(self) -> bool:
        """Say whether TMA and vector accesses can address the tensor where it lies."""
        itemsize = self.dtype.itemsize
        for size, stride in zip(self.shape, self.strides[:-1]):
            if size != 1 and (stride * itemsize % ALIGNMENT or stride * itemsize >= MAX_STRIDE_BYTES):
                return False
        return self.aligned and (self.strides[-1] == 1 or self.shape[-1] == 1)

    def may_overlap_itself(self) -> bool:
        """Say whether, with the dimensions in order of stride, some step fails to clear all the smaller ones."""
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape)):
            if size > 1 and stride <= reach:
                return 0 not in self.shape
            reach += (size - 1) * stride
        return False


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides: tuple[int, ...] = (1,) if shape else ()
    for size in shape[:0:-1]:
        strides = (strides[0] * (size or 1), *strides)
    return strides


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
