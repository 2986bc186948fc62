"""The order in which a persistent grid takes its tiles.

A slice is one head of one sequence. Slices are taken in sections whose keys and values fit L2. Within a section the
last rows come first: under a causal mask they are the longest, and the short ones then fill the gaps at the end.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32

from .fragments import select


class TileOrder(NamedTuple):
    slices: Int32
    heads: Int32
    row_tiles: Int32
    section: Int32  # slices in a full section
    counter: cute.Pointer  # zeroed before the launch, or null to deal the tiles out in a fixed order

    def tiles(self) -> Int32:
        return self.slices * self.row_tiles

    def locate(self, ticket: Int32) -> tuple[Int32, Int32, Int32]:
        """The sequence, head and row tile of the `ticket`-th tile."""
        section, heads = Uint32(self.section), Uint32(self.heads)
        # Counting from the end puts the one short section first, where uneven work does no harm.
        left = Uint32(self.tiles() - 1 - ticket)
        sections_left = left // (section * Uint32(self.row_tiles))
        left -= sections_left * section * Uint32(self.row_tiles)
        end = Uint32(self.slices) - sections_left * section
        width = select(end < section, end, section)
        row_tile = left // width
        index = end - 1 - (left - row_tile * width)
        sequence = index // heads
        return Int32(sequence), Int32(index - sequence * heads), Int32(row_tile)

    @cute.jit
    def next_ticket(self, worker: Int32, workers: Int32, done: Int32) -> Int32:
        """The ticket of a worker that has `done` tiles behind it. Its first ticket is its own number."""
        # Back and forth, so that whoever got a long tile gets a short one next.
        ticket = done * workers + select(done & 1 == 0, worker, workers - 1 - worker)
        if self.counter.toint() != 0:
            ticket = workers + self.draw()
        return ticket

    def draw(self) -> Int32:
        return cute.arch.atomic_add(self.counter, Int32(1), sem="relaxed", scope="gpu")


class Tail(NamedTuple):
    """Each tile after the first `whole` is cut into `pieces` of rows, so that the last round occupies more SMs."""

    whole: Int32
    pieces: Int32

    def tickets(self, tiles: Int32) -> Int32:
        return self.whole + (tiles - self.whole) * self.pieces

    def cut(self, ticket: Int32, warpgroups: int) -> tuple[Int32, Int32, Int32]:
        """A ticket's tile, and the range of that tile's warpgroups that it stands for."""
        pieces = Uint32(select(ticket < self.whole, Int32(1), self.pieces))
        past = Uint32(cutlass.max(ticket - self.whole, 0))
        size = (pieces + (warpgroups - 1)) // pieces
        first = Int32(past % pieces * size)
        tile = cutlass.min(ticket, self.whole) + Int32(past // pieces)
        return tile, first, cutlass.min(first + Int32(size), warpgroups)
