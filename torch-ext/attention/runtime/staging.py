"""Copies for tensors that the kernels cannot read or write where they lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .operand import ALIGNMENT, Operand
from .program import Program
from .tiling import round_up


def is_addressable(operand: Operand) -> bool:
    return operand.shape[-1] * operand.dtype.itemsize % ALIGNMENT == 0 and operand.is_tma_compatible()


def readable(program: Program, operand: Operand) -> Operand:
    """Return the operand, or else a contiguous copy whose rows are padded with zeros to whole vectors."""
    if is_addressable(operand):
        return operand
    buffer = _padded_like(program, operand)
    program.call(_copy_padded, buffer, operand)
    return buffer


def writable(program: Program, operand: Operand) -> Operand:
    """Return the operand, or else a buffer with padded rows that is copied into it at the end."""
    if is_addressable(operand):
        return operand
    buffer = _padded_like(program, operand)
    program.call_last(Tensor.copy_, operand, buffer.narrow(-1, 0, operand.shape[-1]))
    return buffer


def buffered(program: Program, operand: Operand) -> Operand:
    """Return a contiguous buffer that is copied into the operand at the end."""
    buffer = program.new(operand.shape, operand.dtype)
    program.call_last(Tensor.copy_, operand, buffer)
    return buffer


def copied(program: Program, operand: Operand, dtype: torch.dtype | None = None) -> Operand:
    buffer = program.new(operand.shape, dtype or operand.dtype)
    program.call(Tensor.copy_, buffer, operand)
    return buffer


def contiguous(program: Program, operand: Operand | None, dtype: torch.dtype | None = None) -> Any:
    """Return the operand, or else a copy that is contiguous and of this dtype. None stays None."""
    if operand is None or (dtype in (None, operand.dtype) and operand.is_contiguous()):
        return operand
    return copied(program, operand, dtype)


def outputs(program: Program, targets: dict[str, Operand], inputs: Sequence[Operand | None]) -> list[Operand]:
    """Return each of the caller's outputs, or a buffer if the kernels cannot address it or it shares memory."""
    buffers, others = [], list(inputs)
    for name, target in targets.items():
        require_distinct_elements(name, target)
        # The float32 results (scales, means, lse) are written singly, into one flat array.
        fits = target.is_contiguous() if target.dtype == torch.float32 else target.is_tma_compatible()
        buffers.append(target if fits and not program.overlaps(target, others) else buffered(program, target))
        others.append(target)
    program.writes(*targets.values())
    return buffers


def require_distinct_elements(name: str, target: Operand) -> None:
    if target.may_overlap_itself():
        raise ValueError(f"{name} has strides {target.strides}, so its elements may overlap; make it contiguous")


def _padded_like(program: Program, operand: Operand) -> Operand:
    *outer, columns = operand.shape
    return program.new((*outer, round_up(columns, ALIGNMENT // operand.dtype.itemsize)), operand.dtype)


def _copy_padded(buffer: Tensor, source: Tensor) -> None:
    if buffer.shape != source.shape:
        buffer = buffer.zero_()[..., : source.shape[-1]]
    buffer.copy_(source)
