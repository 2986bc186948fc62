"""Which keys a query row sees."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from .divisor import Divisor
from .fragments import ROWS, column_offset, first_column, first_row, select


class Visibility(NamedTuple):
    """Row i sees keys i + lowest to i + diagonal. Plain kernels ignore `lowest`."""

    queries: Int32
    keys: Int32
    diagonal: Int32  # the number of keys, if there is no bound
    lowest: Int32  # minus the number of queries, likewise
    # With this many heads packed into a tile, `queries` counts rows, and i is a row's number divided by it.
    packing: Divisor | None = None

    def query(self, row: Int32) -> Int32:
        """Rows past the end count as the last one."""
        row = cutlass.min(row, self.queries - 1)
        return row if self.packing is None else self.packing.quotient(row)

    def first_key(self, row: Int32) -> Int32:
        """May be negative, or past the last key."""
        return self.query(row) + self.lowest

    def key_count(self, row: Int32) -> Int32:
        return cutlass.max(cutlass.min(self.query(row) + self.diagonal + 1, self.keys), 0)

    def tiles_touched(self, row: Int32, rows: Int32 | int, tile_keys: Int32 | int) -> Int32:
        """How many key tiles reach the last key that any of `rows` rows from `row` on sees; at least 1."""
        tiles = Int32(Uint32(self.key_count(row + (rows - 1)) + (tile_keys - 1)) // Uint32(tile_keys))
        return select(row < self.queries, cutlass.max(tiles, 1), Int32(1))

    def tile_range(self, row: Int32, rows: Int32 | int, tile_keys: Int32 | int) -> tuple[Int32, Int32]:
        """The first of those that the window leaves, and their end; at least one."""
        end = self.tiles_touched(row, rows, tile_keys)
        return cutlass.min(Int32(Uint32(cutlass.max(self.first_key(row), 0)) // Uint32(tile_keys)), end - 1), end

    def tiles_unmasked(self, row: Int32, tile_keys: int) -> Int32:
        """How many key tiles `row`, and so every later row, sees whole."""
        return Int32(Uint32(self.key_count(row)) // tile_keys)

    def hide(self, scores: cute.Tensor, warp_row: Int32, first_key: Int32, hidden: Float32) -> None:
        """Overwrite the scores of the keys after the last that this thread's rows see."""
        for row in range(ROWS):
            limit = self.key_count(warp_row + first_row() + 8 * row) - first_key - first_column()
            for column in range(cute.size(scores, [1])):
                scores[row, column] = select(limit > column_offset(column), scores[row, column], hidden)

    def hide_before_window(self, scores: cute.Tensor, warp_row: Int32, first_key: Int32, hidden: Float32) -> None:
        for row in range(ROWS):
            start = self.first_key(warp_row + first_row() + 8 * row) - first_key - first_column()
            for column in range(cute.size(scores, [1])):
                scores[row, column] = select(start <= column_offset(column), scores[row, column], hidden)
