"""A warp copies its 16 rows of a floating mask's tile into its own shared memory, a step ahead.

The mask is copied in aligned chunks of 16 bytes, and keeps its misalignment there, so odd lengths cost little more than
even ones. The chunks run along the rows, or, if a 16-bit mask lies the other way, down the columns. In both layouts the
next eight columns lie eight elements further on, so the same instructions read either.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint32

from ..common.access import access_memory, copy_async, copy_async_through_l1
from ..common.fragments import WARP_ROWS, select

CHUNK = 16
GATHERED_AT_ONCE = 8
NARROW = 32
# A column's 16 values, with their misalignment, fill so many.
COLUMN_CHUNKS = 3


def buffer_bytes(width: int) -> int:
    """Return the bytes of one warp's buffer."""
    return WARP_ROWS * (4 * width + CHUNK)


def _lane_at(first: Int32) -> Int32:
    """The lane's number, seeming to depend on the column, so that no address is kept in a register between steps."""
    return cute.arch.lane_idx() | (first >> 31)


@dataclass(frozen=True)
class Staging:
    """Rows past the end repeat the last, unless the warp has no other. Then they hold anything, as such columns do."""

    start: Int64  # of this head
    row_stride: Int64
    column_stride: Int64
    rows: Int32
    columns: Int32
    size: Int32  # of an element
    warp_row: Int32
    width: int  # of a tile
    buffer: Int32

    @cute.jit
    def fetch(self, first: Int32) -> None:
        """Start the copy. Wait for it before reading any `place`."""
        size, count = self.size, cutlass.min(self.columns - first, self.width)
        cute.arch.sync_warp()
        # A chunk may reach past this tile, but not past the mask: the last values are gathered.
        ends = Int32(self.start | self.row_stride) | self.columns * size
        spare = self.columns - first - select(ends & (CHUNK - 1) == 0, Int32(0), Int32(CHUNK))
        copied = select(self.column_stride == Int64(size), cutlass.min(cutlass.max(spare, 0), count), Int32(0))
        overhang = select(Int32(self.start | self.column_stride) & (CHUNK - 1) == 0, Int32(0), Int32(CHUNK // 2))
        if copied > 0:
            self._copy_rows(first, copied * size)
        elif self._lies_by_columns() & (self.warp_row + WARP_ROWS + overhang <= self.rows):
            self._copy_columns(first, count)
            copied = count
        if copied < count:
            self._gather(first, copied, count)

    def place(self, row: Int32, column: Int32, first: Int32) -> Int32:
        """Locate the value in one of the warp's rows and one of the tile's first eight columns."""
        row = cutlass.min(row, self._last_row())
        by_rows = self._row_buffer(row) + (Int32(self._source(row, first)) & (CHUNK - 1)) + column * self.size
        byte = (Int32(self._source(0, first + column)) & (CHUNK - 1)) + 2 * row
        return select(self._lies_by_columns(), self._line(column, byte >> 4) + (byte & (CHUNK - 1)), by_rows)

    def _copy(self, target: Int32, source: Int64, when: Boolean) -> None:
        """The narrowest tiles serve short sequences, whose whole mask may be a few lines."""
        if self.width <= NARROW:
            copy_async_through_l1(target, source, when)
        else:
            copy_async(target, source, Int32(CHUNK), when)

    def _lies_by_columns(self) -> Boolean:
        return (self.size == 2) & (self.row_stride == 2) & (self.column_stride != 2)

    def _last_row(self) -> Int32:
        return cutlass.max(self.rows - 1 - self.warp_row, 0)

    def _source(self, row: Int32 | int, column: Int32) -> Int64:
        own = cutlass.min(self.warp_row + row, self.rows - 1)
        return self.start + Int64(Uint32(column)) * self.column_stride + Int64(Uint32(own)) * self.row_stride

    def _row_buffer(self, row: Int32) -> Int32:
        return self.buffer + row * (buffer_bytes(self.width) // WARP_ROWS)

    def _line(self, column: Int32, chunk: Int32) -> Int32:
        """A line holds one chunk of every eighth column."""
        return self.buffer + (COLUMN_CHUNKS * column + chunk) * (2 * self.width + CHUNK)

    @cute.jit
    def _copy_rows(self, first: Int32, row_bytes: Int32) -> None:
        """Eight lanes take a row."""
        lane = _lane_at(first)
        sources = tuple(self._source((lane >> 3) + 4 * index, first) for index in range(WARP_ROWS // 4))
        for done in cutlass.range(0, row_bytes + (CHUNK - 1), 8 * CHUNK, unroll=1):
            self._copy_chunks(sources, self._row_buffer(lane >> 3), done + (lane & 7) * CHUNK, row_bytes)

    def _copy_chunks(self, sources: tuple[Int64, ...], buffer: Int32, offset: Int32, row_bytes: Int32) -> None:
        for index, source in enumerate(sources):
            left = row_bytes + (Int32(source) & (CHUNK - 1)) - offset
            target = buffer + offset + 4 * index * (buffer_bytes(self.width) // WARP_ROWS)
            self._copy(target, (source & -CHUNK) + Int64(offset), left > 0)

    def _copy_columns(self, first: Int32, count: Int32) -> None:
        """Four lanes take a column."""
        lane = _lane_at(first)
        column, chunk = lane >> 2, lane & 3
        source = self._source(0, first + column)
        left = select(CHUNK * chunk < (Int32(source) & (CHUNK - 1)) + 2 * WARP_ROWS, count - column, Int32(0))
        source, target = (source & -CHUNK) + Int64(CHUNK * chunk), self._line(column, chunk)
        for done in range(0, self.width, 8):
            self._copy(target + 2 * done, source, left > done)
            source += 8 * self.column_stride

    @cute.jit
    def _gather(self, first: Int32, begin: Int32, end: Int32) -> None:
        """Copy the mask element by element. Two lanes take a row, and each takes every eighth column in turn."""
        lane = _lane_at(first)
        for column in cutlass.range(lane >> 4, 8, 2, unroll=1):
            source, place = self._source(lane & 15, first + column), self.place(lane & 15, column, first)
            if self.size == 4:
                self._gather_words(source, place, begin - column, end - column)
            else:
                for done in cutlass.range(begin & -8, end, 8 * GATHERED_AT_ONCE, unroll=1):
                    own = source + Int64(done) * self.column_stride
                    self._gather_halves(own, place + 2 * done, begin - column - done, end - column - done)

    def _gather_words(self, source: Int64, place: Int32, begin: Int32, end: Int32) -> None:
        for done in range(0, self.width, 8):
            wanted = (begin <= done) & (end > done)
            access_memory("cp.async.ca.shared.global [{$r0}], [{$r1}], 4, 4", [place + 4 * done, source], wanted, None)
            source += 8 * self.column_stride

    def _gather_halves(self, source: Int64, place: Int32, begin: Int32, end: Int32) -> None:
        instruction = (
            "{ .reg .pred on; setp.ne.b32 on, {$r0}, 0; mov.b32 {$w0}, 0; @on ld.global.nc.u16 {$w0}, [{$r1}]; }"
        )
        wanted = {done: (begin <= done) & (end > done) for done in range(0, min(8 * GATHERED_AT_ONCE, self.width), 8)}
        values = [
            cute.arch.inline_ptx(
                instruction, write_only_types=[Int32], read_only_args=[Int32(on), source + done * self.column_stride]
            )
            for done, on in wanted.items()
        ]
        for (done, on), value in zip(wanted.items(), values, strict=True):
            cute.arch.inline_ptx(
                "st.shared.u16 [{$r0}], {$r1};", read_only_args=[place + 2 * done, value], predicate=on
            )
