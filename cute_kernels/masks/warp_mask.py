"""Applies a mask to a warp's 16 rows of a mixed tile. Fragments are indexed (row, column)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common.access import load_if
from ..common.elements import load_float, size_of
from ..common.fragments import ROWS, column_offset, first_column, first_row, scale_scores, select
from ..instances import CELL, FLOATS
from .arguments import ROW_BYTES, Mask
from .staging import Staging

WORD_BITS = 32
# PTX that sets $w0 from the value in shared memory at $r0.
_READS = {
    "bfloat16": "{ .reg .b32 x; ld.shared.u16 x, [{$r0}]; shl.b32 {$w0}, x, 16; }",
    "float16": "{ .reg .b16 h; ld.shared.b16 h, [{$r0}]; cvt.f32.f16 {$w0}, h; }",
    "float32": "ld.shared.f32 {$w0}, [{$r0}];",
}


def hide_unset(scores: cute.Tensor, words: list[list[Int32]], hidden: Float32) -> None:
    """Each row has words for equal runs of columns. A word's lowest bit is that of this lane's first in the run."""
    run = cute.size(scores, [1]) // len(words[0])
    for row, own in enumerate(words):
        for column in range(cute.size(scores, [1])):
            seen = own[column // run] & (1 << column_offset(column % run)) != 0
            scores[row, column] = select(seen, scores[row, column], hidden)


@dataclass(frozen=True)
class WarpMask:
    mask: Mask
    by_keys: bool  # whether the rows are keys
    width: int  # of a tile
    sequence: Int32
    heads: tuple[Int32, ...]  # of this thread's two rows
    rows: tuple[Int32, ...]
    staging: Staging | None = None  # without it, each thread loads its own values

    @staticmethod
    def of(
        mask: Mask, by_keys: bool, width: int, sequence: Int32, head: Int32, warp_row: Int32, buffer: Int32 | None
    ) -> "WarpMask":
        values, order, staging = mask.values, -1 if by_keys else 1, None
        if buffer is not None:
            strides, sizes = (values.query_stride, values.key_stride), (Int32(mask.queries), Int32(mask.stored_keys))
            start, size = values.at(sequence, head), Int32(size_of(mask.kind))
            (row_stride, column_stride), (rows, columns) = strides[::order], sizes[::order]
            staging = Staging(start, row_stride, column_stride, rows, columns, size, warp_row, width, buffer)
        row = warp_row + first_row()
        return WarpMask(mask, by_keys, width, sequence, (head, head), (row, row + 8), staging)

    @cute.jit
    def fetch(self, first: Int32, mixed: Boolean) -> None:
        """Start copying what `add_values` needs. Wait for the copies before that."""
        if cutlass.const_expr(self.staging is not None):
            if mixed & self.mask.has_values & (self.staging.warp_row < self.staging.rows):  # type: ignore[union-attr]
                self.staging.fetch(first)  # type: ignore[union-attr]

    @cute.jit
    def scale_and_apply(self, scores: cute.Tensor, first: Int32, factor: Float32, mixed: Boolean) -> None:
        if mixed & self.mask.has_values:
            self.afresh(first).add_values(scores, first, factor)
        else:
            scale_scores(scores, factor)
            if mixed:
                self.afresh(first).hide(scores, first)

    def hide(self, scores: cute.Tensor, first: Int32) -> None:
        """Apply the bits."""
        run, order = math.gcd(self.width, WORD_BITS), -1 if self.by_keys else 1
        cells = range(0, self.width, math.gcd(self.width, CELL))
        entries = [
            [self.mask.entry(self.sequence, head, *(row, first + done)[::order]) for done in cells]
            for head, row in zip(self.heads, self.rows, strict=True)
        ]
        words = []
        for row, own in zip(self.rows, entries, strict=True):
            words.append([self._word(own[x // cells.step], row, first + x) for x in range(0, self.width, run)])
        hide_unset(scores, words, Float32(-math.inf))

    @cute.jit
    def add_values(self, scores: cute.Tensor, first: Int32, factor: Float32) -> None:
        """Multiply the scores by `factor`, and add the shifted values."""
        if cutlass.const_expr(self.staging is None):
            self.add(scores, first, factor, lambda row, column: self.value(first, row, column))
        else:
            cute.arch.sync_warp()
            for index in cutlass.range_constexpr(len(FLOATS)):
                if self.mask.kind == index:
                    self._add_staged(scores, first, factor, FLOATS[index])

    def value(self, first: Int32, row: int, column: int) -> Float32:
        """Load one of this thread's values from global memory."""
        place = (self.rows[row], first + first_column() + column_offset(column))[:: -1 if self.by_keys else 1]
        address = self.mask.values.at(self.sequence, self.heads[row], *self.mask.inside(*place))
        return load_float(address, self.mask.kind, Boolean(True))

    def add(self, scores: cute.Tensor, first: Int32, factor: Float32, value: Callable[[int, int], Float32]) -> None:
        by_row = [] if self.by_keys else self.row_shifts()
        for column in range(cute.size(scores, [1])):
            if self.by_keys and column % 2 == 0:
                address = self.mask.shifts.at(self.sequence, self.heads[0]) + 4 * Int64(first + first_column())
                pair = load_if(Boolean(True), address + 4 * column_offset(column), Float32(0.0), 2)
            for row in range(ROWS):
                shift = pair[column % 2] if self.by_keys else by_row[row]
                scores[row, column] = cute.math.fma(scores[row, column], factor, value(row, column) - shift)

    def row_shifts(self) -> list[Float32]:
        return [self.mask.shift(self.sequence, head, row) for head, row in zip(self.heads, self.rows, strict=True)]

    def afresh(self, first: Int32) -> "WarpMask":
        """Its places seem to depend on the column, so that no address is kept in a register between steps."""
        zero = first >> 31
        heads, rows = (tuple(x | zero for x in own) for own in (self.heads, self.rows))
        return replace(self, sequence=self.sequence | zero, heads=heads, rows=rows)

    def _word(self, entry: Int32, row: Int32, column: Int32) -> Int32:
        cell = self.mask.cell(entry, row, column, self.by_keys)
        address = cell + Int64((row & (CELL - 1)) * ROW_BYTES + (column & WORD_BITS) // 8)
        return load_if(Boolean(True), address, Int32(0))[0] >> (column & (WORD_BITS - 1)) + first_column()

    def _add_staged(self, scores: cute.Tensor, first: Int32, factor: Float32, dtype: str) -> None:
        assert self.staging is not None
        size, rows = 4 if dtype == "float32" else 2, [first_row() + 8 * row for row in range(ROWS)]
        places = [[self.staging.place(row, first_column() + half, first) for half in range(2)] for row in rows]

        def read(row: int, column: int) -> Float32:
            address = places[row][column % 2] + column // 2 * 8 * size
            return cute.arch.inline_ptx(_READS[dtype], write_only_types=[Float32], read_only_args=[address])

        self.add(scores, first, factor, read)
