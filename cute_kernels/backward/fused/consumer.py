"""The fused kernel's consumers up to head size 128: two warpgroups of 64 keys each.

In each step, both leave their dSᵀ in shared memory. One step later, each takes half of dS·K, over all 128 keys, and
adds it to Q's sums. So neither waits for the other, and one's exponentials run under the other's products.

A warp arrives at `grads_pipeline` once it has stored this step's dSᵀ and read the last one's. So two buffers do.
"""

from dataclasses import dataclass, replace
from itertools import product

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from ...common.access import load_shared_vector
from ...common.dropout import as_bits, is_set, own_distances
from ...common.fragments import (
    ROWS,
    WARP_ROWS,
    by_rows,
    element_type,
    first_column,
    first_row,
    make_accumulator,
    make_packed,
    pack,
    select,
)
from ...common.output import as_factor
from ...common.softcap import bend
from ...common.softmax import LOG2_E
from ...common.tiles import Shared, store_operand
from ...sm90 import wgmma
from ..arguments import Backward
from ..band import Band
from ..block import Step
from .memory import Memory, Work, panel_of
from .scratch import EVICT_FIRST, FLOAT_BYTES, PIECE_COLUMNS, WARPGROUPS, Scratch, piece_of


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
        memory, batch_heads = self.memory, self.scratch.batch_heads
        block = work.block(self.memory.config, self.args)
        steps = block.steps()
        band, step = Band.open(block, block.row + self.warp * WARP_ROWS), steps.first()
        self._take_step(band, step, None, use)
        for taken in cutlass.range(steps.count - 1, unroll=1):
            last_slot = batch_heads.slot(memory.config, work.origin, step)
            step = steps.after(step, taken)
            use += 1
            self._take_step(band, step, last_slot, use)
        self._end_tile(band, work, step, tiles, use)
        return use + 1

    def _end_tile(self, band: Band, work: Work, step: Step, tiles: Uint32, use: Uint32) -> None:
        """`step` was the last."""
        memory = self.memory
        memory.grads_pipeline.wait_empty(use + 1)
        piece = self._start_piece(use)
        # No registers were left to keep its place.
        band = replace(band, block=memory.receive(tiles).block(memory.config, self.args))
        wgmma.wait_for_gemms()
        memory.owned_pipeline.release(tiles)
        self._add_to_sums(piece, self.scratch.batch_heads.slot(memory.config, work.origin, step))
        cute.arch.sync_warp()
        memory.added_pipeline.release(tiles)
        band.store(EVICT_FIRST)

    def _start_gemm(self, result: cute.Tensor, index: int, use: Uint32, accumulate: bool = False) -> None:
        """Start the GEMM for Sᵀ if `index` is 0, and for dPᵀ if it is 1."""
        memory = self.memory
        stages = {"a_stage": self.warp >> 2, "b_stage": memory.pipeline.stage(use)}
        wgmma.gemm(result, memory.owned[index], memory.streamed[index], **stages, accumulate=accumulate, wait=False)

    def _start_accumulating(self, acc: cute.Tensor, left: cute.Tensor, index: int, use: Uint32) -> None:
        right = replace(self.memory.streamed[index], transposed=True)
        wgmma.gemm(acc, left, right, b_stage=self.memory.pipeline.stage(use), accumulate=True, wait=False)

    def _take_step(self, band: Band, step: Step, last_slot: Int32 | None, use: Uint32) -> None:
        memory, (grad_k, grad_v) = self.memory, band.sums
        if not memory.config.masked:
            memory.pipeline.wait_full(use)
        weights, rounded = self._differentiate(band, step, use, last_slot is None)
        memory.grads_pipeline.wait_empty(use)
        own = self._grads(use, self.warp >> 2)
        store_operand(rounded, own.layout, own.address, (self.warp & 3) * WARP_ROWS)
        piece = None if last_slot is None else self._start_piece(use - 1)
        self._start_accumulating(grad_v, weights, 1, use)
        self._start_accumulating(grad_k, rounded, 0, use)
        if piece is not None:
            wgmma.wait_for_gemms(2)
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        memory.grads_pipeline.release(use)
        if piece is not None:
            self._add_to_sums(piece, last_slot)
        wgmma.wait_for_gemms()
        memory.pipeline.release(use)

    def _differentiate(self, band: Band, step: Step, use: Uint32, first: bool) -> tuple[cute.Tensor, cute.Tensor]:
        """Pᵀ and dSᵀ, rounded."""
        scores, grads = (make_accumulator(self.memory.config.step_queries) for _ in range(2))
        # Then no load stands between a product and its use. In a long or a first step, ptxas would add waits.
        early = cute.size(scores) <= 32 and not first and not (self.memory.config.drops or self.memory.config.caps)
        if early:
            grads.fill(-0.0)
            self._subtract_deltas(by_rows(grads), use)
        self._start_gemm(scores, 0, use)
        self._start_gemm(grads, 1, use, accumulate=early)
        kept = self._kept(band, step) if self.memory.config.drops else []
        shifts = self._terms(use, 0) if early else []
        wgmma.wait_for_gemms(1)
        if self.memory.config.caps:
            self._cap(by_rows(scores), by_rows(grads), use)
        self._recompute_softmax(by_rows(scores), shifts or self._terms(use, 0))
        self._hide(band, step, by_rows(scores), use)
        if not self.memory.config.caps:
            wgmma.wait_for_gemms()
        if self.memory.config.drops:
            return self._drop(kept, by_rows(scores), by_rows(grads), use)
        if not early and not self.memory.config.caps:
            self._subtract_deltas(by_rows(grads), use)
        for index in range(cute.size(grads)):
            grads[index] *= scores[index]
        rounded = as_factor(self.memory.config.dtype, grads)
        return as_factor(self.memory.config.dtype, scores), rounded

    def _cap(self, scores: cute.Tensor, grads: cute.Tensor, use: Uint32) -> None:
        """The derivative goes into dP before the exponentials overwrite it, so it needs no registers."""
        bend(scores, self.args.scale, self.args.softcap, True)
        wgmma.wait_for_gemms()
        self._subtract_deltas(grads, use)
        for index in range(cute.size(grads)):
            grads[index] *= 1.0 - scores[index] * scores[index]

    def _kept(self, band: Band, step: Step) -> list[Int32]:
        """The tile's place is read again, so that no part of the hash is kept in a register between steps."""
        (sequence, _, first_key, _), visibility = load_shared_vector(self.memory.work, Int32), band.block.visibility
        distances = own_distances(first_key + self.warp * WARP_ROWS, visibility.queries - visibility.keys)
        return as_bits(self.args.dropout.by_keys(sequence, step.head, distances, step.row, band.block.step_rows // 4))

    def _drop(
        self, kept: list[Int32], weights: cute.Tensor, grads: cute.Tensor, use: Uint32
    ) -> tuple[cute.Tensor, cute.Tensor]:
        """Finish `_differentiate` with dropout. Each pair is rounded at once, which frees registers."""
        config, zero = self.memory.config, Float32(0.0)
        rounded = make_packed(config.step_queries), make_packed(config.step_queries)
        for (column, delta), row in product(enumerate(self._terms(use, 1)), range(ROWS)):
            keeps = is_set(kept, row + ROWS * column)
            grad = cute.math.fma(select(keeps, grads[row, column], zero), self.args.dropout.keep_scale, -delta)
            grads[row, column], weights[row, column] = (
                grad * weights[row, column],
                select(keeps, weights[row, column], zero),
            )
            for packed, x in zip(rounded, (weights, grads), strict=True) if column % 2 else ():
                packed[row, column // 2] = pack(x[row, column - 1], x[row, column], element_type(config.dtype))
        return rounded

    def _terms(self, use: Uint32, which: int) -> list[Float32]:
        """Load one softmax term for each of this thread's columns."""
        queries = self.memory.config.step_queries
        own = self.memory.terms(use) + (which * queries + 2 * first_column()) * FLOAT_BYTES
        return [x for done in range(0, queries, 16) for x in load_shared_vector(own + done * FLOAT_BYTES, Float32)]

    def _subtract_deltas(self, grads: cute.Tensor, use: Uint32) -> None:
        for column, delta in enumerate(self._terms(use, 1)):
            for row in range(ROWS):
                grads[row, column] -= delta

    def _recompute_softmax(self, scores: cute.Tensor, shifts: list[Float32]) -> None:
        scale = (self.args.softcap if self.memory.config.caps else self.args.scale) * LOG2_E
        for column, shift in enumerate(shifts):
            for row in range(ROWS):
                scores[row, column] = cute.math.exp2(scores[row, column] * scale + shift, fastmath=True)

    @cute.jit
    def _hide(self, band: Band, step: Step, weights: cute.Tensor, use: Uint32) -> None:
        visibility, zero = band.block.visibility, Float32(0.0)
        starts_early = step.row < visibility.first_key(band.row + (WARP_ROWS - 1))
        ends_late = step.row + band.block.step_rows > visibility.key_count(band.row)
        # A key past the end scores 0, which may be far above the lse.
        lacks_keys = band.row + WARP_ROWS > visibility.queries
        # Most steps then take one branch, and not three.
        if starts_early | ends_late | lacks_keys | (step.mixed != 0):
            if cutlass.const_expr(self.memory.config.masked):
                if step.mixed != 0:
                    self.memory.notes.hide(use, self.warp, weights, zero)
            if starts_early:
                visibility.hide_before_window(weights, band.row, step.row, zero)
            if ends_late:
                visibility.hide(weights, band.row, step.row, zero)
            if lacks_keys:
                for index in cutlass.range_constexpr(cute.size(weights)):
                    present = band.row + first_row() + 8 * (index % ROWS) < visibility.queries
                    weights[index] = select(present, weights[index], zero)

    def _grads(self, use: Uint32, warpgroup: Int32 | int) -> Shared:
        grads = self.memory.grads
        return replace(
            grads, address=grads.address + (Int32(use & 1) * WARPGROUPS + warpgroup) * grads.layout.stage_bytes
        )

    def _start_piece(self, use: Uint32) -> cute.Tensor:
        piece, k = make_accumulator(min(self.memory.config.head_dim, PIECE_COLUMNS)), self.memory.owned[0]
        down, across = piece_of(self.memory.config, self.warp >> 2)
        for half in range(WARPGROUPS):
            left, right = panel_of(self._grads(use, half), down), panel_of(k, across, half)
            wgmma.gemm(piece, left, right, accumulate=half > 0, wait=False)
        return piece

    def _add_to_sums(self, piece: cute.Tensor, slot: Int32) -> None:
        self.scratch.add(self.memory.config, slot, self.warp, piece)
