"""Which keys a query row sees."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from .fragments import ROWS, column_offset, first_column, first_row, select


class Visibility(NamedTuple):
    """Row i sees keys 0 to i + diagonal. Without a causal mask, diagonal is the number of keys."""

    queries: Int32
    keys: Int32
    diagonal: Int32

    def key_count(self, row: Int32) -> Int32:
        """Rows past the end count as the last one."""
        row = cutlass.min(row, self.queries - 1)
        return cutlass.max(cutlass.min(row + self.diagonal + 1, self.keys), 0)

    def tiles_touched(self, row: Int32, rows: int, tile_keys: int) -> Int32:
        """How many key tiles hold a key that any of `rows` rows from `row` on sees; at least 1."""
        tiles = Int32(Uint32(self.key_count(row + (rows - 1)) + (tile_keys - 1)) // tile_keys)
        return select(row < self.queries, cutlass.max(tiles, 1), Int32(1))

    def tiles_unmasked(self, row: Int32, tile_keys: int) -> Int32:
        """How many key tiles `row`, and so every later row, sees whole."""
        return Int32(Uint32(self.key_count(row)) // tile_keys)

    def hide(self, scores: cute.Tensor, warp_row: Int32, first_key: Int32, hidden: Float32) -> None:
        """Overwrite the scores of the keys that this thread's rows do not see."""
        for row in range(ROWS):
            limit = self.key_count(warp_row + first_row() + 8 * row) - first_key - first_column()
            for column in range(cute.size(scores, [1])):
                scores[row, column] = select(limit > column_offset(column), scores[row, column], hidden)
