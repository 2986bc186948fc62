"""Copies from global into shared memory by cp.async. Columns count 16 bits."""

from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from ..common.access import Rows, copy_async
from ..common.fragments import ELEMENT_BYTES, select
from ..common.tiles import Shared


@dataclass(frozen=True)
class Copier:
    """Does one thread's part in filling a tile from the rows of one head."""

    target: Shared
    threads: int
    source: Rows
    start: Int64
    length: Int32

    @property
    def columns(self) -> Int32:
        return self.source.columns

    def from_column(self, first: Int32) -> "Copier":
        source = self.source._replace(columns=self.columns - first)
        return replace(self, source=source, start=self.start + Int64(first * ELEMENT_BYTES))

    def copy(self, first: Int32) -> None:
        """What lies past the tensor's rows or columns becomes zeros."""
        layout, thread = self.target.layout, Uint32(cute.arch.thread_idx()[0])
        lanes = layout.swizzle_bytes // 16
        row, byte = Int32(thread // lanes), Int32(thread % lanes) * 16
        stride = self.source.row_stride * ELEMENT_BYTES
        address = self.start + Int64(byte) + Int64(Uint32(first + row)) * stride
        # The swizzle repeats every eight rows.
        targets = {
            done: self.target.address + layout.offset(row + done, byte) for done in range(0, 8, self.threads // lanes)
        }
        for done in range(0, layout.rows, self.threads // lanes):
            # A short tile has fewer rows than the threads copy at once.
            inside = row < layout.rows - done if layout.rows - done < self.threads // lanes else None
            for panel in range(layout.panels):
                skipped = panel * layout.swizzle_bytes
                size = cutlass.max(cutlass.min(self.source.columns * ELEMENT_BYTES - byte - skipped, 16), 0)
                copy_async(
                    targets[done % 8] + (panel * layout.panel_bytes + done // 8 * 8 * layout.swizzle_bytes),
                    address + skipped,
                    select(self.length - first - row > done, size, Int32(0)),
                    inside,
                )
            address += stride * (self.threads // lanes)
