"""The order in which a persistent grid takes its tiles.

A batch-head is one head of one sequence. Batch-heads are taken in L2 groups whose keys and values fit L2. Within an L2
group the last rows come first: under a causal mask they are the longest, and the short ones then fill the gaps at the
end.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32

from .fragments import select


class TileOrder(NamedTuple):
    batch_heads: Int32
    heads: Int32
    row_tiles: Int32
    l2_group: Int32  # batch-heads in a full L2 group
    counter: cute.Pointer  # zeroed before the launch, or null to deal the tiles out in a fixed order

    def tiles(self) -> Int32:
        return self.batch_heads * self.row_tiles

    def locate(self, tile_index: Int32) -> tuple[Int32, Int32, Int32]:
        """The sequence, head and row tile of the `tile_index`-th tile."""
        l2_group, heads = Uint32(self.l2_group), Uint32(self.heads)
        # Counting from the end puts the one short L2 group first, where uneven work does no harm.
        left = Uint32(self.tiles() - 1 - tile_index)
        groups_left = left // (l2_group * Uint32(self.row_tiles))
        left -= groups_left * l2_group * Uint32(self.row_tiles)
        end = Uint32(self.batch_heads) - groups_left * l2_group
        width = select(end < l2_group, end, l2_group)
        row_tile = left // width
        index = end - 1 - (left - row_tile * width)
        sequence = index // heads
        return Int32(sequence), Int32(index - sequence * heads), Int32(row_tile)

    @cute.jit
    def next_tile_index(self, worker: Int32, workers: Int32, done: Int32) -> Int32:
        """The tile index of a worker that has `done` tiles behind it. Its first tile index is its own number."""
        # Back and forth, so that whoever got a long tile gets a short one next.
        tile_index = done * workers + select(done & 1 == 0, worker, workers - 1 - worker)
        if self.counter.toint() != 0:
            tile_index = workers + self.draw()
        return tile_index

    def draw(self) -> Int32:
        return cute.arch.atomic_add(self.counter, Int32(1), sem="relaxed", scope="gpu")


class Tail(NamedTuple):
    """Each tile after the first `whole` is cut into `pieces` of rows, so that the last round occupies more SMs."""

    whole: Int32
    pieces: Int32

    def tile_count(self, tiles: Int32) -> Int32:
        return self.whole + (tiles - self.whole) * self.pieces

    def cut(self, tile_index: Int32, warpgroups: int) -> tuple[Int32, Int32, Int32]:
        """A tile index's tile, and the range of that tile's warpgroups that it stands for."""
        pieces = Uint32(select(tile_index < self.whole, Int32(1), self.pieces))
        past = Uint32(cutlass.max(tile_index - self.whole, 0))
        size = (pieces + (warpgroups - 1)) // pieces
        first = Int32(past % pieces * size)
        tile = cutlass.min(tile_index, self.whole) + Int32(past // pieces)
        return tile, first, cutlass.min(first + Int32(size), warpgroups)
