"""Where a slot lies, and how its sums become Q's gradient."""

from collections.abc import Iterable
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from ...common.access import View, load_if, store
from ...common.fragments import ELEMENT_BYTES, ROWS, element_type, pack, select
from ...instances import FusedBackward
from ..arguments import Backward
from .scratch import EVICT_FIRST, VECTOR_BYTES, corner_of


def row_offset(row: int) -> Int32:
    """Within a piece, of this lane's two columns of `row`, which the same two of `row + 8` follow."""
    lane = cute.arch.lane_idx()
    return ((lane >> 2) * 32 + 4 * row + (lane & 3)) * VECTOR_BYTES


class SlotPlace(NamedTuple):
    """Says where a slot's queries lie in the tensors."""

    sequence: Int32
    row: Int32
    head: Int32
    rows: Int32  # up to the sequence's end

    @staticmethod
    def load(source: Int64) -> "SlotPlace":
        return SlotPlace(*load_if(Boolean(True), source, Int32(0), 4))

    def address_in(self, view: View) -> Int64:
        return view.rows().at(self.sequence, self.row, self.head, ELEMENT_BYTES)


class Target(NamedTuple):
    """A slot's rows of Q's gradient."""

    address: Int64
    rows: Int32

    @staticmethod
    def load(source: Int64) -> "Target":
        low, high, rows, _ = load_if(Boolean(True), source, Int32(0), 4)
        return Target(Int64(high) << 32 | Int64(Uint32(low)), rows)

    def save(self, target: Int64, when: Boolean) -> None:
        store("global", target, [Int32(self.address), Int32(self.address >> 32), self.rows, Int32(0)], when)

    def fill(self, config: FusedBackward, args: Backward, piece: Int32, vectors: Iterable[list[Float32]]) -> None:
        """`vectors` are those at each `row_offset`."""
        first, first_column = corner_of(config, piece)
        column, stride = first_column + 2 * cute.arch.lane_idx(), args.grad_q.row_stride * ELEMENT_BYTES
        address = self.address + Int64(first) * stride + Int64(column * ELEMENT_BYTES)
        rows = select(column < Int32(args.grad_q.columns), self.rows - first, Int32(0))
        for row, vector in enumerate(vectors):
            for half in range(ROWS):
                low, high = (x * args.scale for x in vector[2 * half : 2 * half + 2])
                word = pack(low, high, element_type(config.dtype))
                store("global", address + 8 * half * stride, [word], rows > row + 8 * half, EVICT_FIRST)
            address += stride
