"""A warp's rows computed again in plain float32 arithmetic, for inputs that pairs of float16 cannot hold (`watch`).

It reads global memory and meets no other warp, so it can follow either main loop. It is written to be short, not fast.
"""

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common.access import load_if
from ..common.fragments import ROWS, add, by_rows, first_column, first_row, fold, make_accumulator, select
from .block import Block
from .pairs import FLOAT_BYTES, PairedTile
from .softmax import ExactSoftmax
from .watch import Watch

# An accumulator's block is 8 columns wide, and a thread holds two of them.
BLOCK_COLUMNS, OWN_COLUMNS = 8, 2


def _locate(tile: PairedTile, row: Int32) -> tuple[Int64, Boolean]:
    return tile.address_of(row, Int32(0)), row < tile.length


def _load(place: tuple[Int64, Boolean], column: Int32, count: int, columns: Int32) -> list[Float32]:
    address, present = place
    return load_if(present & (column < columns), address + Int64(column * FLOAT_BYTES), Float32(0.0), count)


def _shift(fragment: cute.Tensor) -> None:
    """Move each block one place to the left and clear the last, since a loop cannot index registers."""
    columns = cute.size(fragment, [1])
    for row in range(ROWS):
        for column in range(columns):
            fragment[row, column] = fragment[row, column + OWN_COLUMNS] if column + OWN_COLUMNS < columns else 0.0


def _add_products(block: Block, scores: cute.Tensor, first_key: Int32, channel: Int32) -> None:
    """Add the products of four channels to the last block of scores."""
    columns, last = block.q.source.columns, cute.size(scores, [1]) - OWN_COLUMNS
    queries = [_load(_locate(block.q, block.warp_row + first_row() + 8 * x), channel, 4, columns) for x in range(ROWS)]
    for column in range(OWN_COLUMNS):
        key = _load(_locate(block.k, first_key + first_column() + column), channel, 4, columns)
        for row, query in enumerate(queries):
            scores[row, last + column] += fold([a * b for a, b in zip(query, key, strict=True)], add)


def _add_value(block: Block, sums: cute.Tensor, weights: cute.Tensor, key: Int32) -> None:
    """The value of one key of the first block of weights."""
    holder, place = (cute.arch.lane_idx() & ~3) + (key >> 1 & 3), _locate(block.v, key)
    own = [cute.arch.shuffle_sync(select(key & 1 == 0, weights[x, 0], weights[x, 1]), holder) for x in range(ROWS)]
    for first in range(0, cute.size(sums, [1]), OWN_COLUMNS):
        channel = first_column() + first // OWN_COLUMNS * BLOCK_COLUMNS
        for column, value in enumerate(_load(place, channel, OWN_COLUMNS, block.v.source.columns), first):
            for row, weight in enumerate(own):
                sums[row, column] = cute.math.fma(weight, value, sums[row, column])


def _zeros(columns: int) -> cute.Tensor:
    fragment = by_rows(make_accumulator(columns))
    fragment.fill(0.0)
    return fragment


def _afresh(block: Block) -> Block:
    """The staged kernels have no registers to hold addresses from one turn to the next."""
    return block.located_again() if block.config.stages else block


@cute.jit
def _redo(block: Block) -> None:
    """This is one flat loop, since ptxas would give nested ones the registers that the main loop needs.

    For each tile, its turns first go through the blocks of keys and their channels, and then through the keys' values.
    """
    config, steps = block.config, block.steps()
    softmax = ExactSoftmax.create(_zeros(config.value_dim))
    scores, sums = _zeros(config.tile_keys), _zeros(config.value_dim)
    block.options.fetch(steps.entry(steps.begin))
    step, key, channel = steps.begin, Int32(0), Int32(0)
    while step < steps.end:
        first_key = block.options.first_key(steps.entry(step))
        if key < config.tile_keys:
            if channel == 0:
                _shift(scores)
            _add_products(_afresh(block), scores, first_key + key, channel)
            more = (channel + 4 < block.q.source.columns) & (first_key + key < block.k.length)
            key, channel = select(more, key, key + BLOCK_COLUMNS), select(more, channel + 4, Int32(0))
        else:
            if key == config.tile_keys:
                softmax.shrink(block.softmax_step(scores, steps.entry(step), steps.entry(step + 1), softmax))
            _add_value(_afresh(block), sums, scores, first_key + key - config.tile_keys)
            key += 1
            if key & (BLOCK_COLUMNS - 1) == 0:
                _shift(scores)
            if key == 2 * config.tile_keys:
                softmax.accumulate([Float32(1.0)] * ROWS, sums, [Float32(1.0)] * ROWS)
                sums.fill(0.0)
                step, key = step + 1, Int32(0)
    _afresh(block).store(softmax)


@cute.jit
def store_or_redo(block: Block, softmax: ExactSoftmax, watch: Watch) -> None:
    """What follows either main loop."""
    lost = block.in_any_slice(watch.lost_precision(block.query_sizes(), block.args.scale, softmax.maximum))
    if lost & (block.warp_row < block.q.length):
        _redo(block.located_again())
    else:
        block.store(softmax)
