"""Tiles of 16-bit values in shared memory, in the swizzled layout that TMA, wgmma and ldmatrix agree on."""

from dataclasses import dataclass
from typing import TypeAlias

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from ..instances import BackwardInstance, ForwardInstance
from .fragments import ELEMENT_BYTES, Dtype

# The most shared memory that a block can have: on Hopper, and on 8.6, 8.9 and 12.0.
CAPACITY = {"sm90": 227 * 1024, "sm80": 99 * 1024}


@dataclass(frozen=True)
class TileLayout:
    """`stages` tiles of rows x columns 16-bit values. A float32 counts as two, and two e4m3 as one.

    A tile is a run of panels. A panel holds every row of one swizzle span of columns, and is what one TMA box fills.
    """

    dtype: Dtype
    rows: int
    columns: int
    stages: int = 1
    sliced: bool = False  # whether TMA gives each block of a cluster its own run of columns

    @property
    def swizzle_bytes(self) -> int:
        return next(span for span in (128, 64, 32) if self.columns * ELEMENT_BYTES % span == 0)

    @property
    def panel_columns(self) -> int:
        return self.swizzle_bytes // ELEMENT_BYTES

    @property
    def panels(self) -> int:
        return self.columns // self.panel_columns

    @property
    def panel_bytes(self) -> int:
        return self.rows * self.swizzle_bytes

    @property
    def stage_bytes(self) -> int:
        return self.panels * self.panel_bytes

    @property
    def bytes(self) -> int:
        return self.stages * self.stage_bytes

    def offset(self, row: Int32, byte: Int32, column: int = 0) -> Int32:
        """Locate the place `byte` bytes past `column` in a row. The two must have no set bit in common."""
        panel, column = divmod(column, self.panel_columns)
        start = row * self.swizzle_bytes + byte
        swizzled = start ^ ((start >> 3) & (self.swizzle_bytes - 16))
        return (swizzled ^ (column * ELEMENT_BYTES)) + panel * self.panel_bytes

    def matrix_offset(self, row: Int32 | int, block: int) -> Int32:
        """Locate this lane's address for ldmatrix or stmatrix of the 16x16 values at `row` and column 16*`block`."""
        lane = cute.arch.lane_idx()
        return self.offset(row + (lane & 15), (lane >> 4) * 16, 16 * block)


@dataclass(frozen=True)
class Shared:
    """An operand in shared memory. A product sums over its columns, or over its rows if `transposed`."""

    layout: TileLayout
    address: Int32
    transposed: bool = False

    @property
    def extent(self) -> int:
        """The size of the dimension that is not summed over."""
        return self.layout.columns if self.transposed else self.layout.rows

    @property
    def depth(self) -> int:
        return self.layout.rows if self.transposed else self.layout.columns

    def in_stage(self, stage: Int32) -> "Shared":
        return Shared(self.layout, self.address + stage * self.layout.stage_bytes, self.transposed)

    def from_row(self, row: Int32 | int) -> "Shared":
        """Return the tile from `row` on, for ldmatrix. `row` is a multiple of 8."""
        return Shared(self.layout, self.address + row * self.layout.swizzle_bytes, self.transposed)


# A register operand is a `fragments.make_packed` tensor.
Operand: TypeAlias = Shared | cute.Tensor


def shared_total(config: ForwardInstance | BackwardInstance, regions: list[int]) -> int:
    size, capacity = sum(regions), CAPACITY[config.family]
    if size > capacity:
        raise ValueError(f"{config} needs {size} bytes of shared memory; a block can have {capacity}")
    return size


def shared_base() -> Int32:
    # The shuffle hides where the address comes from, or ptxas would derive it again in every loop round.
    return cute.arch.make_warp_uniform(Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=1024).toint()))


def load_matrices(address: Int32, transposed: bool = False) -> list[Int32]:
    instruction = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
    return list(
        cute.arch.inline_ptx(
            instruction + " {{$w0}, {$w1}, {$w2}, {$w3}}, [{$r0}];",
            write_only_types=[Int32] * 4,
            read_only_args=[address],
        )
    )


def store_matrices(address: Int32, words: list[Int32]) -> None:
    """Needs compute capability 9.0."""
    instruction = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{$r0}], {{$r1}, {$r2}, {$r3}, {$r4}};"
    cute.arch.inline_ptx(instruction, read_only_args=[address, *words])


def load_operand(operand: cute.Tensor, layout: TileLayout, address: Int32, warp_row: Int32 | int) -> None:
    """Read a warp's 16 rows of a tile into a register operand."""
    for block in range(layout.columns // 16):
        for index, word in enumerate(load_matrices(address + layout.matrix_offset(warp_row, block))):
            operand[4 * block + index] = word


def store_operand(operand: cute.Tensor, layout: TileLayout, address: Int32, warp_row: Int32) -> None:
    """Write a register operand into a warp's 16 rows of a tile. Needs compute capability 9.0."""
    for block in range(layout.columns // 16):
        store_matrices(address + layout.matrix_offset(warp_row, block), [operand[4 * block + x] for x in range(4)])
