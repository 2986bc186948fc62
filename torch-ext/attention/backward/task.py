"""What a backward pass is given, and what it returns."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from .._tiling import ceil_div
from ..exact.problem import Call


class Task(NamedTuple):
    """Tensors are laid out as for `attention`. With offsets, all sequences lie in a batch of one."""

    call: Call
    grad_out: Tensor
    grad_lse: Tensor | None
    out: Tensor
    lse: Tensor
    mask_gradient: bool = False
    partial: bool = False  # whether `out` and `lse` are over further keys too
    slopes: Tensor | None = None
    offsets: tuple[Tensor, Tensor] | None = None  # of the queries and of the keys
    deterministic: bool = False

    @property
    def general(self) -> bool:
        return any(x is not None for x in (self.call.softcap, self.call.mask, self.call.seed, self.slopes))

    @property
    def sequences(self) -> int:
        return self.offsets[0].shape[0] - 1 if self.offsets else self.call.q.shape[0]

    def slots(self, rows: int, tile_rows: int) -> int:
        """For the tiles of a head's queries or keys. `rows` is their tensor's."""
        return rows // tile_rows + self.sequences if self.offsets else self.sequences * ceil_div(rows, tile_rows)


class Gradients(NamedTuple):
    """In any floating dtype, and with any strides."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    sinks: Tensor | None
