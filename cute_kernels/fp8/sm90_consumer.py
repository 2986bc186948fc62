"""The consumers of `sm90.py`."""

import math
from dataclasses import dataclass, replace
from typing import Self

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from ..common.fragments import ROWS, WARP_ROWS, by_rows, make_accumulator, make_packed, scale_scores, select
from ..common.options import sink_of
from ..common.output import normalize
from ..common.softcap import bend_roughly
from ..common.softmax import LOG2_E
from ..common.tiles import Shared
from ..common.visibility import Visibility
from ..instances import Sm90Fp8
from ..ragged.arguments import spoiled
from ..ragged.sm90 import RaggedConsumer
from ..sm90 import wgmma
from ..sm90.forward_memory import Layouts, RaggedWork
from .descales import Descales
from .softmax import LOWEST, TileSoftmax

SMALLEST_FACTOR = 2.0**-126
# Up to this, the largest product of two rows times the factor is exact to a few units.
MAX_FUSED_FACTOR = 0.5


@dataclass(frozen=True)
class WidenedConsumer(RaggedConsumer):
    config: Sm90Fp8
    descales: Descales

    def _for_tile(self, work: RaggedWork) -> Self:
        """Hidden scores are infinite, so `scale_log2` must be neither zero nor infinite."""
        scale = self.args.scale * self.descales.of_scores(work.sequence, work.key_head)
        size = cute.math.abs(scale) * LOG2_E
        size = select(size < SMALLEST_FACTOR, Float32(SMALLEST_FACTOR), select(size > -LOWEST, Float32(-LOWEST), size))
        return replace(self, args=self.args._replace(scale=scale, scale_log2=cute.math.copysign(size, scale)))

    def _output_factors(self, work: RaggedWork, factors: list[Float32]) -> list[Float32]:
        unit = self.descales.of_output(work.sequence, work.key_head)
        return [factor * unit for factor in RaggedConsumer._output_factors(self, work, factors)]


@dataclass(frozen=True)
class Fp8Consumer(WidenedConsumer):
    """A step is S = Q·Kᵀ, the softmax and P·V, in turn, so that P·V can have the scores' registers.

    The FP8 tensor cores keep only 14 bits of a sum, which would shrink by several percent over some thousand keys. So
    each step's P·V starts from zero, and is added to the output in float32.
    """

    @cute.jit
    def run(self) -> None:
        done, use = Uint32(0), Uint32(0)
        work = self._receive(done)
        while work.key_tiles > 0:
            work, use = self._reach_window(work, use)
            self._for_tile(work)._take_tile(work, done, use)
            done, use = done + 1, use + Uint32(work.key_tiles)
            work = self._receive(done)
        # Shared memory must outlive the stores that read it.
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    @cute.jit
    def _take_tile(self, work: RaggedWork, done: Uint32, use: Uint32) -> None:
        config, memory, q_pipeline = self.config, self.memory, self.memory.q_pipeline(self.warpgroup)
        output, softmax = make_accumulator(config.value_dim), TileSoftmax.create()
        output.fill(0.0)
        first, end = self._own_range(work)
        warp_row, visibility = work.row + self.warp * WARP_ROWS, self._visibility(work)
        is_fused = self._is_fused()
        factor = select(is_fused, self.args.scale_log2, Float32(1.0))
        plain_from, plain_tiles = self._plain_tiles(visibility, warp_row, is_fused)
        q_pipeline.wait_full(done)
        for tile in cutlass.range(first, end, unroll=1):
            current = use + Uint32(tile - first)
            scores, weights = make_accumulator(config.tile_keys), make_packed(config.tile_keys // 2)
            memory.k_pipeline.wait_full(current)
            self._gemm_qk(scores, weights, done, current)
            wgmma.wait_for_gemms()
            memory.k_pipeline.release(current)
            q_pipeline.release(done, tile == end - 1)
            if Uint32(tile - plain_from) >= Uint32(plain_tiles):
                self._finish_scores(by_rows(scores), visibility, warp_row, tile * config.tile_keys)
            decays = softmax.softmax_step(by_rows(scores), factor, weights)
            memory.v_pipeline.wait_full(current)
            self._add_values(by_rows(output), decays, weights, current)
        self._pass(use + Uint32(end - first), use + Uint32(work.key_tiles))
        self._store_rows(work, warp_row, by_rows(output), softmax)

    def _is_fused(self) -> cutlass.Boolean:
        """Whether the softmax can apply the scale itself."""
        return (self.args.scale_log2 > 0.0) & (self.args.scale_log2 <= MAX_FUSED_FACTOR) & (self.args.softcap == 0.0)

    def _plain_tiles(self, visibility: Visibility, warp_row: Int32, is_fused: cutlass.Boolean) -> tuple[Int32, Int32]:
        """Return the first of the tiles whose products go straight into the softmax, and their number."""
        keys = self.config.tile_keys
        first = Int32(Uint32(cutlass.max(visibility.first_key(warp_row + (WARP_ROWS - 1)), 0) + (keys - 1)) // keys)
        return first, select(is_fused, cutlass.max(visibility.tiles_unmasked(warp_row, keys) - first, 0), Int32(0))

    @cute.jit
    def _finish_scores(self, scores: cute.Tensor, visibility: Visibility, warp_row: Int32, first_key: Int32) -> None:
        args = self.args
        if ~self._is_fused():
            factor = args.scale
            if args.softcap != 0.0:
                bend_roughly(scores, args.scale, args.softcap)
                factor = args.softcap
            scale_scores(scores, factor)
            scale_scores(scores, Float32(LOG2_E))
        if first_key + self.config.tile_keys > visibility.key_count(warp_row):
            visibility.hide(scores, warp_row, first_key, Float32(-math.inf))
        if first_key < visibility.first_key(warp_row + (WARP_ROWS - 1)):
            visibility.hide_before_window(scores, warp_row, first_key, Float32(-math.inf))

    def _add_values(self, output: cute.Tensor, decays: list[Float32], weights: cute.Tensor, use: Uint32) -> None:
        """Each part is added under the next one's product."""
        layout, pipeline, width = Layouts.of(self.config).v, self.memory.v_pipeline, self.config.part_columns
        count = layout.rows // width
        values = Shared(replace(layout, rows=width, stages=count * layout.stages), self.memory.v)
        parts = ([make_accumulator(width) for _ in range(2)] * count)[:count]
        # A part that seems to add to its accumulator must wait for it. Otherwise ptxas would take a third, and spill.
        never = self.ragged.box_rows < 0

        def start(index: int) -> None:
            stage, seems_to_add = pipeline.stage(use) * count + index, index >= 2 and never
            wgmma.gemm(parts[index], weights, values, b_stage=stage, accumulate=seems_to_add, wait=False)

        start(0)
        for index, part in enumerate(map(by_rows, parts)):
            if index + 1 < count:
                start(index + 1)
            wgmma.wait_for_gemms(int(index + 1 < count))
            if index + 1 == count:
                pipeline.release(use)
            for row in range(ROWS):
                for own in range(width // 4):
                    column = index * width // 4 + own
                    output[row, column] = cute.math.fma(output[row, column], decays[row], part[row, own])

    @cute.jit
    def _store_rows(self, work: RaggedWork, warp_row: Int32, output: cute.Tensor, softmax: TileSoftmax) -> None:
        upper, lower = softmax.close(spoiled(sink_of(self.args, work.head), work.broken != 0))
        factors = self._output_factors(work, [upper.factor, lower.factor])
        self._store_out(work, warp_row, normalize(output, factors, cutlass.BFloat16))
        if self.ragged.outputs.lse.address != 0:
            self._store_lse(work, warp_row, [upper.lse(), lower.lse()])
