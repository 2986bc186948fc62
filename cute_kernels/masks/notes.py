"""How a Hopper producer tells its consumers each step's entry of the list, so that they never wait for global memory.

A note is the entry, and for a mixed tile the bits of its cells. It arrives on the barrier of the step's other loads.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from ..common.access import copy_bulk, load_shared, store
from ..common.fragments import ROWS, WARP_ROWS, first_column, first_row, select
from ..instances import CELL, CELL_BYTES
from .arguments import ROW_BYTES, Mask
from .warp_mask import WORD_BITS, hide_unset

ENTRY_BYTES = 16


@dataclass(frozen=True)
class Notes:
    address: Int32
    stages: int
    rows: int  # of a tile
    columns: int
    by_keys: bool
    has_bits: bool = True

    @property
    def bytes(self) -> int:
        return self.stages * (ENTRY_BYTES + self.has_bits * self.rows * self.columns // 8)

    def post(self, use: Uint32, entry: Int32, *others: Int32) -> Int32:
        """Store the entry and up to three more words, before arriving. Return the bytes that `send_bits` will bring."""
        store("shared", self._slot(use), [entry, *others, *[Int32(0)] * (3 - len(others))])
        return select(entry & 1 != 0, Int32(self.rows * self.columns // 8), Int32(0))

    @cute.jit
    def send_bits(
        self, use: Uint32, entry: Int32, mask: Mask, place: tuple[Int32, Int32, Int32, Int32], barrier: Int32
    ) -> None:
        """`place` is the tile's sequence, head, first row and first column."""
        if entry & 1 != 0:
            self._copy_cells(use, mask, *place, barrier)

    def read(self, use: Uint32, count: int) -> list[Int32]:
        """Load the first words that were posted."""
        return [cute.arch.make_warp_uniform(load_shared(self._slot(use) + 4 * index, Int32)) for index in range(count)]

    def hide(self, use: Uint32, warp: Int32, scores: cute.Tensor, hidden: Float32) -> None:
        row = (warp & 3) * WARP_ROWS + first_row()
        own = self._slot(use) + ENTRY_BYTES + (warp >> 2) * (self.columns // CELL * CELL_BYTES) + row * ROW_BYTES
        offsets = [done // CELL * CELL_BYTES + done % CELL // 8 for done in range(0, self.columns, WORD_BITS)]
        words = [
            [load_shared(own + 8 * half * ROW_BYTES + offset, Int32) >> first_column() for offset in offsets]
            for half in range(ROWS)
        ]
        hide_unset(scores, words, hidden)

    def _slot(self, use: Uint32) -> Int32:
        return self.address + Int32(Uint32(use) % self.stages) * (self.bytes // self.stages)

    def _copy_cells(
        self, use: Uint32, mask: Mask, sequence: Int32, head: Int32, row: Int32, column: Int32, barrier: Int32
    ) -> None:
        places = [
            (row + down, column + across)
            for down in range(0, self.rows, CELL)
            for across in range(0, self.columns, CELL)
        ]
        entries = [mask.entry(sequence, head, *place[:: -1 if self.by_keys else 1]) for place in places]
        for index, (entry, place) in enumerate(zip(entries, places, strict=True)):
            target = self._slot(use) + ENTRY_BYTES + index * CELL_BYTES
            copy_bulk(target, mask.cell(entry, *place, self.by_keys), CELL_BYTES, barrier)
