"""Heads of more than 256 columns on mma.sync. No row fits shared memory whole, so products sum over chunks of columns.

Both operands of such a product are copied again at each step, through two stages. A block sums only some columns of its
result, so the widest heads compute their scores several times.

Barriers: one of the whole block before a product, which frees all buffers, and one for each chunk.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from ..common.access import wait_for_copies
from ..common.fragments import by_rows, select
from ..common.options import KeyTiles
from ..common.output import as_factor
from ..common.tiles import Shared
from ..float32.softmax import ExactSoftmax
from . import mma, tf32

# A `Copier` or a `Gatherer`, and the first row to copy.
Source = tuple[Any, Int32]


def gemm(result: cute.Tensor, dtype: str, left: Source, right: Source, warp_row: Int32, **options: Any) -> None:
    """Set `result` to the warp's rows of `left` times rightᵀ. The block must have met since the buffers' last use."""
    result.fill(0.0)
    _copy((left, right), Int32(0), Int32(0))
    _sum_chunks(result, (left, right), lambda a, b: _multiply(result, dtype, a.from_row(warp_row), b, **options))


def add_gemm_of_fragment(result: cute.Tensor, dtype: str, left: cute.Tensor, right: Shared) -> None:
    """`left` comes from `as_factor`."""
    if dtype == "float32":
        tf32.add_gemm_of_fragment(result, left, right)
    else:
        mma.gemm([result], [left], replace(right, transposed=True), accumulate=True)


def _multiply(result: cute.Tensor, dtype: str, left: Shared, right: Shared, swapped: bool = False) -> None:
    if dtype == "float32":
        tf32.gemm(result, left, right, accumulate=True, swapped=swapped)
    else:
        mma.gemm([result], [left], right, accumulate=True)


def _copy(sources: tuple[Source, Source], column: Int32, stage: Int32) -> None:
    for copier, row in sources:
        replace(copier.from_column(column), target=copier.target.in_stage(stage)).copy(row)


@cute.jit
def _sum_chunks(
    result: cute.Tensor, sources: tuple[Source, Source], multiply: cutlass.Constexpr[Callable[[Shared, Shared], None]]
) -> None:
    (left, _), (right, _) = sources
    width, stage = left.target.layout.columns, Int32(0)
    for column in cutlass.range(0, left.columns, width, unroll=1):
        wait_for_copies()
        cute.arch.sync_threads()
        if column + width < left.columns:
            _copy(sources, column + width, stage ^ 1)
        multiply(left.target.in_stage(stage), right.target.in_stage(stage))
        stage ^= 1


@cute.jit
def attend(block: Any) -> None:
    """Run the main loop of a forward `Block`. The softmax costs little beside such products, so it is the exact one."""
    config, (band,), options = block.config, block.bands, block.options
    tiles = KeyTiles.of(config, block.args, block.sequence, block.head, block.row)
    softmax = ExactSoftmax(band.softmax.reference, band.softmax.row_sum, by_rows(band.output))
    softmax.clear()
    for step in cutlass.range(tiles.count, unroll=1):
        entry = tiles.entry(step)
        first_key = options.first_key(entry)
        cute.arch.sync_threads()
        block.v.copy(first_key)
        gemm(band.scores, config.dtype, (block.q, block.row), (block.k, first_key), band.row - block.row)
        options.apply(by_rows(band.scores), entry)
        softmax.shrink(softmax.softmax_step(by_rows(band.scores)))
        if block.args.dropout.seed != 0:
            _drop(block, by_rows(band.scores), first_key)
        add_gemm_of_fragment(band.output, config.dtype, as_factor(config.dtype, band.scores), block.own_values())


def _drop(block: Any, weights: cute.Tensor, first_key: Int32) -> None:
    for row, column, kept in block.options.rows.choices(block.args.dropout, first_key, cute.size(weights, [1])):
        weights[row, column] = select(kept, weights[row, column], Float32(0.0))
