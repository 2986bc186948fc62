"""What the fused kernel keeps in global memory.

A batch-head is what `TileOrder` calls one: the queries of one part of a group of heads, in one sequence or, with
offsets, in all. Slots of queries are numbered through the batch-heads, head by head.

Terms      for each slot: each query's -lse*log2(e), and then each one's delta. A lane's four of every 16 lie together.
Places     for each slot: a `SlotPlace`, in 16 bytes
Targets    likewise, a `Target`
Sums       of Q's gradient, in float32. A slot has pieces of 16 x 64, each in the order of a warp's
           registers. There is room for `held` batch-heads; batch-head n takes the place of batch-head n - held.
Counters   the tiles that were taken, and the slots that were taken to be emptied
Progress   for each batch-head: its tiles that have added their share, and its slots that were emptied
Flags      for each block that scans the lse: whether it found one that is too large
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from ...common.access import Reading, load_if
from ...common.divisor import Divisor, divide
from ...common.fragments import WARP_ROWS, select
from ...instances import WARPGROUP_ROWS, FusedBackward
from ..arguments import Backward, Run
from ..block import Step

FLOAT_BYTES, VECTOR_BYTES = 4, 16
WARPGROUPS, WARPS = 2, 8  # that consume
# A warp reads all their flags with one load.
SCANNING_BLOCKS = 128
PIECE_COLUMNS = 64
PIECE_BYTES = WARP_ROWS * PIECE_COLUMNS * FLOAT_BYTES
PIECE_VECTORS = PIECE_BYTES // (32 * VECTOR_BYTES)  # of a lane
# The sums should stay in L2, so K, V and the gradients, which pass through it once, are marked to leave it first.
# This is `eviction_policy("first")` on Hopper, which would take registers that the producer lacks.
EVICT_FIRST = 0x12F0 << 48


def terms_bytes(config: FusedBackward) -> int:
    return 2 * config.step_queries * FLOAT_BYTES


def term_place(index: Int32 | int) -> Int32:
    """Return where the terms of a slot's `index`-th query lie."""
    return (index & ~14) + 2 * (index & 6) + ((index & 8) >> 2)


def slot_pieces(config: FusedBackward) -> int:
    return config.step_queries // WARP_ROWS * max(config.head_dim // PIECE_COLUMNS, 1)


def piece_of(config: FusedBackward, four: Int32) -> tuple[Int32, Int32]:
    """Return which 64 of a slot's queries, and which 64 columns, a run of four pieces holds."""
    return (Int32(0), four) if config.step_queries == WARPGROUP_ROWS else (four, Int32(0))


def corner_of(config: FusedBackward, piece: Int32) -> tuple[Int32, Int32]:
    """Return a piece's first query in its slot, and its first column."""
    down, across = piece_of(config, piece >> 2)
    return down * WARPGROUP_ROWS + (piece & 3) * WARP_ROWS, across * PIECE_COLUMNS


def vector_offset(index: int) -> Int32:
    """Within a piece, of this lane's `index`-th four registers."""
    return (32 * index + cute.arch.lane_idx()) * VECTOR_BYTES


class BatchHeads(NamedTuple):
    total: Int64
    held: Divisor
    prepared: Int64  # the first so many get their deltas before the fused kernel: those that are held, or all
    heads: Int64  # the parts in a sequence
    key_tiles: Int64  # in each, once for each share
    head_slots: Int64  # of queries, in each of its heads
    slots: Divisor  # in all its heads

    def index_of(self, args: Backward, sequence: Int32, head: Int32) -> Int32:
        """`head` is a part."""
        return select(args.keys.offsets != 0, Int32(0), sequence) * Int32(self.heads) + head

    def origin(self, config: FusedBackward, args: Backward, sequence: Int32, queries: Run) -> Int32:
        """The number of the sequence's first slot, in its first head."""
        first = args.queries.first_slot(sequence, queries, config.step_queries)
        return first * select(args.queries.offsets != 0, Int32(1), Int32(args.heads))

    def slot(self, config: FusedBackward, origin: Int32, step: Step) -> Int32:
        return origin + step.head * Int32(self.head_slots) + divide(step.row, config.step_queries)

    def displaced(self, index: Int32) -> Int32:
        """How far a batch-head's sums lie before its slots' numbers."""
        return self.held.quotient(index) * self.held_slots()

    def held_slots(self) -> Int32:
        return Int32(self.held.value) * Int32(self.slots.value)

    def prepared_slots(self) -> Int32:
        return Int32(self.prepared) * Int32(self.slots.value)

    def total_slots(self) -> Int32:
        return Int32(self.total) * Int32(self.slots.value)

    def recycled_slots(self) -> Int32:
        """The first so many must make room."""
        return self.total_slots() - self.held_slots()


class Scratch(NamedTuple):
    terms: Int64
    places: Int64
    targets: Int64
    sums: Int64
    tile_counter: Int64
    slot_counter: Int64
    progress: Int64
    flags: Int64
    batch_heads: BatchHeads

    def terms_of(self, config: FusedBackward, number: Int32) -> Int64:
        return self.terms + Int64(number) * terms_bytes(config)

    def term_of(self, config: FusedBackward, number: Int32, which: int, query: Int32) -> Int64:
        """`which` is 0 for the shift, and 1 for the delta."""
        return self.terms_of(config, number) + Int64((which * config.step_queries + term_place(query)) * FLOAT_BYTES)

    def place_of(self, number: Int32) -> Int64:
        return self.places + Int64(number) * VECTOR_BYTES

    def target_of(self, number: Int32) -> Int64:
        return self.targets + Int64(number) * VECTOR_BYTES

    def sums_of(self, config: FusedBackward, place: Int32, piece: Int32 | int) -> Int64:
        return self.sums + Int64(place) * (slot_pieces(config) * PIECE_BYTES) + Int64(piece * PIECE_BYTES)

    def add(self, config: FusedBackward, place: Int32, piece: Int32, values: cute.Tensor) -> None:
        """Straight from the registers: a bulk addition would go through shared memory, which is busy enough."""
        target = self.sums_of(config, place, piece) + Int64(vector_offset(0))
        for index in range(0, cute.size(values), 4):
            cute.arch.inline_ptx(
                "red.global.add.v4.f32 [{$r0}], {{$r1}, {$r2}, {$r3}, {$r4}};",
                read_only_args=[target + 32 * index * FLOAT_BYTES, *(values[index + x] for x in range(4))],
            )

    def has_large_lse(self) -> Boolean:
        """A whole warp must call this."""
        own = load_if(
            Boolean(True),
            self.flags + Int64((cute.arch.thread_idx()[0] & 31) * VECTOR_BYTES),
            Int32(0),
            4,
            Reading.FRESH,
        )
        found = cute.arch.vote_any_sync((own[0] | own[1] | own[2] | own[3]) != 0)
        # Without the shuffle, a wide kernel's recyclers would spill.
        return cute.arch.make_warp_uniform(Int32(found)) != 0

    def added(self, index: Int32) -> Int64:
        return self.progress + 8 * Int64(index)

    def emptied(self, index: Int32) -> Int64:
        return self.added(index) + 4
