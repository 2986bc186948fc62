"""What the kernels are told about a mask. torch-ext/attention/exact/masks/plan.py fills it in."""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from ..common.access import load_if
from ..instances import CELL, CELL_BYTES, FIRST_MIXED_ENTRY

CELL_SHIFT = CELL.bit_length() - 1
ROW_BYTES = CELL_BYTES // CELL


class Scores(NamedTuple):
    """A (B, H, Sq, Sk) tensor, at address 0 if there is none. Strides count bytes, and are 0 where it is broadcast."""

    address: Int64
    sequence_stride: Int64
    head_stride: Int64
    query_stride: Int64
    key_stride: Int64

    def at(self, sequence: Int32, head: Int32, query: Int32 | int = 0, key: Int32 | int = 0) -> Int64:
        steps = (Int64(Uint32(index)) * stride for index, stride in zip((sequence, head, query, key), self[1:]))
        return sum(steps, self.address)


class Mask(NamedTuple):
    """A block is one cell, or two by two. Its entry in the table is its place in `bits`.

    A cell is stored as 64 bits for each query, and then, for the backward pass, as 64 bits for each key.
    """

    table: Scores  # int32 for each block; a floating mask may have none, and then all of its blocks are mixed
    block_shift: Int64  # 1 if a block has four cells
    bits: Int64
    stored_cell_bytes: Int64
    last_entry: Int64
    queries: Int64
    keys: Int64
    values: Scores  # of a floating mask
    stored_keys: Int64  # that may be read in each of their rows
    kind: Int64  # their dtype, as an index into FLOATS
    shifts: Scores  # float32 for each query, with room for a tile more; see `rows.py`

    @property
    def exists(self) -> Boolean:
        return self.table.address | self.values.address != 0

    @property
    def has_values(self) -> Boolean:
        return self.values.address != 0

    def inside(self, query: Int32, key: Int32) -> tuple[Int32, Int32]:
        """Places past the end count as the last."""
        return cutlass.min(query, Int32(self.queries) - 1), cutlass.min(key, Int32(self.keys) - 1)

    def entry(self, sequence: Int32, head: Int32, query: Int32, key: Int32, may_lack_table: bool = False) -> Int32:
        shift = Int32(self.block_shift) + CELL_SHIFT
        address = self.table.at(sequence, head, *(x >> shift for x in self.inside(query, key)))
        return load_if(self.table.address != 0 if may_lack_table else Boolean(True), address, Int32(FIRST_MIXED_ENTRY))[
            0
        ]

    def cell(self, entry: Int32, row: Int32, column: Int32, by_keys: bool) -> Int64:
        """Return the address of a cell's bits. `entry` is that of its block."""
        query, key = (column, row) if by_keys else (row, column)
        shift, place = Int32(self.block_shift), cutlass.min(Uint32(entry), Uint32(self.last_entry))
        within = 2 * (query >> CELL_SHIFT & shift) + (key >> CELL_SHIFT & shift)
        cell = (place << Uint32(2 * shift)) + Uint32(within)
        return self.bits + Int64(cell) * Int64(Uint32(self.stored_cell_bytes)) + by_keys * CELL_BYTES

    def shift(self, sequence: Int32, head: Int32, query: Int32) -> Float32:
        address = self.shifts.at(sequence, head) + 4 * Int64(cutlass.min(query, Int32(self.queries) - 1))
        return load_if(self.has_values, address, Float32(0.0))[0]


class Lists(NamedTuple):
    """For each tile of rows, a count and then the tiles of columns that it visits. Strides count bytes.

    An entry is twice a tile's number, plus 1 if the mask must be applied to it. Where one list takes several heads in
    turn, the bits from `member_shift` on say which.
    """

    address: Int64  # or 0 if all tiles are visited
    sequence_stride: Int64
    head_stride: Int64
    row_stride: Int64
    member_shift: Int64

    def of(self, sequence: Int32, head: Int32, row_tile: Int32) -> Int64:
        return Scores(*self[:4], Int64(0)).at(sequence, head, row_tile)
