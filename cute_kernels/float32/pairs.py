"""float32 values as the sum of two float16, a high and a low part, which keep 22 bits between them.

Each row is first scaled by a power of two that brings its largest magnitude to 2^14, the top of float16's range. So a
row's size does not matter, nor that of the rows beside it. An element far below its row's largest does lose bits, and
`watch` notices where that matters.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32

from ..common.access import Reading, Rows, load_if, store
from ..common.fragments import across_lanes, fold, pack, select
from ..common.tiles import Shared, TileLayout

TOP_EXPONENT = 14
FLOAT_BYTES = 4
ROW_LANES = 8  # that load a row, four values at a time
SMALLEST_SIZE = 2.0 ** (TOP_EXPONENT + 1 - 127)  # A row of zeros has this size.
LARGEST_SIZE = 2.0**127
KEPT_BINADES = 19  # An element up to so many powers of two below its row's size keeps 20 bits.
SEVERAL_LANES = 3  # So many lanes of one row do not hold a smaller one by chance.


class Scaling(NamedTuple):
    size: Float32  # the power of two at or below the largest magnitude
    factor: Float32  # 2^TOP_EXPONENT / size

    @staticmethod
    def of(largest: Float32) -> "Scaling":
        # The bounds keep both numbers normal.
        exponent = cutlass.max(cutlass.min(largest.bitcast(Int32) & (255 << 23), 254 << 23), (TOP_EXPONENT + 1) << 23)
        factor = ((254 << 23) - exponent) + (TOP_EXPONENT << 23)
        return Scaling(exponent.bitcast(Float32), factor.bitcast(Float32))


def split(first: Float32, second: Float32) -> tuple[Int32, Int32]:
    """The high parts of two scaled values in one register, and their low parts in another."""
    high = pack(first, second, cutlass.Float16)
    rounded = cute.arch.inline_ptx(
        "{ .reg .b16 a, b; mov.b32 {a, b}, {$r0}; cvt.f32.f16 {$w0}, a; cvt.f32.f16 {$w1}, b; }",
        write_only_types=[Float32] * 2,
        read_only_args=[high],
        has_side_effects=False,
    )
    return high, pack(first - rounded[0], second - rounded[1], cutlass.Float16)


def _marked_size(values: list[Float32], size: Float32, columns: Int32) -> Float32:
    """Negative if the row holds a value that is too small but not zero; -inf if it holds several, or an infinity."""
    # Doubling drops the sign, and the subtraction makes zero the largest.
    least = fold([x.bitcast(Uint32) * 2 - 1 for x in values], cutlass.min)
    votes = cute.arch.vote_ballot_sync(Int32(least >> 1) < size.bitcast(Int32) - (KEPT_BINADES << 23))
    lanes = cute.arch.popc(votes & (Int32(2**ROW_LANES - 1) << (cute.arch.lane_idx() & -ROW_LANES)))
    hopeless = (lanes >= cutlass.min(cutlass.max((columns + 3) >> 2, 1), SEVERAL_LANES)) | (size == LARGEST_SIZE)
    return select(hopeless, Float32(-math.inf), select(lanes > 0, -size, size))


@dataclass(frozen=True)
class PairedTile:
    """Holds some rows of one head in shared memory: the high parts, the low parts, and each row's size."""

    layout: TileLayout
    address: Int32
    sizes: Int32
    source: Rows
    start: Int64
    length: Int32
    thread: Int32
    threads: int  # that fill the tile
    reading: Reading = Reading.SETTLED
    marks_rows: bool = False  # whether a row that loses bits gets a negative size

    def parts(self, transposed: bool = False) -> tuple[Shared, Shared]:
        high, low = (Shared(self.layout, self.address + part * self.layout.bytes, transposed) for part in range(2))
        return high, low

    def in_stage(self, stage: Int32 | int) -> "PairedTile":
        address, sizes = stage * (2 * self.layout.bytes), stage * (self.layout.rows * FLOAT_BYTES)
        return replace(self, address=self.address + address, sizes=self.sizes + sizes)

    def from_column(self, first: Int32) -> "PairedTile":
        return replace(
            self, source=self.source.from_column(first, FLOAT_BYTES), start=self.start + Int64(first * FLOAT_BYTES)
        )

    def make_registers(self) -> cute.Tensor:
        """Make the registers that hold this thread's share between `load` and `store`."""
        return cute.make_rmem_tensor(
            (self.layout.columns // ROW_LANES, self.layout.rows // self._rows_at_once), Float32
        )

    def load(self, registers: cute.Tensor, first: Int32) -> None:
        """What lies past the tensor's rows or columns becomes zeros."""
        column = (self.thread & (ROW_LANES - 1)) * 4
        for index in range(cute.size(registers, [1])):
            row = first + self._own_row() + index * self._rows_at_once
            address = self.address_of(row, column)
            for done in range(0, cute.size(registers, [0]), 4):
                present = (row < self.length) & (self.source.columns - column > done * ROW_LANES)
                for place, value in enumerate(
                    load_if(present, address + done * ROW_LANES * FLOAT_BYTES, Float32(0.0), 4, self.reading)
                ):
                    registers[done + place, index] = value

    def prefetch(self, first: Int32) -> None:
        """Bring a tile into L2, 64 bytes for each lane."""
        column = (self.thread & (ROW_LANES - 1)) * 16
        for skipped in range(0, self.layout.rows, self._rows_at_once):
            row = first + self._own_row() + skipped
            address = self.address_of(row, column)
            for done in range(0, self.layout.columns, 16 * ROW_LANES):
                cute.arch.inline_ptx(
                    "prefetch.global.L2 [{$r0}];",
                    read_only_args=[address + done * FLOAT_BYTES],
                    predicate=(row < self.length) & (self.source.columns - column > done),
                )

    def store(self, registers: cute.Tensor) -> None:
        layout, lane = self.layout, self.thread & (ROW_LANES - 1)
        for index in range(cute.size(registers, [1])):
            values = [registers[place, index] for place in range(cute.size(registers, [0]))]
            largest = across_lanes(fold([cute.math.abs(x) for x in values], cute.arch.fmax), cute.arch.fmax, ROW_LANES)
            scaling, skipped = Scaling.of(largest), index * self._rows_at_once
            size = _marked_size(values, scaling.size, self.source.columns) if self.marks_rows else scaling.size
            store("shared", self.sizes + (self._own_row() + skipped) * FLOAT_BYTES, [size], lane == 0)
            for done in range(0, len(values), 4):
                scaled = [x * scaling.factor for x in values[done : done + 4]]
                target = self.address + layout.offset(self._own_row(), 8 * lane, done * ROW_LANES)
                for part, words in enumerate(zip(split(*scaled[:2]), split(*scaled[2:]), strict=True)):
                    store("shared", target + (part * layout.bytes + skipped * layout.swizzle_bytes), list(words))

    def read_sizes(self, first: Int32, count: int) -> list[Float32]:
        """Read the size of one row, or of two rows of which the first is even."""
        targets = ", ".join(f"{{$w{index}}}" for index in range(count))
        values = cute.arch.inline_ptx(
            f"ld.shared{'.v2' * (count > 1)}.f32 {{{targets}}}, [{{$r0}}];",
            write_only_types=[Float32] * count,
            read_only_args=[self.sizes + first * FLOAT_BYTES],
        )
        return list(values) if count > 1 else [values]

    def address_of(self, row: Int32, column: Int32) -> Int64:
        return self.start + (Int64(Uint32(row)) * self.source.row_stride + Int64(column)) * FLOAT_BYTES

    @property
    def _rows_at_once(self) -> int:
        return self.threads // ROW_LANES

    def _own_row(self) -> Int32:
        """The two rows that half a warp stores at once must fall in different banks."""
        group = self.thread >> 3
        return (group & ~7) + (group & 1) * 4 + (group >> 1 & 3) if self.layout.swizzle_bytes == 128 else group
