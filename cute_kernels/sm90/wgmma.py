"""Warpgroup matrix products."""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from ..common.tiles import Operand, Shared

M = 64
K = 16


def _as_tensor(operand: Shared) -> cute.Tensor:
    """(row, column, stage), or (column, row, stage) if transposed."""
    tile = operand.layout
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind[f"K_SW{tile.swizzle_bytes}"], tile.dtype)
    layout = cute.tile_to_shape(atom, (tile.rows, tile.columns * 16 // tile.dtype.width, tile.stages), (0, 1, 2))
    start = cute.make_ptr(tile.dtype, operand.address, cutlass.AddressSpace.smem, assumed_align=1024)
    modes = [1, 0, 2] if operand.transposed else [0, 1, 2]
    return cute.make_tensor(cute.recast_ptr(start, layout.inner), cute.select(layout.outer, modes))


def _major(operand: Operand) -> OperandMajorMode:
    return OperandMajorMode.MN if isinstance(operand, Shared) and operand.transposed else OperandMajorMode.K


def gemm(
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
    accumulator alone until `wait_for_gemms` covers this group.
    """
    if swap:
        a, b, a_stage, b_stage = b, a, b_stage, a_stage
    if not isinstance(b, Shared):
        raise TypeError("the operand that gives the accumulator's columns must be in shared memory")
    if isinstance(a, Shared) and a.extent != M:
        raise ValueError(f"the other operand must give the accumulator's {M} rows, not {a.extent}")
    dtype = b.layout.dtype
    source = warpgroup.OperandSource.SMEM if isinstance(a, Shared) else warpgroup.OperandSource.RMEM
    if dtype.width == 8:
        op = warpgroup.MmaF8Op(dtype, dtype, Float32, (M, b.extent, 2 * K), source, _major(a), _major(b))
    else:
        op = warpgroup.MmaF16BF16Op(dtype, Float32, (M, b.extent, K), source, _major(a), _major(b))
    mma = cute.make_tiled_mma(cute.make_mma_atom(op))
    group = mma.get_slice(0)

    if isinstance(a, Shared):
        left = mma.make_fragment_A(group.partition_A(_as_tensor(a)))
        left = left[None, None, None, a_stage]
    else:
        shape = ((32 // dtype.width, 2, 2), 1, cute.size(a) // 4)
        left = cute.make_tensor(cute.recast_ptr(a.iterator, dtype=dtype), cute.make_layout(shape))
    right = mma.make_fragment_B(group.partition_B(_as_tensor(b)))
    right = right[None, None, None, b_stage]

    atom = cute.make_mma_atom(op)
    atom.set(warpgroup.Field.ACCUMULATE, accumulate)
    warpgroup.fence()
    for step in range(cute.size(right, [2])):
        cute.gemm(atom, accumulator, left[None, None, step], right[None, None, step], accumulator)
        atom.set(warpgroup.Field.ACCUMULATE, True)
    warpgroup.commit_group()
    if wait:
        wait_for_gemms()


def wait_for_gemms(in_flight: int = 0) -> None:
    """Wait until only the latest `in_flight` products may still be running."""
    warpgroup.wait_group(in_flight)
