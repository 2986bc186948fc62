"""The fused kernel's consumers with a mask. They learn each step from its `Notes`, and a tile may have none."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32

from ...common.access import load_shared
from ...common.fragments import WARP_ROWS
from ..band import Band
from ..block import Block, Step
from .consumer import Consumer
from .memory import Work
from .scratch import EVICT_FIRST, VECTOR_BYTES


class SparseConsumer(Consumer):
    @cute.jit
    def _sum_tile(self, work: Work, tiles: Uint32, use: Uint32) -> Uint32:
        memory, block = self.memory, work.block(self.memory.config, self.args)
        count = cute.arch.make_warp_uniform(load_shared(memory.work + VECTOR_BYTES, Int32))
        if count > 0:
            self._sum_steps(block, work, count, tiles, use)
        else:
            cute.arch.sync_warp()
            memory.owned_pipeline.release(tiles)
            memory.added_pipeline.release(tiles)
            Band.open(block, block.row + self.warp * WARP_ROWS).store(EVICT_FIRST)
        return use + Uint32(count)

    @cute.jit
    def _sum_steps(self, block: Block, work: Work, count: Int32, tiles: Uint32, use: Uint32) -> None:
        memory = self.memory
        band, step = Band.open(block, block.row + self.warp * WARP_ROWS), self._receive_step(use)
        self._take_step(band, step, None, use)
        for _ in cutlass.range(count - 1, unroll=1):
            last_slot = self.scratch.batch_heads.slot(memory.config, work.origin, step)
            use += 1
            step = self._receive_step(use)
            self._take_step(band, step, last_slot, use)
        self._end_tile(band, work, step, tiles, use)

    def _receive_step(self, use: Uint32) -> Step:
        self.memory.pipeline.wait_full(use)
        mixed, head, row = self.memory.notes.read(use, 3)
        return Step(head, row, mixed)
