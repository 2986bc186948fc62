"""The records that the kernels of cute_kernels/ragged/ take, as runs of launch arguments."""

from __future__ import annotations

import torch
from torch import Tensor

from .._launches import Arguments
from .._operand import ALIGNMENT, Operand
from .._tiling import MAX_COUNT
from ..exact.problem import UNBOUNDED
from .problem import INDICES, Call, Problem


def index_stand_ins(problem: Problem) -> list[Tensor | None]:
    return [stand_in() if name in problem.indices else None for name in INDICES]


def stand_in(size: int = 0) -> Tensor:
    """For a `Recording`: an operand, or so many bytes of scratch memory."""
    return torch.empty(size, dtype=torch.uint8, device="meta")


def dense_indices(call: Call) -> list[Tensor | None]:
    """Each index tensor, or a copy if its last dimension has gaps."""
    return [x if x is None or x.stride(-1) == 1 else x.contiguous() for x in call.indices]


def divisor(value: int | None) -> tuple[int, int, int]:
    """A `Divisor`. None stands for one that is larger than any number."""
    if value is None:
        return 0, 0, 0
    shift = 30 + (value - 1).bit_length()
    return value, -(-(1 << shift) // value), shift


def view(tensor: Tensor | None, operand: Operand) -> Arguments:
    """A `View`. The stride of a dimension of size 1 can be anything, but TMA checks it."""
    vector = ALIGNMENT // operand.dtype.itemsize
    strides = [stride if size > 1 else vector for size, stride in zip(operand.shape[:-1], operand.strides)]
    return (tensor, *(0, *strides)[-3:], operand.shape[-1])


def batch(problem: Problem, indices: list[Tensor | None], windowed: bool, alignment: int = 1) -> Arguments:
    table = problem.block_table
    left, right = problem.window_left, 0 if problem.causal else problem.window_right
    bounds = (MAX_COUNT if side == UNBOUNDED or not windowed else min(side, MAX_COUNT) for side in (left, right))
    # A table whose rows have gaps is copied.
    table_stride = 0 if table is None else table.strides[0] if table.strides[1] == 1 else table.shape[1]
    stored = problem.k.shape[0] if len(problem.k.shape) == 4 else 1
    sizes = (table_stride, problem.sequences, problem.queries, problem.capacity, stored, problem.appended)
    page = divisor(None if table is None else problem.k.shape[1])
    return (*indices, *sizes, *bounds, int(problem.top_left), alignment, *page)


def check_counts(counts: dict[str, int]) -> None:
    for name, count in counts.items():
        if count > MAX_COUNT:
            raise ValueError(f"the call has {count} {name}; the kernels take at most {MAX_COUNT}")
