"""What the fused kernel keeps in global memory for each slot of queries, and the kernels before and after it.

Terms   each query's -lse*log2(e), and then each one's delta. A lane's four of every 16 lie side by side.
Sums    of Q's gradient, in float32: a piece of 16 x 64 for each consumer warp, in the order of its registers.
"""

import math
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ...common.access import Reading, load_if, store
from ...common.divisor import divide
from ...common.fragments import ROWS, WARP_ROWS, by_rows, element_type, first_column, first_row, make_accumulator
from ...common.output import normalize
from ...common.softmax import LOG2_E, MAX_FUSED_SHIFT
from ...instances import WARPGROUP_ROWS, FusedBackward
from ..arguments import Backward, Run
from ..block import store_rows
from ..records import Query

FLOAT_BYTES, VECTOR_BYTES = 4, 16
WARPS = FusedBackward.tile_rows // WARP_ROWS
PIECE_COLUMNS = 64
PIECE_BYTES = WARP_ROWS * PIECE_COLUMNS * FLOAT_BYTES
SUMS_BYTES = WARPS * PIECE_BYTES


def terms_bytes(config: FusedBackward) -> int:
    return 2 * config.step_queries * FLOAT_BYTES


def piece_of(config: FusedBackward, warpgroup: Int32) -> tuple[Int32, Int32]:
    """Which 64 of a slot's queries, and which 64 columns."""
    return (Int32(0), warpgroup) if config.step_queries == WARPGROUP_ROWS else (warpgroup, Int32(0))


def vector_offset(index: int) -> Int32:
    """Within a piece, of this lane's `index`-th four registers."""
    return (32 * index + cute.arch.lane_idx()) * VECTOR_BYTES


class Scratch(NamedTuple):
    terms: Int64
    sums: Int64

    def terms_of(self, config: FusedBackward, slot: Int32) -> Int64:
        """Slots count through all heads."""
        return self.terms + Int64(slot) * terms_bytes(config)

    def sums_of(self, slot: Int32, warp: Int32) -> Int64:
        return self.sums + Int64(slot) * SUMS_BYTES + Int64(warp * PIECE_BYTES)


class Slot(NamedTuple):
    """A block's queries, in the kernels before and after.

    They go backwards, and so start with what L2 holds, and take all heads together, as those lie side by side.
    """

    number: Int32
    sequence: Int32
    head: Int32
    run: Run
    row: Int32

    @staticmethod
    def of_block(config: FusedBackward, args: Backward) -> "Slot":
        index = cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0]
        slot = divide(index, Int32(args.heads))
        head = index - slot * Int32(args.heads)
        number = head * Int32(args.queries.slots) + slot
        sequence, tile = args.queries.locate(slot, Int32(args.sequences), config.step_queries)
        run = args.queries.run(sequence)
        return Slot(
            number, sequence, head, run, Int32(cutlass.select_(tile < 0, run.length, tile * config.step_queries))
        )


def _prepare(config: FusedBackward, scratch: Scratch, args: Backward) -> None:
    slot, warp, first_lane = Slot.of_block(config, args), cute.arch.warp_idx(), first_column() == 0
    own = [done + 8 * warp + first_row() for done in range(0, config.step_queries, 8 * WARPS)]
    rows = [slot.row + index for index in own]
    queries = [Query(args, slot.sequence, slot.head, slot.run.first + row, row < slot.run.length) for row in rows]
    records = [query.open(element_type(config.dtype), config.head_dim) for query in queries]
    for index in range(PIECE_BYTES // (32 * VECTOR_BYTES)):
        store("global", scratch.sums_of(slot.number, warp) + Int64(vector_offset(index)), [Int32(0)] * 4)
    for index, query, record in zip(own, queries, records, strict=True):
        place = (index & ~14) + 2 * (index & 6) + ((index & 8) >> 2)
        address, shift = scratch.terms_of(config, slot.number) + Int64(place * FLOAT_BYTES), -record.origin * LOG2_E
        store("global", address, [shift], first_lane)
        store("global", address + config.step_queries * FLOAT_BYTES, [record.delta], first_lane)
        store("global", args.alarm, [Int32(1)], (cute.math.abs(shift) > MAX_FUSED_SHIFT) & (record.origin != math.inf))
        query.store(record)


def _finish(config: FusedBackward, scratch: Scratch, args: Backward) -> None:
    slot, warp, sums = Slot.of_block(config, args), cute.arch.warp_idx(), make_accumulator(PIECE_COLUMNS)
    for index in range(cute.size(sums) // 4):
        address = scratch.sums_of(slot.number, warp) + Int64(vector_offset(index))
        for place, value in enumerate(load_if(cutlass.Boolean(True), address, Float32(0.0), 4, Reading.ONCE)):
            sums[4 * index + place] = value
    down, across = piece_of(config, warp >> 2)
    view, skipped = args.grad_q, Int64(across * PIECE_COLUMNS)
    view = view._replace(address=view.address + 2 * skipped, columns=view.columns - skipped)
    packed = normalize(by_rows(sums), [args.scale] * ROWS, element_type(config.dtype))
    row = slot.row + down * WARPGROUP_ROWS + (warp & 3) * WARP_ROWS
    store_rows(packed, view, slot.sequence, slot.head, slot.run, row)


@cute.kernel
def attention_backward_prepare(config: cutlass.Constexpr[FusedBackward], scratch: Scratch, args: Backward) -> None:
    _prepare(config, scratch, args)


@cute.kernel
def attention_backward_finish(config: cutlass.Constexpr[FusedBackward], scratch: Scratch, args: Backward) -> None:
    _finish(config, scratch, args)
