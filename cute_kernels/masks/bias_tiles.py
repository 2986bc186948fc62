"""A floating mask in Q's dtype, whose tiles a Hopper producer loads by TMA beside those of K."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.experimental.cuda import TensorMap

from ..common.access import Rows
from ..common.fragments import ELEMENT_BYTES, ROWS, select, unpack
from ..common.tiles import TileLayout, load_matrices
from ..sm90 import tma
from .arguments import Mask


def describe(mask: Mask, placeholder: Int64, sequences: Int32, heads: Int32, layout: TileLayout) -> TensorMap:
    """A map needs an address even if there are no values. Nothing is read from `placeholder`."""
    values = mask.values
    strides = (x // ELEMENT_BYTES for x in (values.sequence_stride, values.query_stride, values.head_stride))
    address = select(mask.has_values, values.address, placeholder)
    rows = Rows(address, *strides, select(mask.has_values, Int32(mask.keys), Int32(1)))  # type: ignore[call-arg]
    return tma.describe(rows, sequences, select(mask.has_values, Int32(mask.queries), Int32(1)), heads, layout)


@dataclass(frozen=True)
class BiasTile:
    layout: TileLayout
    address: Int32
    warp_row: Int32  # in the tile

    @cute.jit
    def add(self, scores: cute.Tensor, factor: Float32, shifts: cute.Tensor) -> None:
        """Multiply the scores by `factor`, and add the values less their rows' shifts, which are mostly 0."""
        if cute.arch.vote_any_sync((shifts[0] != 0.0) | (shifts[1] != 0.0)):
            self._add(scores, factor, shifts)
        else:
            self._add(scores, factor, None)

    def _add(self, scores: cute.Tensor, factor: Float32, shifts: cute.Tensor | None) -> None:
        for block in range(self.layout.columns // 16):
            words = load_matrices(self.address + self.layout.matrix_offset(self.warp_row, block))
            for index, word in enumerate(words):
                row, first = index % ROWS, 4 * block + index // ROWS * 2
                for column, value in enumerate(unpack(word, self.layout.dtype), first):
                    addend = value if shifts is None else value - shifts[row]
                    scores[row, column] = cute.math.fma(scores[row, column], factor, addend)
