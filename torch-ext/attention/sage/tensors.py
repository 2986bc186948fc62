"""The callers' tensors: checking them, and bringing them into the form that the `Steps` take."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .._arguments import require_choice, require_tensor
from .._checks import check_tensor
from .._library import autocast_inputs
from .._no_gradients import refuse_tangents
from .._staging import readable
from .._tiling import MAX_COUNT, ceil_div
from .formats import HALVES, HEAD_DIMS, QUANTIZED_ROWS


def inputs_of(function: str, **tensors: Tensor) -> tuple[Tensor, ...]:
    """A public function's tensors, cast as autocast asks."""
    for name, tensor in tensors.items():
        require_tensor(name, tensor)
    refuse_tangents(function, *tensors.values())
    return autocast_inputs(*tensors.values())


def heads_first(layout: str) -> bool:
    require_choice("tensor_layout", layout, ("HND", "NHD"))
    return layout == "HND"


def rows_of(name: str, tensor: Tensor, layout: int) -> Tensor:
    """A view in layout 0, NHD, of a tensor in layout 0 or 1, HND."""
    require_choice("tensor_layout", layout, (0, 1))
    if tensor.dim() != 4:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be 4-D")
    return tensor.transpose(1, 2) if layout else tensor


def checked_rows(name: str, tensor: Tensor, layout: int, beside: Tensor) -> Tensor:
    """`rows_of` a 16-bit tensor that is to be quantized."""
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
    """Not for symbolic sizes."""
    sequences, tokens, heads, _ = shape
    tiles = sequences * heads * ceil_div(tokens, QUANTIZED_ROWS)
    if max(tokens, tiles) > MAX_COUNT:
        raise ValueError(f"{name} has length {tokens} and makes {tiles} tiles; each may be at most {MAX_COUNT}")


def channels(tensor: Tensor | None) -> Tensor | None:
    """Means or scales as the `Steps` read them."""
    return None if tensor is None else readable(tensor.float().contiguous())
