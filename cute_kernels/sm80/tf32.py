"""float32 products on mma.sync. Each factor is split into two TF32, so a product takes three on the tensor cores.

Those truncate their sums, so they add only a few terms at a time, and the results are summed in float32. A tile of
float32 is stored as one of twice as many 16-bit values.
"""

import cutlass.cute as cute
from cutlass import Float32, Int32

from ..common.access import load_shared
from ..common.fragments import first_column, first_row
from ..common.tiles import Shared, load_matrices

DROPPED_BITS = 13

# The high and the low parts of one operand.
Pair = tuple[list[Int32], list[Int32]]


def gemm(accumulator: cute.Tensor, a: Shared, b: Shared, accumulate: bool = False, swapped: bool = False) -> None:
    """Set the accumulator to a's first 16 rows times bᵀ, or add that. `swapped` keeps the bits of b times aᵀ."""
    lane, layout = cute.arch.lane_idx(), b.layout
    for done in range(0, layout.columns, 32):
        lefts = [_split(load_matrices(a.address + a.layout.matrix_offset(0, done // 16 + x))) for x in range(2)]
        address = b.address + layout.offset(lane & 7, (lane >> 3) * 16, done)
        for block in range(layout.rows // 8):
            words = load_matrices(address + 8 * block * layout.swizzle_bytes)
            sums = _products(lefts, [_split(words[:2]), _split(words[2:])], swapped)
            for place, value in enumerate(sums, 4 * block):
                accumulator[place] = accumulator[place] + value if accumulate or done else value


def add_gemm_of_fragment(accumulator: cute.Tensor, a: cute.Tensor, b: Shared) -> None:
    """Add a·b, where `a` is an earlier result. A thread holds neighbouring columns of it, and b's rows follow."""
    layout = b.layout
    lefts = [_split([a[4 * step + x].bitcast(Int32) for x in (0, 2, 1, 3)]) for step in range(layout.rows // 8)]
    for block in range(layout.columns // 16):
        addresses = [b.address + layout.offset(first_column() + x, 4 * first_row(), 16 * block) for x in range(2)]
        rights = [
            _split([load_shared(address + row * layout.swizzle_bytes, Int32) for address in addresses])
            for row in range(0, layout.rows, 8)
        ]
        for place, value in enumerate(_products(lefts, rights, False), 4 * block):
            accumulator[place] += value


def _split(words: list[Int32]) -> Pair:
    """The tensor cores ignore the last bits of the low part."""
    highs = [(word + 2 ** (DROPPED_BITS - 1)) & -(2**DROPPED_BITS) for word in words]
    return highs, [(x.bitcast(Float32) - y.bitcast(Float32)).bitcast(Int32) for x, y in zip(words, highs, strict=True)]


def _products(lefts: list[Pair], rights: list[Pair], swapped: bool) -> list[Float32]:
    """The small terms go first, while truncating the sum costs nothing."""
    sums = [Float32(0.0)] * 4
    for left_part, right_part in (*((0, 1), (1, 0))[:: -1 if swapped else 1], (0, 0)):
        for left, right in zip(lefts, rights, strict=True):
            sums = cute.arch.inline_ptx(
                "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {{$w0}, {$w1}, {$w2}, {$w3}}, "
                "{{$r0}, {$r1}, {$r2}, {$r3}}, {{$r4}, {$r5}}, {{$r6}, {$r7}, {$r8}, {$r9}};",
                write_only_types=[Float32] * 4,
                read_only_args=[*left[left_part], *right[right_part], *sums],
            )
    return list(sums)
