"""The fused kernel's consumers above head size 128, where a warpgroup has registers for only one gradient of its keys.

So both take all the keys. They sum transposed, which lets the keys be no multiple of 64:
    `ValueConsumer`    S = Q·Kᵀ            P, left in shared memory     grad_vᵀ += grad_outᵀ·P
    `KeyConsumer`      dP = grad_out·Vᵀ    dS, likewise                 grad_kᵀ += Qᵀ·dS
Each adds some columns of dS·K to Q's sums, the first one step late. Fewer keys would swamp L2 with those additions.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32

from ...common.access import load_shared, load_shared_vector, store
from ...common.fragments import (
    ELEMENT_BYTES,
    ROWS,
    WARP_ROWS,
    by_rows,
    element_type,
    first_row,
    make_accumulator,
    make_packed,
    select,
    transposed,
)
from ...common.output import PackedStore, as_factor, normalize
from ...common.softmax import LOG2_E
from ...common.tiles import Shared, load_operand, store_operand
from ...sm90 import wgmma
from ...sm90.pipeline import Pipeline
from ..arguments import Backward
from ..block import Block, Step
from .memory import Memory, Work, panel_of
from .scratch import EVICT_FIRST, FLOAT_BYTES, PIECE_COLUMNS, VECTOR_BYTES, Scratch, term_place, vector_offset


@dataclass(frozen=True)
class _Consumer:
    gradient: ClassVar[str]

    memory: Memory
    scratch: Scratch
    args: Backward
    warp: Int32  # within its warpgroup

    @cute.jit
    def run(self) -> None:
        memory, config = self.memory, self.memory.config
        tiles, use = Uint32(0), Uint32(0)
        work = memory.receive(tiles)
        while work.row >= 0:
            sums = [make_accumulator(config.tile_rows) for _ in range(config.head_dim // PIECE_COLUMNS)]
            for index in cutlass.range_constexpr(len(sums)):
                sums[index].fill(0.0)
            use = self._sum_tile(work, sums, use)
            # No registers were left to keep its place.
            block = memory.receive(tiles).block(memory.config, self.args)
            cute.arch.sync_warp()
            memory.owned_pipeline.release(tiles)
            memory.added_pipeline.release(tiles)
            self._store(block, sums)
            tiles += 1
            work = memory.receive(tiles)

    def _sum_tile(self, work: Work, sums: list[cute.Tensor], use: Uint32) -> Uint32:
        """Returns the next use."""
        raise NotImplementedError

    def _slot(self, work: Work, step: Step) -> Int32:
        return self.scratch.batch_heads.slot(self.memory.config, work.origin, step)

    def _terms(self, use: Uint32, which: int) -> list[Float32]:
        """Load one softmax term for each of this thread's rows."""
        first = which * self.memory.config.step_queries + self.warp * WARP_ROWS + term_place(first_row())
        own = self.memory.terms(use) + first * FLOAT_BYTES
        return [load_shared(own + term_place(8 * row) * FLOAT_BYTES, Float32) for row in range(ROWS)]

    def _passed(self, index: int) -> Int32:
        """Locate four unrounded values of P, from `index` on, for this thread's twin in the other warpgroup."""
        warp_bytes = WARP_ROWS * self.memory.config.tile_rows * FLOAT_BYTES
        return self.memory.passed + self.warp * warp_bytes + vector_offset(0) + index // 4 * 32 * VECTOR_BYTES

    def _share(self, packed: cute.Tensor, tile: Shared, pipeline: Pipeline, use: Uint32) -> None:
        store_operand(packed, tile.layout, tile.address, self.warp * WARP_ROWS)
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        pipeline.publish(use, cute.arch.lane_idx() == 0)

    def _factors(self) -> tuple[tuple[Shared, Pipeline], tuple[Shared, Pipeline]]:
        memory = self.memory
        if self.gradient == "v":
            return (memory.streamed[1], memory.grad_out_pipeline), (memory.weights, memory.weights_pipeline)
        return (memory.streamed[0], memory.pipeline), (memory.grads, memory.grads_pipeline)

    def _start_sums(self, sums: list[cute.Tensor], use: Uint32) -> None:
        (left, pipeline), (right, _) = self._factors()
        for panel, acc in enumerate(sums):
            columns = panel_of(left, panel, pipeline.stage(use))
            wgmma.gemm(acc, columns, replace(right, transposed=True), accumulate=True, wait=False)

    def _release_factors(self, use: Uint32) -> None:
        for _, pipeline in self._factors():
            pipeline.release(use)

    def _multiply(self, grads: cute.Tensor, slot: Int32, sums: list[cute.Tensor], use: Uint32) -> None:
        """Add dS·K to Q's sums. That holds up the warp, so the products for `sums`, if any, run under it."""
        config, k = self.memory.config, self.memory.owned[0]
        panels = range(config.head_dim // PIECE_COLUMNS)
        first, *second = panels[: len(panels) // 2] if self.gradient == "v" else panels[len(panels) // 2 :]
        # With an accumulator for each, ptxas would spill.
        piece = make_accumulator(PIECE_COLUMNS)
        wgmma.gemm(piece, grads, panel_of(k, first), wait=False)
        self._start_sums(sums, use)
        wgmma.wait_for_gemms(len(sums))
        self.scratch.add(config, slot, 4 * first + self.warp, piece)
        for panel in second:
            wgmma.gemm(piece, grads, panel_of(k, panel), wait=False)
        wgmma.wait_for_gemms()
        if sums:
            self._release_factors(use)
        for panel in second:
            self.scratch.add(config, slot, 4 * panel + self.warp, piece)

    def _store(self, block: Block, sums: list[cute.Tensor]) -> None:
        config, lane, view = self.memory.config, PackedStore.of_lane(), getattr(self.args, f"grad_{self.gradient}")
        factors = [self.args.scale if self.gradient == "k" else Float32(1.0)] * ROWS
        rounded = [normalize(by_rows(acc), factors, element_type(config.dtype)) for acc in sums]
        key, column = block.row + first_row(), self.warp * WARP_ROWS + lane.column
        address = view.rows().at(block.sequence, block.keys.first + key, block.head, ELEMENT_BYTES)
        for eight in range(config.tile_rows // 8):
            columns = select(key + 8 * eight < block.keys.length, Int32(view.columns) - column, Int32(0))
            for panel, packed in enumerate(rounded):
                turned, first = make_packed(WARP_ROWS), panel * PIECE_COLUMNS
                for half in range(ROWS):
                    turned[0, half] = transposed(packed[half, eight])
                target = address + Int64(column * ELEMENT_BYTES) + first * ELEMENT_BYTES
                lane.store_row(turned, 0, target, columns - first, EVICT_FIRST)
            address += 8 * view.row_stride * ELEMENT_BYTES


class ValueConsumer(_Consumer):
    gradient = "v"

    @cute.jit
    def _sum_tile(self, work: Work, sums: list[cute.Tensor], use: Uint32) -> Uint32:
        block = work.block(self.memory.config, self.args)
        steps = block.steps()
        step = steps.first()
        self._take_step(block, sums, step, None, use)
        for taken in cutlass.range(steps.count - 1, unroll=1):
            last_slot = self._slot(work, step)
            step = steps.after(step, taken)
            use += 1
            self._take_step(block, sums, step, last_slot, use)
        self._multiply(self._take_grads(use), self._slot(work, step), [], use)
        return use + 1

    def _take_step(
        self, block: Block, sums: list[cute.Tensor], step: Step, last_slot: Int32 | None, use: Uint32
    ) -> None:
        self._recompute_softmax(block, step, use)
        grads = None if last_slot is None else self._take_grads(use - 1)
        self.memory.weights_pipeline.wait_full(use)
        self.memory.grad_out_pipeline.wait_full(use)
        if grads is None:
            self._start_sums(sums, use)
            wgmma.wait_for_gemms()
            self._release_factors(use)
        else:
            self._multiply(grads, last_slot, sums, use)

    def _recompute_softmax(self, block: Block, step: Step, use: Uint32) -> None:
        memory, scores = self.memory, make_accumulator(self.memory.config.tile_rows)
        memory.pipeline.wait_full(use)
        shifts, scale, rows = self._terms(use, 0), self.args.scale * LOG2_E, by_rows(scores)
        wgmma.gemm(scores, memory.streamed[0], memory.owned[0], a_stage=memory.pipeline.stage(use))
        for column in range(cute.size(rows, [1])):
            for row, shift in enumerate(shifts):
                rows[row, column] = cute.math.exp2(rows[row, column] * scale + shift, fastmath=True)
        self._hide(block, step, rows)
        memory.weights_pipeline.wait_empty(use)
        for index in range(0, cute.size(scores), 4):
            store("shared", self._passed(index), [scores[index + x] for x in range(4)])
        self._share(as_factor(self.memory.config.dtype, scores), memory.weights, memory.weights_pipeline, use)
        memory.pipeline.release(use)

    @cute.jit
    def _hide(self, block: Block, step: Step, weights: cute.Tensor) -> None:
        visibility, row = self.args.visibility(block.queries, block.keys, False), step.row + self.warp * WARP_ROWS
        starts_early = block.row < visibility.first_key(row + (WARP_ROWS - 1))
        ends_late = block.row + self.memory.config.tile_rows > visibility.key_count(row)
        # Most steps then take one branch, and not two.
        if starts_early | ends_late:
            if starts_early:
                visibility.hide_before_window(weights, row, block.row, Float32(0.0))
            if ends_late:
                visibility.hide(weights, row, block.row, Float32(0.0))

    def _take_grads(self, use: Uint32) -> cute.Tensor:
        memory, grads = self.memory, make_packed(self.memory.config.tile_rows)
        memory.grads_pipeline.wait_full(use)
        load_operand(grads, memory.grads.layout, memory.grads.address, self.warp * WARP_ROWS)
        cute.arch.sync_warp()
        memory.grads_pipeline.release(use)
        return grads


class KeyConsumer(_Consumer):
    gradient = "k"

    @cute.jit
    def _sum_tile(self, work: Work, sums: list[cute.Tensor], use: Uint32) -> Uint32:
        block = work.block(self.memory.config, self.args)
        steps = block.steps()
        step = steps.first()
        for taken in cutlass.range(steps.count, unroll=1):
            self._take_step(sums, self._slot(work, step), use)
            step = steps.after(step, taken)
            use += 1
        return use

    def _take_step(self, sums: list[cute.Tensor], slot: Int32, use: Uint32) -> None:
        memory, grads = self.memory, self._differentiate(use)
        memory.grads_pipeline.wait_empty(use)
        self._share(grads, memory.grads, memory.grads_pipeline, use)
        memory.weights_pipeline.release(use)
        memory.grads_pipeline.wait_full(use)
        self._multiply(grads, slot, sums, use)

    def _differentiate(self, use: Uint32) -> cute.Tensor:
        """Compute dS, and round it."""
        memory, grads = self.memory, make_accumulator(self.memory.config.tile_rows)
        memory.grad_out_pipeline.wait_full(use)
        wgmma.gemm(grads, memory.streamed[1], memory.owned[1], a_stage=memory.grad_out_pipeline.stage(use), wait=False)
        memory.pipeline.wait_full(use)
        deltas = self._terms(use, 1)
        wgmma.wait_for_gemms()
        memory.grad_out_pipeline.release(use)
        memory.weights_pipeline.wait_full(use)
        for first in range(0, cute.size(grads), 4):
            for index, weight in enumerate(load_shared_vector(self._passed(first), Float32)):
                grads[first + index] = (grads[first + index] - deltas[index // 2]) * weight
        return as_factor(self.memory.config.dtype, grads)
