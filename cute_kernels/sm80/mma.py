"""Matrix products on mma.sync. A warp multiplies one or more bands of 16 rows, which share each load of B."""

from collections.abc import Sequence

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from ..common.fragments import Dtype
from ..common.tiles import Operand, Shared, load_matrices


def gemm(accumulators: Sequence[cute.Tensor], bands: Sequence[Operand], b: Shared, accumulate: bool = False) -> None:
    """Set each accumulator to its band times bᵀ, or add that to it. A band in shared memory is a tile's first rows."""
    for depth in range(b.depth // 16):
        lefts = [left_operand(band, depth) for band in bands]
        for block in range(b.extent // 16):
            right = _right(b, block, depth)
            for accumulator, left in zip(accumulators, lefts, strict=True):
                for half in range(2):
                    places = range(8 * block + 4 * half, 8 * block + 4 * half + 4)
                    sums = [accumulator[place] if accumulate or depth else Float32(0.0) for place in places]
                    sums = _multiply_add(b.layout.dtype, left, right[2 * half : 2 * half + 2], sums)
                    for place, value in zip(places, sums, strict=True):
                        accumulator[place] = value


def add_product(accumulator: cute.Tensor, block: int, left: list[Int32], right: list[Int32]) -> None:
    """Add one product of float16 to a block of 8 columns."""
    sums = [accumulator[4 * block + index] for index in range(4)]
    for index, value in enumerate(_multiply_add(cutlass.Float16, left, right, sums)):
        accumulator[4 * block + index] = value


def left_operand(band: Operand, depth: int) -> list[Int32]:
    if isinstance(band, Shared):
        return load_matrices(band.address + band.layout.matrix_offset(0, depth))
    return [band[4 * depth + index] for index in range(4)]


def _right(b: Shared, block: int, depth: int) -> list[Int32]:
    """Load two operands of 8 columns, each into neighbouring registers."""
    layout, lane = b.layout, cute.arch.lane_idx()
    if b.transposed:
        return load_matrices(b.address + layout.matrix_offset(0, block) + 16 * depth * layout.swizzle_bytes, True)
    offset = layout.offset((lane & 7) + (lane >> 4) * 8, (lane & 8) * 2, 16 * depth)
    return load_matrices(b.address + offset + 16 * block * layout.swizzle_bytes)


def _multiply_add(dtype: Dtype, left: list[Int32], right: list[Int32], sums: list[Float32]) -> list[Float32]:
    kind = "bf16" if dtype is cutlass.BFloat16 else "f16"
    return list(
        cute.arch.inline_ptx(
            f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
            "{{$w0}, {$w1}, {$w2}, {$w3}}, {{$r0}, {$r1}, {$r2}, {$r3}}, {{$r4}, {$r5}}, {{$r6}, {$r7}, {$r8}, {$r9}};",
            write_only_types=[Float32] * 4,
            read_only_args=[*left, *right, *sums],
        )
    )
