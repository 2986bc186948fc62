"""The fused kernel's consumers: two warpgroups of 64 keys each.

In each step, both leave their dSᵀ in shared memory. One step later, each takes half of dS·K, over all 128 keys, and
adds it to Q's sums. So neither waits for the other, and one's exponentials run under the other's products.

A warp arrives at `grads_ring` once it has stored this step's dSᵀ and read the last one's. So two buffers are enough.
"""

from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32

from ...common.access import load_shared_vector
from ...common.fragments import (
    ROWS,
    WARP_ROWS,
    by_rows,
    element_type,
    first_column,
    first_row,
    make_accumulator,
    select,
)
from ...common.output import normalize
from ...common.softmax import LOG2_E
from ...common.tiles import Shared, store_operand
from ...sm90 import wgmma
from ..arguments import Backward
from ..block import Band, Block, Step
from .memory import WARPGROUPS, Memory, Work
from .scratch import FLOAT_BYTES, PIECE_COLUMNS, Scratch, piece_of, vector_offset


@dataclass(frozen=True)
class Consumer:
    memory: Memory
    scratch: Scratch
    args: Backward
    warp: Int32

    @cute.jit
    def run(self) -> None:
        tiles, use = Uint32(0), Uint32(0)
        work = self.memory.receive(tiles)
        while work.row >= 0:
            use = self._sum_tile(work, tiles, use)
            tiles += 1
            work = self.memory.receive(tiles)

    @cute.jit
    def _sum_tile(self, work: Work, tiles: Uint32, use: Uint32) -> Uint32:
        memory, slices = self.memory, self.scratch.slices
        block = self._block(work)
        steps = block.steps()
        band, step = Band.open(block, block.row + self.warp * WARP_ROWS), steps.first
        self._take_step(band, step, None, use)
        for _ in cutlass.range(steps.count - 1, unroll=1):
            last_slot = slices.slot(memory.config, work.origin, step)
            step = steps.after(step, block.step_rows)
            use += 1
            self._take_step(band, step, last_slot, use)
        memory.grads_ring.wait_freed(use + 1)
        piece = self._start_piece(use)
        # No registers were left to keep its place.
        band = replace(band, block=self._block(memory.receive(tiles)))
        wgmma.wait_for_products()
        memory.owned_ring.free(tiles)
        self._add_to_sums(piece, slices.slot(memory.config, work.origin, step))
        cute.arch.sync_warp()
        memory.added_ring.free(tiles)
        band.store()
        return use + 1

    def _block(self, work: Work) -> Block:
        return Block.at(self.memory.config, self.args, "kv", work.sequence, work.head, work.row)

    def _start_product(self, index: int, use: Uint32) -> cute.Tensor:
        """Sᵀ, or dPᵀ."""
        memory, result = self.memory, make_accumulator(self.memory.config.step_queries)
        left, right = memory.owned[index], memory.streamed[index]
        wgmma.product(result, left, right, a_stage=self.warp >> 2, b_stage=memory.ring.stage(use), wait=False)
        return result

    def _start_sum(self, total: cute.Tensor, left: cute.Tensor, index: int, use: Uint32) -> None:
        right = replace(self.memory.streamed[index], transposed=True)
        wgmma.product(total, left, right, b_stage=self.memory.ring.stage(use), accumulate=True, wait=False)

    def _take_step(self, band: Band, step: Step, last_slot: Int32 | None, use: Uint32) -> None:
        memory, (grad_k, grad_v) = self.memory, band.sums
        memory.ring.wait_filled(use)
        scores, grads = self._start_product(0, use), self._start_product(1, use)
        wgmma.wait_for_products(1)
        self._weigh(by_rows(scores), use)
        self._hide(band, step, by_rows(scores))
        wgmma.wait_for_products()
        self._differentiate(by_rows(scores), by_rows(grads), use)
        rounded, weights = self._round(grads), self._round(scores)
        # With longer steps, ptxas would find no registers for that, and make each product wait.
        early = cute.size(scores) <= 32
        if early:
            self._start_sum(grad_v, weights, 1, use)
        memory.grads_ring.wait_freed(use)
        own = self._grads(use, self.warp >> 2)
        store_operand(rounded, own.layout, own.address, (self.warp & 3) * WARP_ROWS)
        piece = None if last_slot is None else self._start_piece(use - 1)
        if not early:
            self._start_sum(grad_v, weights, 1, use)
        self._start_sum(grad_k, rounded, 0, use)
        if piece is not None:
            wgmma.wait_for_products(1 if early else 2)
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        memory.grads_ring.free(use)
        if piece is not None:
            self._add_to_sums(piece, last_slot)
        wgmma.wait_for_products()
        memory.ring.free(use)

    def _terms(self, use: Uint32, which: int) -> list[Float32]:
        """For each of this thread's columns."""
        queries = self.memory.config.step_queries
        own = self.memory.terms(use) + (which * queries + 2 * first_column()) * FLOAT_BYTES
        return [x for done in range(0, queries, 16) for x in load_shared_vector(own + done * FLOAT_BYTES, Float32)]

    def _weigh(self, scores: cute.Tensor, use: Uint32) -> None:
        scale = self.args.scale * LOG2_E
        for column, shift in enumerate(self._terms(use, 0)):
            for row in range(ROWS):
                scores[row, column] = cute.math.exp2(scores[row, column] * scale + shift, fastmath=True)

    @cute.jit
    def _hide(self, band: Band, step: Step, weights: cute.Tensor) -> None:
        visibility, zero = band.block.visibility, Float32(0.0)
        if step.row < visibility.first_key(band.row + (WARP_ROWS - 1)):
            visibility.hide_before_window(weights, band.row, step.row, zero)
        if step.row + band.block.step_rows > visibility.key_count(band.row):
            visibility.hide(weights, band.row, step.row, zero)
        # A key past the end scores 0, which may be far above the lse.
        if band.row + WARP_ROWS > visibility.queries:
            for index in cutlass.range_constexpr(cute.size(weights)):
                present = band.row + first_row() + 8 * (index % ROWS) < visibility.queries
                weights[index] = select(present, weights[index], zero)

    def _differentiate(self, weights: cute.Tensor, grads: cute.Tensor, use: Uint32) -> None:
        for column, delta in enumerate(self._terms(use, 1)):
            for row in range(ROWS):
                grads[row, column] = weights[row, column] * (grads[row, column] - delta)

    def _round(self, values: cute.Tensor) -> cute.Tensor:
        return normalize(by_rows(values), [Float32(1.0)] * ROWS, element_type(self.memory.config.dtype))

    def _grads(self, use: Uint32, warpgroup: Int32 | int) -> Shared:
        grads = self.memory.grads
        return replace(
            grads, address=grads.address + (Int32(use & 1) * WARPGROUPS + warpgroup) * grads.layout.stage_bytes
        )

    def _start_piece(self, use: Uint32) -> cute.Tensor:
        piece, k = make_accumulator(PIECE_COLUMNS), self.memory.owned[0]
        down, across = piece_of(self.memory.config, self.warp >> 2)
        for half in range(WARPGROUPS):
            keys = replace(k, address=k.address + half * k.layout.stage_bytes)
            left, right = _panel(self._grads(use, half), down), _panel(keys, across)
            wgmma.product(piece, left, right, accumulate=half > 0, wait=False)
        return piece

    def _add_to_sums(self, piece: cute.Tensor, slot: Int32) -> None:
        """Straight from the registers: a bulk addition would go through shared memory, which is busy enough."""
        target = self.scratch.sums_of(slot, self.warp) + Int64(vector_offset(0))
        for index in range(0, cute.size(piece), 4):
            cute.arch.inline_ptx(
                "red.global.add.v4.f32 [{$r0}], {{$r1}, {$r2}, {$r3}, {$r4}};",
                read_only_args=[target + 32 * index * FLOAT_BYTES, *(piece[index + x] for x in range(4))],
            )


def _panel(tile: Shared, index: Int32) -> Shared:
    """64 columns of one stage, to be summed over its rows."""
    layout = replace(tile.layout, columns=PIECE_COLUMNS, stages=1)
    return Shared(layout, tile.address + index * layout.panel_bytes, transposed=True)
