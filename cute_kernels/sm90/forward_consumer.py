"""The forward kernel's consumers: a warpgroup computes 64 rows of each tile."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32
from cutlass.experimental.cuda import TensorMap

from ..common.fragments import by_rows, make_packed
from ..common.mask import Visibility
from ..common.output import Results, normalize
from ..common.softmax import Softmax
from ..instances import WARPGROUP_ROWS, Sm90Forward
from . import tma, wgmma
from .forward_memory import WARP_ROWS, WARPS_PER_GROUP, Layouts, Memory, Work, element_type


@dataclass(frozen=True)
class Consumer:
    config: Sm90Forward
    memory: Memory
    out_map: TensorMap
    results: Results
    visibility: Visibility
    scale: Float32
    scale_log2: Float32
    warp: Int32  # among the consumers' warps

    @property
    def warpgroup(self) -> Int32:
        return self.warp >> 2

    @cute.jit
    def run(self) -> None:
        config, memory = self.config, self.memory
        q = make_packed(config.head_dim)
        scores = wgmma.make_accumulator(config.tile_keys)
        done = Uint32(0)  # tiles
        use = Uint32(0)  # key tiles
        sequence, head, row, key_tiles = memory.receive(done)
        self._open(scores, q, key_tiles, done, use)
        wgmma.wait_for_products()
        while key_tiles > 0:
            work = Work(sequence, head, row, key_tiles)
            output = wgmma.make_accumulator(config.value_dim)
            weights = make_packed(config.tile_keys)
            softmax = Softmax.create(element_type(config), self.scale_log2)
            tiles = self.visibility.tiles_touched(
                row + self.warpgroup * WARPGROUP_ROWS, WARPGROUP_ROWS, config.tile_keys
            )
            self._attend(work, tiles, q, scores, weights, output, softmax, done, use)

            last = use + Uint32(tiles - 1)
            done += 1
            use += Uint32(key_tiles)
            memory.v_ring.wait_filled(last)
            self._gather(output, weights, last, tiles > 1)
            if cutlass.const_expr(config.opens_early):
                # The tensor cores start on the next tile while this one is stored.
                if tiles < work.key_tiles:
                    wgmma.wait_for_products()
                    self._skip(last, use)
                sequence, head, row, key_tiles = memory.receive(done)
                self._open(scores, q, key_tiles, done, use)
                wgmma.wait_for_products(1)
                memory.v_ring.free(last, tiles == work.key_tiles)
                self._store(work, output, softmax)
            else:
                wgmma.wait_for_products()
                # Skip first: the producer names the next tile only near this one's end.
                self._skip(last, use)
                sequence, head, row, key_tiles = memory.receive(done)
                self._store(work, output, softmax)
                self._open(scores, q, key_tiles, done, use)
            wgmma.wait_for_products()
        # Shared memory must outlive the stores that read it.
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    @cute.jit
    def _open(self, scores: cute.Tensor, q: cute.Tensor, key_tiles: Int32, done: Uint32, use: Uint32) -> None:
        """Start a tile's first product. After the last tile it runs on stale data, which spares a branch around it."""
        if key_tiles > 0:
            self.memory.q_ring(self.warpgroup).wait_filled(done)
            self.memory.k_ring.wait_filled(use)
        if cutlass.const_expr(self.config.q_in_registers):
            tile = self._shared_q(done)
            wgmma.load_operand(q, tile.layout, tile.address, (self.warp & (WARPS_PER_GROUP - 1)) * WARP_ROWS)
        self._score(scores, q, done, use)

    @cute.jit
    def _attend(
        self,
        work: Work,
        tiles: Int32,
        q: cute.Tensor,
        scores: cute.Tensor,
        weights: cute.Tensor,
        output: cute.Tensor,
        softmax: Softmax,
        done: Uint32,
        use: Uint32,
    ) -> None:
        """From the first key tile's scores to the last one's weights."""
        config, memory = self.config, self.memory
        q_ring = memory.q_ring(self.warpgroup)
        warp_row = work.row + self.warp * WARP_ROWS
        unmasked = self.visibility.tiles_unmasked(warp_row, config.tile_keys)

        memory.k_ring.free(use)
        q_ring.free(done, True if cutlass.const_expr(config.q_in_registers) else tiles == 1)
        if unmasked == 0:
            self.visibility.hide(by_rows(scores), warp_row, Int32(0), softmax.hidden_score())
        softmax.start(by_rows(scores))
        softmax.weigh(by_rows(scores), weights, None)

        for tile in cutlass.range(1, tiles, unroll=1):
            current = use + Uint32(tile)
            memory.k_ring.wait_filled(current)
            self._score(scores, q, done, current)
            memory.v_ring.wait_filled(current - 1)
            self._gather(output, weights, current - 1, tile > 1)
            wgmma.wait_for_products(1)
            memory.k_ring.free(current)
            if cutlass.const_expr(not config.q_in_registers):
                q_ring.free(done, tile == tiles - 1)
            if tile >= unmasked:
                self.visibility.hide(by_rows(scores), warp_row, tile * config.tile_keys, softmax.hidden_score())
            wgmma.wait_for_products()
            memory.v_ring.free(current - 1)
            softmax.weigh(by_rows(scores), weights, by_rows(output))

    def _shared_q(self, done: Uint32) -> wgmma.Shared:
        layout = Layouts.of(self.config).q
        stage = self.memory.q_ring(self.warpgroup).stage(done)
        return wgmma.Shared(layout, self.memory.q_buffer(layout, self.warpgroup) + stage * layout.stage_bytes)

    def _score(self, scores: cute.Tensor, q: cute.Tensor, done: Uint32, use: Uint32) -> None:
        k = wgmma.Shared(Layouts.of(self.config).k, self.memory.k)
        operand = q if self.config.q_in_registers else self._shared_q(done)
        wgmma.product(scores, operand, k, b_stage=self.memory.k_ring.stage(use), wait=False)

    def _gather(self, output: cute.Tensor, weights: cute.Tensor, use: Uint32, accumulate: cutlass.Boolean) -> None:
        v = wgmma.Shared(Layouts.of(self.config).v, self.memory.v, transposed=True)
        wgmma.product(output, weights, v, b_stage=self.memory.v_ring.stage(use), accumulate=accumulate, wait=False)

    @cute.jit
    def _skip(self, last: Uint32, end: Uint32) -> None:
        """Free the last V that this warpgroup read, and the key tiles that only later rows see."""
        self.memory.v_ring.free(last)
        use = last + 1
        while use != end:
            self.memory.k_ring.wait_filled(use)
            self.memory.k_ring.free(use)
            self.memory.v_ring.wait_filled(use)
            self.memory.v_ring.free(use)
            use += 1

    @cute.jit
    def _store(self, work: Work, output: cute.Tensor, softmax: Softmax) -> None:
        warp_row = work.row + self.warp * WARP_ROWS
        factors, lses = softmax.finish(self.scale)
        packed = normalize(by_rows(output), factors, element_type(self.config))
        if cutlass.const_expr(self.config.staged_output):
            layout = Layouts.of(self.config).out
            address = self.memory.out + self.warp * layout.stage_bytes
            # The previous tile's store may still be reading this buffer.
            cute.arch.cp_async_bulk_wait_group(0, read=True)
            cute.arch.sync_warp()
            wgmma.store_operand(packed, layout, address, Int32(0))
            cute.arch.fence_view_async_shared()
            cute.arch.sync_warp()
            with cute.arch.elect_one():
                tma.store(self.out_map, layout, tma.Position(warp_row, work.head, work.sequence), address)
        else:
            self.results.store_out(packed, work.sequence, work.head, warp_row)
        self.results.store_lse(lses, work.sequence, work.head, warp_row)
