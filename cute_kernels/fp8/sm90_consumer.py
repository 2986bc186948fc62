"""The consumers of `sm90.py`."""

import math
from dataclasses import dataclass, replace
from typing import Self

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32

from ..common.fragments import ROWS, WARP_ROWS, by_rows, make_accumulator, make_packed, scale_scores, select
from ..common.options import sink_of
from ..common.output import normalize
from ..common.softcap import bend_roughly
from ..common.softmax import LOG2_E
from ..common.tiles import Shared, load_matrices, store_matrices
from ..common.visibility import Visibility
from ..instances import FLOAT16_KIND, Sm90Fp8
from ..ragged.arguments import spoiled
from ..ragged.sm90 import RaggedConsumer
from ..sm90 import wgmma
from ..sm90.forward_memory import SUM_CHANNELS, WARPS_PER_GROUP, Layouts, RaggedWork
from .descales import Descales
from .queries import into_range, largest_finite, scaled_to_float16
from .softmax import LOWEST, TileSoftmax, take_maxima

SMALLEST_FACTOR = 2.0**-100
# Up to this, the largest product of two rows times the factor is exact to a few units.
MAX_FUSED_FACTOR = 0.5


@dataclass(frozen=True)
class DescalingConsumer(RaggedConsumer):
    config: Sm90Fp8
    descales: Descales
    q_kind: Int64
    q_unit: cute.Tensor  # what this warp's rows of Q lack, as they lie in shared memory

    def _for_tile(self, work: RaggedWork) -> Self:
        """Hidden scores are infinite, so `scale_log2` must be neither zero nor infinite."""
        scale = self.args.scale * self.descales.of_scores(work.sequence, work.key_head) * self.q_unit[0]
        size = cute.math.abs(scale) * LOG2_E
        size = select(size < SMALLEST_FACTOR, Float32(SMALLEST_FACTOR), select(size > -LOWEST, Float32(-LOWEST), size))
        return replace(self, args=self.args._replace(scale=scale, scale_log2=cute.math.copysign(size, scale)))

    def _output_factors(self, work: RaggedWork, factors: list[Float32]) -> list[Float32]:
        unit = self.descales.of_output(work.sequence, work.key_head)
        return [factor * unit for factor in RaggedConsumer._output_factors(self, work, factors)]


@dataclass(frozen=True)
class WidenedConsumer(DescalingConsumer):
    """Computes in float16, to which e4m3 converts four times as fast as to bfloat16."""

    @cute.jit
    def _prepare_q(self, done: Uint32) -> None:
        """bfloat16 is scaled into float16's range, and then keeps all its bits."""
        if self.q_kind != FLOAT16_KIND:
            self._convert_q(self._shared_q(done), (self.warp & (WARPS_PER_GROUP - 1)) * WARP_ROWS)
            cute.arch.fence_view_async_shared()
            cute.arch.barrier(barrier_id=1 + self.warpgroup, number_of_threads=cute.arch.THREADS_PER_WARPGROUP)

    @cute.jit
    def _convert_q(self, tile: Shared, warp_row: Int32) -> None:
        """It reads each panel twice, since the output leaves no registers to hold them."""
        layout, largest = replace(tile.layout, columns=tile.layout.panel_columns), Float32(0.0)
        for panel in cutlass.range(tile.layout.panels, unroll=1):
            words = _read_rows(Shared(layout, tile.address).in_stage(panel), warp_row)
            largest = cute.arch.fmax(largest, largest_finite(words))
        factor, unit = into_range(largest, lanes=32)
        self.q_unit[0] = unit
        for panel in cutlass.range(tile.layout.panels, unroll=1):
            _scale_rows(Shared(layout, tile.address).in_stage(panel), warp_row, factor)

    @cute.jit
    def _store_out(self, work: RaggedWork, warp_row: Int32, output: cute.Tensor, factors: list[Float32]) -> None:
        if self.q_kind == FLOAT16_KIND:
            self._store_rounded(work, warp_row, normalize(output, factors, cutlass.Float16))
        else:
            self._store_rounded(work, warp_row, normalize(output, factors, cutlass.BFloat16))


def _read_rows(panel: Shared, warp_row: Int32) -> list[Int32]:
    blocks = range(panel.layout.columns // 16)
    return [x for block in blocks for x in load_matrices(panel.address + panel.layout.matrix_offset(warp_row, block))]


def _scale_rows(panel: Shared, warp_row: Int32, factor: Float32) -> None:
    words = [scaled_to_float16(word, factor) for word in _read_rows(panel, warp_row)]
    for block in range(len(words) // 4):
        store_matrices(panel.address + panel.layout.matrix_offset(warp_row, block), words[4 * block : 4 * block + 4])


@dataclass(frozen=True)
class Fp8Consumer(DescalingConsumer):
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
            taken = cute.make_rmem_tensor(ROWS, Float32)
            taken.fill(0.0)
            if Uint32(tile - plain_from) >= Uint32(plain_tiles):
                self._finish_scores(by_rows(scores), taken, visibility, warp_row, tile * config.tile_keys)
            decays = softmax.softmax_step(by_rows(scores), factor, taken, weights, self.ragged.outputs.lse.address != 0)
            memory.v_pipeline.wait_full(current)
            self._add_values(by_rows(output), softmax.row_sum, decays, weights, current)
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
    def _finish_scores(
        self, scores: cute.Tensor, taken: cute.Tensor, visibility: Visibility, warp_row: Int32, first_key: Int32
    ) -> None:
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
        if ~self._is_fused():
            take_maxima(scores, taken)

    def _add_values(
        self, output: cute.Tensor, row_sum: cute.Tensor, decays: cute.Tensor, weights: cute.Tensor, use: Uint32
    ) -> None:
        """Each part of the columns is added under the next one's product. The last also has the row sums."""
        layout, pipeline, width = Layouts.of(self.config).v, self.memory.v_pipeline, self.config.part_columns
        values, count = Shared(layout, self.memory.v).in_stage(pipeline.stage(use)), layout.rows // width
        last, other = make_accumulator(width + SUM_CHANNELS), make_accumulator(width)
        turns = (cute.make_tensor(last.iterator, other.layout), other)
        parts = [*(turns[(count - 1 - index) % 2] for index in range(count - 1)), last]
        # A part that seems to add to its accumulator must wait for it. Otherwise ptxas would take a third, and spill.
        never = self.ragged.box_rows < 0

        def start(index: int) -> None:
            rows = replace(layout, rows=2 * cute.size(parts[index]), stages=1)
            own = Shared(rows, values.from_row(index * width).address)
            wgmma.gemm(parts[index], weights, own, accumulate=index >= 2 and never, wait=False)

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
                if index + 1 == count:
                    row_sum[row] = cute.math.fma(row_sum[row], decays[row], part[row, width // 4])

    @cute.jit
    def _store_rows(self, work: RaggedWork, warp_row: Int32, output: cute.Tensor, softmax: TileSoftmax) -> None:
        factors, lses = softmax.close(spoiled(sink_of(self.args, work.head), work.broken != 0))
        factors = self._output_factors(work, factors)
        self._store_out(work, warp_row, output, factors)
        if self.ragged.outputs.lse.address != 0:
            self._store_lse(work, warp_row, lses)
