"""The fused kernel's consumers at head size 256, where a warpgroup has registers for only one gradient of its keys.

So both take all 80 keys. They sum transposed, which lets the keys be no multiple of 64:
    `ValueConsumer`    S = Q·Kᵀ            P, left in shared memory     grad_vᵀ += grad_outᵀ·P
    `KeyConsumer`      dP = grad_out·Vᵀ    dS, likewise                 grad_kᵀ += Qᵀ·dS
Each adds half the columns of dS·K to Q's sums, the first one step late. Fewer keys would swamp L2 with those additions.
"""

from collections.abc import Callable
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
from ...common.output import PackedStore, normalize
from ...common.softmax import LOG2_E
from ...common.tiles import Shared, load_operand, store_operand
from ...sm90 import wgmma
from ...sm90.ring import Ring
from ..arguments import Backward
from ..block import Block, Step
from .memory import Memory, Work, panel_of
from .scratch import EVICT_FIRST, FLOAT_BYTES, PIECE_COLUMNS, VECTOR_BYTES, Scratch, term_place, vector_offset

PIECES = 2  # that each warp adds in a step
EARLY_PANELS = {"v": 4, "k": 2}  # of a gradient, summed while the first piece is added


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
            block = self._block(memory.receive(tiles))
            cute.arch.sync_warp()
            memory.owned_ring.free(tiles)
            memory.added_ring.free(tiles)
            self._store(block, sums)
            tiles += 1
            work = memory.receive(tiles)

    def _sum_tile(self, work: Work, sums: list[cute.Tensor], use: Uint32) -> Uint32:
        """Returns the next use."""
        raise NotImplementedError

    def _block(self, work: Work) -> Block:
        return Block.at(self.memory.config, self.args, "kv", work.sequence, work.head, work.row)

    def _slot(self, work: Work, step: Step) -> Int32:
        return self.scratch.slices.slot(self.memory.config, work.origin, step)

    def _terms(self, use: Uint32, which: int) -> list[Float32]:
        """For each of this thread's rows."""
        first = which * self.memory.config.step_queries + self.warp * WARP_ROWS + term_place(first_row())
        own = self.memory.terms(use) + first * FLOAT_BYTES
        return [load_shared(own + term_place(8 * row) * FLOAT_BYTES, Float32) for row in range(ROWS)]

    def _passed(self, index: int) -> Int32:
        """Where P's four values from `index` on lie, unrounded, for the same thread of the other warpgroup."""
        warp_bytes = WARP_ROWS * self.memory.config.tile_rows * FLOAT_BYTES
        return self.memory.passed + self.warp * warp_bytes + vector_offset(0) + index // 4 * 32 * VECTOR_BYTES

    def _round(self, values: cute.Tensor) -> cute.Tensor:
        return normalize(by_rows(values), [Float32(1.0)] * ROWS, element_type(self.memory.config.dtype))

    def _share(self, packed: cute.Tensor, tile: Shared, ring: Ring, use: Uint32) -> None:
        store_operand(packed, tile.layout, tile.address, self.warp * WARP_ROWS)
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        ring.publish(use, cute.arch.lane_idx() == 0)

    def _start_piece(self, piece: cute.Tensor, grads: cute.Tensor, index: int) -> None:
        """A step's pieces must share one accumulator, or ptxas spills."""
        wgmma.product(piece, grads, panel_of(self.memory.owned[0], self._panel(index)), wait=False)

    def _add(self, piece: cute.Tensor, slot: Int32, index: int) -> None:
        self.scratch.add(self.memory.config, slot, 4 * self._panel(index) + self.warp, piece)

    def _panel(self, piece: int) -> int:
        return PIECES * "vk".index(self.gradient) + piece

    def _multiply(
        self, grads: cute.Tensor, slot: Int32, start_sum: Callable[[int], None], free: Callable[[], None]
    ) -> None:
        """Additions to Q's sums hold up their warp, so the gradient's own products run under them."""
        panels, early = self.memory.config.head_dim // PIECE_COLUMNS, EARLY_PANELS[self.gradient]
        piece = make_accumulator(PIECE_COLUMNS)
        for index, summed in enumerate((range(early), range(early, panels))):
            self._start_piece(piece, grads, index)
            for panel in summed:
                start_sum(panel)
            wgmma.wait_for_products(len(summed))
            if index == 1 and not summed:
                free()
            self._add(piece, slot, index)
        if early < panels:
            wgmma.wait_for_products()
            free()

    def _store(self, block: Block, sums: list[cute.Tensor]) -> None:
        config, lane, view = self.memory.config, PackedStore.of_lane(), getattr(self.args, f"grad_{self.gradient}")
        factors = [self.args.scale if self.gradient == "k" else Float32(1.0)] * ROWS
        rounded = [normalize(by_rows(total), factors, element_type(config.dtype)) for total in sums]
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
        block = self._block(work)
        steps = block.steps()
        step = steps.first
        self._take_step(block, sums, step, None, use)
        for _ in cutlass.range(steps.count - 1, unroll=1):
            last_slot = self._slot(work, step)
            step = steps.after(step, block.step_rows)
            use += 1
            self._take_step(block, sums, step, last_slot, use)
        grads = self._take_grads(use)
        piece = make_accumulator(PIECE_COLUMNS)
        for index in cutlass.range_constexpr(PIECES):
            self._start_piece(piece, grads, index)
            wgmma.wait_for_products()
            self._add(piece, self._slot(work, step), index)
        return use + 1

    def _take_step(
        self, block: Block, sums: list[cute.Tensor], step: Step, last_slot: Int32 | None, use: Uint32
    ) -> None:
        memory, weights = self.memory, replace(self.memory.weights, transposed=True)
        self._weigh(block, step, use)

        def start_sum(panel: int) -> None:
            wgmma.product(sums[panel], panel_of(memory.streamed[1], panel), weights, accumulate=True, wait=False)

        def free() -> None:
            memory.grad_out_ring.free(use)
            memory.weights_ring.free(use)

        grads = None if last_slot is None else self._take_grads(use - 1)
        memory.weights_ring.wait_filled(use)
        memory.grad_out_ring.wait_filled(use)
        if grads is not None:
            self._multiply(grads, last_slot, start_sum, free)
            return
        for panel in range(len(sums)):
            start_sum(panel)
        wgmma.wait_for_products()
        free()

    def _weigh(self, block: Block, step: Step, use: Uint32) -> None:
        memory, scores = self.memory, make_accumulator(self.memory.config.tile_rows)
        memory.ring.wait_filled(use)
        shifts, scale, rows = self._terms(use, 0), self.args.scale * LOG2_E, by_rows(scores)
        wgmma.product(scores, memory.streamed[0], memory.owned[0], a_stage=memory.ring.stage(use))
        for column in range(cute.size(rows, [1])):
            for row, shift in enumerate(shifts):
                rows[row, column] = cute.math.exp2(rows[row, column] * scale + shift, fastmath=True)
        self._hide(block, step, rows)
        memory.weights_ring.wait_freed(use)
        for index in range(0, cute.size(scores), 4):
            store("shared", self._passed(index), [scores[index + x] for x in range(4)])
        self._share(self._round(scores), memory.weights, memory.weights_ring, use)
        memory.ring.free(use)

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
        memory.grads_ring.wait_filled(use)
        load_operand(grads, memory.grads.layout, memory.grads.address, self.warp * WARP_ROWS)
        cute.arch.sync_warp()
        memory.grads_ring.free(use)
        return grads


class KeyConsumer(_Consumer):
    gradient = "k"

    @cute.jit
    def _sum_tile(self, work: Work, sums: list[cute.Tensor], use: Uint32) -> Uint32:
        block = self._block(work)
        steps = block.steps()
        step = steps.first
        for _ in cutlass.range(steps.count, unroll=1):
            self._take_step(sums, self._slot(work, step), use)
            step = steps.after(step, block.step_rows)
            use += 1
        return use

    def _take_step(self, sums: list[cute.Tensor], slot: Int32, use: Uint32) -> None:
        memory, shared_grads = self.memory, replace(self.memory.grads, transposed=True)
        grads = self._differentiate(use)
        memory.grads_ring.wait_freed(use)
        self._share(grads, memory.grads, memory.grads_ring, use)
        memory.weights_ring.free(use)
        memory.grads_ring.wait_filled(use)

        def start_sum(panel: int) -> None:
            q = panel_of(memory.streamed[0], panel, memory.ring.stage(use))
            wgmma.product(sums[panel], q, shared_grads, accumulate=True, wait=False)

        def free() -> None:
            memory.ring.free(use)
            memory.grads_ring.free(use)

        self._multiply(grads, slot, start_sum, free)

    def _differentiate(self, use: Uint32) -> cute.Tensor:
        """dS, rounded."""
        memory, grads = self.memory, make_accumulator(self.memory.config.tile_rows)
        memory.grad_out_ring.wait_filled(use)
        wgmma.product(grads, memory.streamed[1], memory.owned[1], wait=False)
        memory.ring.wait_filled(use)
        deltas = self._terms(use, 1)
        wgmma.wait_for_products()
        memory.grad_out_ring.free(use)
        memory.weights_ring.wait_filled(use)
        for first in range(0, cute.size(grads), 4):
            for index, weight in enumerate(load_shared_vector(self._passed(first), Float32)):
                grads[first + index] = (grads[first + index] - deltas[index // 2]) * weight
        return self._round(grads)
