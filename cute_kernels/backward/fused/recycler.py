"""The warps that turn finished batch-heads into Q's gradient while the consumers go on, and zero their sums.

One warp reports each tile that its block has added. The others take slots from a counter, and wait until all tiles of
the slot's batch-head are reported. A producer in turn waits for the batch-head whose place it needs, which is from an
earlier L2 group of the order. Tiles and slots go only to blocks that run, so no wait depends on a block that has no SM
yet.

Before it waits, a recycler finds the deltas of the slot that will take the place, unless that one is prepared.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from ...common.access import copy_async, load_shared_vector, store
from ...common.counters import count_up, take_number, wait_for_count
from ..arguments import Backward
from ..block import Block
from .deltas import add_deltas
from .memory import Memory, staged_pieces
from .scratch import PIECE_BYTES, PIECE_VECTORS, VECTOR_BYTES, Scratch, slot_pieces, vector_offset
from .target import Target, row_offset


@cute.jit
def report_tiles(memory: Memory, scratch: Scratch, args: Backward) -> None:
    tiles = Uint32(0)
    work = memory.receive(tiles)
    while work.row >= 0:
        memory.owned_pipeline.release(tiles)
        memory.added_pipeline.wait_empty(tiles + memory.added_pipeline.stages)
        part, _ = Block.part_and_share(memory.config, args, work.head)
        count_up(scratch.added(scratch.batch_heads.index_of(args, work.sequence, part)), cute.arch.lane_idx() == 0)
        tiles += 1
        work = memory.receive(tiles)


@dataclass(frozen=True)
class Recycler:
    """Its few registers could not keep enough loads under way, so the sums go through shared memory."""

    memory: Memory
    scratch: Scratch
    args: Backward
    warp: Int32  # among the recyclers

    @cute.jit
    def run(self) -> None:
        scratch, batch_heads = self.scratch, self.scratch.batch_heads
        number = take_number(scratch.slot_counter)
        while number < batch_heads.recycled_slots():
            if cutlass.const_expr(not self.memory.config.wide):
                if batch_heads.prepared != batch_heads.total:
                    add_deltas(self.memory, scratch, self.args, self.warp, number + batch_heads.held_slots())
            index = batch_heads.slots.quotient(number)
            self._empty(number, index)
            count_up(scratch.emptied(index), cute.arch.lane_idx() == 0)
            number = take_number(scratch.slot_counter)

    @cute.jit
    def _empty(self, number: Int32, index: Int32) -> None:
        config, scratch, batch_heads = self.memory.config, self.scratch, self.scratch.batch_heads
        ahead, pieces = staged_pieces(config), slot_pieces(config)
        target = Target.load(scratch.target_of(number))
        sums = scratch.sums_of(config, number - batch_heads.displaced(index), 0) + Int64(vector_offset(0))
        wait_for_count(scratch.added(index), Int32(batch_heads.key_tiles))
        for piece in cutlass.range(-ahead, pieces, unroll=1):
            staged = self.memory.staged(self.warp, piece + ahead)
            if piece >= 0:
                cute.arch.cp_async_wait_group(ahead - 1)
                target.fill(config, self.args, piece, _read_rows(staged))
                _zero(sums + Int64(piece * PIECE_BYTES))
                cute.arch.sync_warp()
            _fetch(staged, sums + Int64((piece + ahead) * PIECE_BYTES), piece + ahead < pieces)


def _swizzle(offset: Int32) -> Int32:
    """Permute the offset, so that a row's columns lie in different banks."""
    return offset ^ ((offset >> 3) & 64)


def _fetch(staged: Int32, source: Int64, wanted: Boolean) -> None:
    for index in range(PIECE_VECTORS):
        target = staged + _swizzle(vector_offset(index % 2)) + index // 2 * 64 * VECTOR_BYTES
        copy_async(target, source + 32 * index * VECTOR_BYTES, Int32(VECTOR_BYTES), wanted)
    cute.arch.cp_async_commit_group()


def _zero(target: Int64) -> None:
    for index in range(PIECE_VECTORS):
        store("global", target + 32 * index * VECTOR_BYTES, [Int32(0)] * 4)


def _read_rows(staged: Int32) -> Iterator[list[Float32]]:
    for row in range(PIECE_VECTORS):
        # The first makes the other lanes' copies visible. The others keep ptxas from reading ahead, and spilling.
        cute.arch.sync_warp()
        yield load_shared_vector(staged + _swizzle(row_offset(row % 2)) + row // 2 * 8 * VECTOR_BYTES, Float32)
