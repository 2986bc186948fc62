"""The kernels before and after the fused one. A block takes a slot.

They go backwards, and so start with what L2 holds, and take all heads together, as those lie side by side.
"""

import math
from itertools import product
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ...common.access import Reading, follow_previous_kernel, load_if, store
from ...common.divisor import divide
from ...common.fragments import ELEMENT_BYTES, element_type, first_column, first_row, select
from ...common.softmax import LOG2_E, MAX_FUSED_SHIFT
from ...instances import FusedBackward
from ..arguments import Backward, Run
from ..row_stats import Query
from .scratch import FLOAT_BYTES, PIECE_VECTORS, WARPS, Scratch, slot_pieces, term_place, vector_offset
from .target import Target, row_offset


def _head_and_slot(heads: Int32) -> tuple[Int32, Int32]:
    index = cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0]
    slot = divide(index, heads)
    return index - slot * heads, slot


class Slot(NamedTuple):
    number: Int32
    sequence: Int32
    head: Int32
    run: Run
    row: Int32

    @staticmethod
    def of_block(config: FusedBackward, scratch: Scratch, args: Backward) -> "Slot":
        head, slot = _head_and_slot(Int32(args.heads))
        sequence, tile = args.queries.locate(slot, Int32(args.sequences), config.step_queries)
        run, batch_heads = args.queries.run(sequence), scratch.batch_heads
        number = batch_heads.origin(config, args, sequence, run) + head * Int32(batch_heads.head_slots) + tile
        return Slot(number, sequence, head, run, select(tile < 0, run.length, tile * config.step_queries))

    def target(self, args: Backward) -> Target:
        address = args.grad_q.rows().at(self.sequence, self.run.first + self.row, self.head, ELEMENT_BYTES)
        return Target(address, self.run.length - self.row)


def _prepare(config: FusedBackward, scratch: Scratch, args: Backward) -> None:
    slot, warp, first_lane = Slot.of_block(config, scratch, args), cute.arch.warp_idx(), first_column() == 0
    own = [done + 8 * warp + first_row() for done in range(0, config.step_queries, 8 * WARPS)]
    rows = [slot.row + index for index in own]
    queries = [Query(args, slot.sequence, slot.head, slot.run.first + row, row < slot.run.length) for row in rows]
    row_stats = [query.open(element_type(config.dtype), config.head_dim) for query in queries]
    for done, index in product(range(0, slot_pieces(config), WARPS), range(PIECE_VECTORS)):
        address = scratch.sums_of(config, slot.number, done + warp) + Int64(vector_offset(index))
        wanted = (slot.number < scratch.batch_heads.held_slots()) & (done + warp < slot_pieces(config))
        store("global", address, [Int32(0)] * 4, wanted)
    first_thread, batch_heads = cute.arch.thread_idx()[0] == 0, Int32(scratch.batch_heads.total)
    slot.target(args).save(scratch.target_of(slot.number), first_thread)
    store("global", scratch.added(slot.number), [Int32(0)] * 2, first_thread & (slot.number < batch_heads))
    for index, query, stats in zip(own, queries, row_stats, strict=True):
        address = scratch.terms_of(config, slot.number) + Int64(term_place(index) * FLOAT_BYTES)
        shift = -stats.origin * LOG2_E
        store("global", address, [shift], first_lane)
        store("global", address + config.step_queries * FLOAT_BYTES, [stats.delta], first_lane)
        is_large = cute.math.abs(shift) > MAX_FUSED_SHIFT[element_type(config.dtype)]
        store("global", args.large_lse, [Int32(1)], is_large & (stats.origin != math.inf))
        query.store(stats)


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
def attention_backward_clear(
    config: cutlass.Constexpr[FusedBackward], large_lse: Int64, needs_values: Int64, scratch: Scratch
) -> None:
    follow_previous_kernel(config.arch)
    store("global", large_lse, load_if(needs_values != 0, needs_values, Int32(0), reading=Reading.FRESH))
    store("global", scratch.tile_counter, [Int32(0)])
    store("global", scratch.slot_counter, [Int32(0)])


@cute.kernel
def attention_backward_prepare(config: cutlass.Constexpr[FusedBackward], scratch: Scratch, args: Backward) -> None:
    follow_previous_kernel(config.arch)
    _prepare(config, scratch, args)


@cute.kernel
def attention_backward_finish(config: cutlass.Constexpr[FusedBackward], scratch: Scratch, args: Backward) -> None:
    follow_previous_kernel(config.arch)
    _finish(config, scratch, args)
