"""The kernels before and after the fused one.

The first scans the lse, with a warp for each slot. Its other blocks each take a slot, whose deltas they find and whose
sums they zero. The last rounds the sums that are still held. Such blocks go backwards, and so start with what L2 holds,
and take all heads together, as those lie side by side.
"""

import math
from dataclasses import replace
from itertools import product

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ...common.access import Reading, follow_previous_kernel, load_if, store
from ...common.divisor import divide, divide_up
from ...common.fragments import element_type, first_column, first_row, select
from ...common.softmax import LOG2_E, MAX_FUSED_SHIFT
from ...instances import FusedBackward
from ..arguments import Backward
from ..row_stats import Query
from .scratch import PIECE_VECTORS, SCANNING_BLOCKS, WARPS, Scratch, slot_pieces, vector_offset
from .target import SlotPlace, Target, row_offset


def _head_and_slot(heads: Int32) -> tuple[Int32, Int32]:
    index = cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0]
    slot = divide(index, heads)
    return index - slot * heads, slot


def _prepared_heads(scratch: Scratch, args: Backward) -> tuple[Int32, Int32]:
    """Return how many heads of how many sequences cover those that are prepared."""
    count = Int32(scratch.batch_heads.prepared * args.group)
    return cutlass.min(count, Int32(args.heads)), divide_up(count, Int32(args.heads))


def prepare_blocks(scratch: Scratch, args: Backward) -> Int32:
    heads, sequences = _prepared_heads(scratch, args)
    return SCANNING_BLOCKS + heads * sequences * Int32(scratch.batch_heads.head_slots)


def _locate(
    config: FusedBackward, scratch: Scratch, args: Backward, head: Int32, slot: Int32
) -> tuple[Int32, SlotPlace]:
    """Return the number and the place of a head's slot."""
    sequence, tile = args.queries.locate(slot, Int32(args.sequences), config.step_queries)
    run, batch_heads = args.queries.run(sequence), scratch.batch_heads
    number = batch_heads.origin(config, args, sequence, run) + head * Int32(batch_heads.head_slots) + tile
    row = select(tile < 0, run.length, tile * config.step_queries)
    return number, SlotPlace(sequence, run.first + row, head, run.length - row)


def _query(args: Backward, place: SlotPlace, index: Int32) -> Query:
    return Query(args, place.sequence, place.head, place.row + index, index < place.rows)


def _scan_slot(config: FusedBackward, scratch: Scratch, args: Backward, index: Int32, flag: Int64) -> None:
    """Write all but the deltas' products."""
    batch_heads, dtype, lane = scratch.batch_heads, element_type(config.dtype), cute.arch.lane_idx()
    slot = divide(index, Int32(args.heads))
    number, place = _locate(config, scratch, args, index - slot * Int32(args.heads), slot)
    own = [done + lane for done in range(0, config.step_queries, 32)]
    row_stats = [_query(args, place, query).open(dtype, config.head_dim, dot=Float32(0.0)) for query in own]
    store("global", scratch.place_of(number), list(place), lane == 0)
    Target(place.address_in(args.grad_q), place.rows).save(scratch.target_of(number), lane == 0)
    store("global", scratch.added(number), [Int32(0)] * 2, (lane == 0) & (number < Int32(batch_heads.total)))
    for query, stats in zip(own, row_stats, strict=True):
        shift = -stats.origin * LOG2_E
        store("global", scratch.term_of(config, number, 0, query), [shift])
        store(
            "global", scratch.term_of(config, number, 1, query), [stats.delta], number >= batch_heads.prepared_slots()
        )
        store("global", flag, [Int32(1)], (cute.math.abs(shift) > MAX_FUSED_SHIFT[dtype]) & (stats.origin != math.inf))


@cute.jit
def _scan(config: cutlass.Constexpr[FusedBackward], scratch: Scratch, needs_values: Int64, args: Backward) -> None:
    block = cute.arch.block_idx()[0]
    flag = scratch.flags + 4 * Int64(block)
    if cute.arch.thread_idx()[0] == 0:
        store("global", flag, load_if(needs_values != 0, needs_values, Int32(0), reading=Reading.FRESH))
        store("global", scratch.tile_counter, [Int32(0)], block == 0)
        store("global", scratch.slot_counter, [Int32(0)], block == 0)
    cute.arch.sync_threads()
    first = cute.arch.warp_idx() * SCANNING_BLOCKS + block
    for index in cutlass.range(first, scratch.batch_heads.total_slots(), WARPS * SCANNING_BLOCKS, unroll=1):
        _scan_slot(config, scratch, args, index, flag)


def _prepare(config: FusedBackward, scratch: Scratch, args: Backward, number: Int32, place: SlotPlace) -> None:
    warp = cute.arch.warp_idx()
    own = [done + 8 * warp + first_row() for done in range(0, config.step_queries, 8 * WARPS)]
    queries = [_query(args, place, index) for index in own]
    row_stats = [query.open(element_type(config.dtype), config.head_dim) for query in queries]
    for done, index in product(range(0, slot_pieces(config), WARPS), range(PIECE_VECTORS)):
        address = scratch.sums_of(config, number, done + warp) + Int64(vector_offset(index))
        wanted = (number < scratch.batch_heads.held_slots()) & (done + warp < slot_pieces(config))
        store("global", address, [Int32(0)] * 4, wanted)
    for index, query, stats in zip(own, queries, row_stats, strict=True):
        store("global", scratch.term_of(config, number, 1, index), [stats.delta], first_column() == 0)
        # Only the sinks' gradient reads them.
        replace(query, present=query.present & (args.sinks != 0)).store(stats)


def _finish(config: FusedBackward, scratch: Scratch, args: Backward) -> None:
    """Round the sums of the batch-heads that are still held."""
    batch_heads, warp = scratch.batch_heads, cute.arch.warp_idx()
    head, slot = _head_and_slot(Int32(batch_heads.held.value) * Int32(args.group))
    number = batch_heads.recycled_slots() + head * Int32(batch_heads.head_slots) + slot
    place = number - batch_heads.displaced(batch_heads.slots.quotient(number))
    for done in range(0, slot_pieces(config), WARPS):
        sums, present = scratch.sums_of(config, place, done + warp), done + warp < slot_pieces(config)
        addresses = (sums + Int64(row_offset(row)) for row in range(PIECE_VECTORS))
        vectors = [load_if(present, address, Float32(0.0), 4, Reading.ONCE) for address in addresses]
        # A piece that is not present lies past the last column, so none of it is stored.
        Target.load(scratch.target_of(number)).fill(config, args, done + warp, vectors)


@cute.kernel
def attention_backward_prepare(
    config: cutlass.Constexpr[FusedBackward], scratch: Scratch, needs_values: Int64, args: Backward
) -> None:
    follow_previous_kernel(config.arch)
    if cute.arch.block_idx()[0] < SCANNING_BLOCKS:
        _scan(config, scratch, needs_values, args)
    else:
        number, place = _locate(config, scratch, args, *_head_and_slot(_prepared_heads(scratch, args)[0]))
        if number < scratch.batch_heads.prepared_slots():
            _prepare(config, scratch, args, number, place)


@cute.kernel
def attention_backward_finish(config: cutlass.Constexpr[FusedBackward], scratch: Scratch, args: Backward) -> None:
    follow_previous_kernel(config.arch)
    _finish(config, scratch, args)
