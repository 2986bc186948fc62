"""float32 products on wgmma. Each factor is split into three bfloat16, so a product takes six on the tensor cores.

That is as fast as three of TF32 would be, and only in 16 bits can wgmma read a tile transposed. The tensor cores
truncate their sums, so the small terms go first, and each tile's product is summed on its own.

A tile of triples has a panel for each part.
"""

from dataclasses import replace

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from ..common.fragments import make_accumulator, make_packed, pack, unpack
from ..common.tiles import Shared
from ..instances import TRIPLE
from . import wgmma

# The parts of the left and the right factor. Smaller terms than these are below float32's precision.
TERMS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))


def split(pair: list[Float32]) -> list[Int32]:
    """Return a word for each part of two values, from the largest on."""
    words = [pack(pair[0], pair[1], cutlass.BFloat16)]
    while len(words) < TRIPLE:
        pair = [x - taken for x, taken in zip(pair, unpack(words[-1], cutlass.BFloat16), strict=True)]
        words.append(pack(pair[0], pair[1], cutlass.BFloat16))
    return words


def start_gemm(accumulator: cute.Tensor, a: Shared, b: Shared, a_stage: Int32, b_stage: Uint32, swapped: bool) -> None:
    """Start setting the accumulator to a·bᵀ. `swapped` keeps the bits of b·aᵀ."""
    for index, term in enumerate(TERMS):
        left, right = term[:: -1 if swapped else 1]
        stages = {"a_stage": TRIPLE * a_stage + left, "b_stage": TRIPLE * b_stage + right}
        wgmma.gemm(accumulator, _by_parts(a), _by_parts(b), accumulate=index > 0, wait=False, **stages)


def add_gemm_of_fragment(accumulator: cute.Tensor, a: cute.Tensor, b: Shared, b_stage: Uint32) -> None:
    """Add a·b, where `a` is an earlier result."""
    parts = [make_packed(b.layout.rows) for _ in range(TRIPLE)]
    for index in range(cute.size(a) // 2):
        for part, word in zip(parts, split([a[2 * index], a[2 * index + 1]]), strict=True):
            part[index] = word
    product, right = make_accumulator(b.layout.panel_columns), replace(_by_parts(b), transposed=True)
    for index, (left, part) in enumerate(TERMS):
        wgmma.gemm(product, parts[left], right, accumulate=index > 0, wait=False, b_stage=TRIPLE * b_stage + part)
    wgmma.wait_for_gemms()
    for index in range(cute.size(product)):
        accumulator[index] += product[index]


def _by_parts(tile: Shared) -> Shared:
    """View each panel as a stage."""
    layout = tile.layout
    return replace(tile, layout=replace(layout, columns=layout.panel_columns, stages=TRIPLE * layout.stages))
