"""What a plan may know about a tensor."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

# TMA and vector accesses move 16 bytes at a time.
ALIGNMENT = 16
MAX_STRIDE_BYTES = 2**40  # TMA's limit


class Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    aligned: bool  # whether the first element is

    def __str__(self) -> str:
        return f"{tuple(self.shape)} {dtype_name(self.dtype)}"


def describe(tensor: Tensor) -> Operand:
    fields = (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % ALIGNMENT == 0)
    # Twice as quick as the generated constructor, and every call pays this for each tensor.
    return tuple.__new__(Operand, fields)


def describe_fake(tensor: Tensor) -> Operand:
    """For a tensor that has no address, and perhaps symbolic sizes."""
    return Operand(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, True)


def describe_any(tensor: Tensor) -> Operand:
    """For a real, meta or fake tensor of known sizes."""
    return describe_fake(tensor)._replace(aligned=_address(tensor) % ALIGNMENT == 0)


def in_reach(operand: Operand) -> bool:
    """Whether TMA and vector accesses can address the tensor where it lies."""
    *outer, (columns, column_stride) = zip(operand.shape, operand.strides)
    steps = [stride * operand.dtype.itemsize for size, stride in outer if size != 1]
    return (
        operand.aligned
        and (columns == 1 or column_stride == 1)
        and all(step % ALIGNMENT == 0 and step < MAX_STRIDE_BYTES for step in steps)
    )


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * max(size, 1))
    return tuple(strides)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def may_overlap(first: Tensor, second: Tensor) -> bool:
    """Whether the address ranges of two tensors meet."""
    one, other = first.untyped_storage(), second.untyped_storage()
    if one is not other:
        if one.device.type == "meta" or other.device.type == "meta":
            return False
        # Far quicker than finding the tensors' own ends.
        if one.data_ptr() + one.nbytes() <= other.data_ptr() or other.data_ptr() + other.nbytes() <= one.data_ptr():
            return False
    return _address(first) < _end(second) and _address(second) < _end(first)


def may_overlap_itself(operand: Operand) -> bool:
    """Whether, with the dimensions in order of stride, some step fails to clear all the smaller ones."""
    reach = 0
    for stride, size in sorted(zip(operand.strides, operand.shape)):
        if size > 1 and stride <= reach:
            return 0 not in operand.shape
        reach += (size - 1) * stride
    return False


def _has_memory(tensor: Tensor) -> bool:
    return tensor.untyped_storage().device.type != "meta"


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() if _has_memory(tensor) else int(tensor.storage_offset()) * tensor.element_size()


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return _address(tensor) + (last + 1) * tensor.element_size()
