"""Warpgroup matrix products, and the shared-memory layouts that they read."""

from dataclasses import dataclass
from typing import TypeAlias

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from ..common.fragments import ELEMENT_BYTES, Dtype

M = 64
K = 16


@dataclass(frozen=True)
class TileLayout:
    """`stages` tiles of rows x columns 16-bit values.

    A tile is a run of panels. A panel holds every row of one swizzle span of columns, and is what one TMA box fills.
    """

    dtype: Dtype
    rows: int
    columns: int
    stages: int = 1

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

    def tensor(self, address: Int32, transposed: bool = False) -> cute.Tensor:
        """The tiles at `address` as (row, column, stage), or as (column, row, stage)."""
        kind = warpgroup.SmemLayoutAtomKind[f"K_SW{self.swizzle_bytes}"]
        atom = warpgroup.make_smem_layout_atom(kind, self.dtype)
        layout = cute.tile_to_shape(atom, (self.rows, self.columns, self.stages), (0, 1, 2))
        start = cute.make_ptr(self.dtype, address, cutlass.AddressSpace.smem, assumed_align=1024)
        modes = [1, 0, 2] if transposed else [0, 1, 2]
        return cute.make_tensor(cute.recast_ptr(start, layout.inner), cute.select(layout.outer, modes))

    def matrix_offset(self, row: Int32, block: int) -> Int32:
        """Where this lane points ldmatrix or stmatrix for the 16x16 values at `row` and column 16*`block`."""
        lane = cute.arch.lane_idx()
        panel, column = divmod(16 * block, self.panel_columns)
        start = (row + (lane & 15)) * self.swizzle_bytes + (lane >> 4) * 16
        swizzled = start ^ ((start >> 3) & (self.swizzle_bytes - 16))
        return (swizzled ^ (column * ELEMENT_BYTES)) + panel * self.panel_bytes


@dataclass(frozen=True)
class Shared:
    """An operand in shared memory. The product sums over its columns, or over its rows if `transposed`."""

    layout: TileLayout
    address: Int32
    transposed: bool = False

    @property
    def extent(self) -> int:
        """The size of the dimension that is not summed over."""
        return self.layout.columns if self.transposed else self.layout.rows

    @property
    def major(self) -> OperandMajorMode:
        return OperandMajorMode.MN if self.transposed else OperandMajorMode.K


# A register operand is a `fragments.make_packed` tensor.
Operand: TypeAlias = Shared | cute.Tensor


def make_accumulator(columns: int) -> cute.Tensor:
    """One thread's share of a 64 x `columns` float32 result."""
    return cute.make_rmem_tensor(((2, 2, columns // 8), 1, 1), Float32)


def product(
    accumulator: cute.Tensor,
    a: Operand,
    b: Operand,
    *,
    accumulate: bool | Boolean = False,
    wait: bool = True,
    swap: bool = False,
    a_stage: int | Int32 | Uint32 = 0,
    b_stage: int | Int32 | Uint32 = 0,
) -> None:
    """Set `accumulator` to a·bᵀ, or add that to it, as one commit group. With `swap` it gets the transpose, b·aᵀ.

    The operand that gives the accumulator's 64 rows may be in registers. Without `wait`, leave it and the
    accumulator alone until `wait_for_products` covers this group.
    """
    if swap:
        a, b, a_stage, b_stage = b, a, b_stage, a_stage
    if not isinstance(b, Shared):
        raise TypeError("the operand that gives the accumulator's columns must be in shared memory")
    if isinstance(a, Shared) and a.extent != M:
        raise ValueError(f"the other operand must give the accumulator's {M} rows, not {a.extent}")
    dtype = b.layout.dtype
    source = warpgroup.OperandSource.SMEM if isinstance(a, Shared) else warpgroup.OperandSource.RMEM
    a_major = a.major if isinstance(a, Shared) else OperandMajorMode.K
    op = warpgroup.MmaF16BF16Op(dtype, Float32, (M, b.extent, K), source, a_major, b.major)
    mma = cute.make_tiled_mma(cute.make_mma_atom(op))
    group = mma.get_slice(0)

    if isinstance(a, Shared):
        left = mma.make_fragment_A(group.partition_A(a.layout.tensor(a.address, a.transposed)))
        left = left[None, None, None, a_stage]
    else:
        shape = ((2, 2, 2), 1, cute.size(a) // 4)
        left = cute.make_tensor(cute.recast_ptr(a.iterator, dtype=dtype), cute.make_layout(shape))
    right = mma.make_fragment_B(group.partition_B(b.layout.tensor(b.address, b.transposed)))
    right = right[None, None, None, b_stage]

    atom = cute.make_mma_atom(op)
    atom.set(warpgroup.Field.ACCUMULATE, accumulate)
    warpgroup.fence()
    for step in range(cute.size(right, [2])):
        cute.gemm(atom, accumulator, left[None, None, step], right[None, None, step], accumulator)
        atom.set(warpgroup.Field.ACCUMULATE, True)
    warpgroup.commit_group()
    if wait:
        wait_for_products()


def wait_for_products(in_flight: int = 0) -> None:
    """Wait until only the latest `in_flight` products may still be running."""
    warpgroup.wait_group(in_flight)


def load_operand(operand: cute.Tensor, layout: TileLayout, address: Int32, warp_row: Int32) -> None:
    """Read a warp's 16 rows of a tile into a register operand."""
    for block in range(layout.columns // 16):
        words = cute.arch.inline_ptx(
            "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{$w0}, {$w1}, {$w2}, {$w3}}, [{$r0}];",
            write_only_types=[Int32] * 4,
            read_only_args=[address + layout.matrix_offset(warp_row, block)],
        )
        for index, word in enumerate(words):
            operand[4 * block + index] = word


def store_operand(operand: cute.Tensor, layout: TileLayout, address: Int32, warp_row: Int32) -> None:
    """Write a register operand into a warp's 16 rows of a tile."""
    for block in range(layout.columns // 16):
        cute.arch.inline_ptx(
            "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{$r0}], {{$r1}, {$r2}, {$r3}, {$r4}};",
            read_only_args=[
                address + layout.matrix_offset(warp_row, block),
                *(operand[4 * block + index] for index in range(4)),
            ],
        )
