"""The callers' tensors: checking them, and bringing them into the form that the `Steps` take."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..runtime.checks import HALVES, check_tensor, require_choice
from ..runtime.operand import Array, Operand
from ..runtime.program import Program
from ..runtime.staging import contiguous, readable
from ..runtime.tiling import MAX_COUNT, ceil_div
from .formats import HEAD_DIMS, QUANTIZED_ROWS


def rows_of(name: str, tensor: Array, layout: int) -> Array:
    """View a tensor in layout 0, NHD, or 1, HND, as NHD."""
    require_choice("tensor_layout", layout, (0, 1))
    if len(tensor.shape) != 4:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be 4-D")
    return tensor.transpose(1, 2) if layout else tensor


def checked_rows(name: str, tensor: Array, layout: int, beside: Array) -> Array:
    """Check a 16-bit tensor that is to be quantized, and view it as NHD."""
    rows = rows_of(name, tensor, layout)
    check_tensor(name, tensor, HALVES, beside)
    check_head_dim(name, rows.shape[3])
    return rows


def shape_in(layout: int, sequences: int, rows: int, heads: int, columns: int) -> tuple[int, ...]:
    return (sequences, heads, rows, columns) if layout else (sequences, rows, heads, columns)


def check_head_dim(name: str, head_dim: int) -> None:
    if head_dim not in HEAD_DIMS:
        raise ValueError(f"{name} has head size {head_dim}; it must be 64 or 128")


def check_size(name: str, shape: Sequence[int]) -> None:
    """The sizes must not be symbolic."""
    sequences, tokens, heads, _ = shape
    tiles = sequences * heads * ceil_div(tokens, QUANTIZED_ROWS)
    if max(tokens, tiles) > MAX_COUNT:
        raise ValueError(f"{name} has length {tokens} and makes {tiles} tiles; each may be at most {MAX_COUNT}")


def channels(program: Program, operand: Operand | None) -> Operand | None:
    """Return means or scales as the `Steps` read them."""
    return None if operand is None else readable(program, contiguous(program, operand, torch.float32))
