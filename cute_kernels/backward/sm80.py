"""The backward pass on mma.sync, for float32 too. `block.py` has the arithmetic.

Warps
    Each computes 16 of the block's rows, and all of them copy.

Shared memory, at most 99 KB
    the two owned tiles | two stages of each streamed tile | two stages of the streamed queries' `RowStats` |
    each warp's rows of a floating mask

Barriers: one of the whole block in each step. This step's stage has landed, and the other is free.

A deep kernel holds two stages of a chunk of an owned and of a streamed tile instead, and then a streamed slice. It
has the barriers of `sm80/deep.py`.
"""

from dataclasses import dataclass, replace
from itertools import accumulate

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Int32

from ..common.access import copy_async, follow_previous_kernel, wait_for_copies
from ..common.divisor import divide_up
from ..common.fragments import ELEMENT_BYTES, WARP_ROWS, element_bytes, element_type, make_accumulator, select
from ..common.tiles import Shared, TileLayout, shared_base, shared_total
from ..instances import BackwardInstance, Sm80Backward
from ..masks.staging import buffer_bytes
from ..sm80 import deep, mma, tf32
from ..sm80.copier import Copier
from .arguments import ROW_STATS_BYTES, Backward
from .band import Band
from .block import Block, Step, Tensors

STAGES = 2
CHUNK_COLUMNS = 128


def _threads(config: BackwardInstance) -> int:
    return 32 * config.tile_rows // WARP_ROWS


def _layouts(config: Sm80Backward, gradients: str) -> list[TileLayout]:
    owned = TileLayout(element_type(config.dtype), config.tile_rows, config.head_dim * element_bytes(config.dtype) // 2)
    if config.deep:
        chunk, rows = replace(owned, columns=CHUNK_COLUMNS, stages=STAGES), config.step_rows(gradients)
        return [chunk, replace(chunk, rows=rows), replace(owned, rows=rows)]
    return [owned] * 2 + [replace(owned, rows=config.step_rows(gradients), stages=STAGES)] * 2


def _slices(config: Sm80Backward, gradients: str, args: Backward) -> Int32 | int:
    return divide_up(Int32(getattr(args, f"grad_{gradients}").columns), config.head_dim) if config.deep else 1


def _regions(config: Sm80Backward, gradients: str) -> list[int]:
    rows = config.step_rows(gradients)
    masks = config.stages_mask * _threads(config) // 32 * buffer_bytes(rows)
    return [*(x.bytes for x in _layouts(config, gradients)), STAGES * rows * ROW_STATS_BYTES, masks]


@dataclass(frozen=True)
class Loop:
    block: Block
    tiles: tuple[Shared, ...]  # the owned, and then the streamed
    row_stats: Int32
    masks: Int32
    warp: Int32

    @staticmethod
    def of(block: Block, config: Sm80Backward) -> "Loop":
        *addresses, row_stats, masks = accumulate(_regions(config, block.gradients)[:-1], initial=shared_base())
        tiles = tuple(Shared(*pair) for pair in zip(_layouts(config, block.gradients), addresses, strict=True))
        return Loop(block, tiles, row_stats, masks, cute.arch.make_warp_uniform(cute.arch.warp_idx()))

    @property
    def warp_row(self) -> Int32:
        """In the block."""
        return self.warp * WARP_ROWS

    @cute.jit
    def run(self) -> None:
        block = self.block
        steps = block.steps()
        step = steps.first()
        self._copy(self.tiles[:2], block.owned, block.owned_head, block.row)
        self._stream(step, Int32(0))
        band = Band.open(block, block.row + self.warp_row, self.masks + self.warp * buffer_bytes(block.step_rows))
        band.fetch(step)
        for done in cutlass.range(steps.count, unroll=1):
            following = steps.after(step, done)
            wait_for_copies()
            cute.arch.sync_threads()
            if done + 1 < steps.count:
                self._stream(following, (done + 1) & 1)
            self._compute(band, step, following, done & 1)
            step = following
        # An empty list leaves the first copies under way.
        wait_for_copies()
        band.store()

    @cute.jit
    def run_deep(self, column: Int32) -> None:
        """The block sums the slice of its one gradient that starts at `column`."""
        block = self.block
        steps, band = block.steps(), Band.open(block, block.row + self.warp_row)
        step = steps.first()
        for done in cutlass.range(steps.count, unroll=1):
            self._take_deep_step(band, step, column)
            step = steps.after(step, done)
        band.store()

    def _take_deep_step(self, band: Band, step: Step, column: Int32) -> None:
        block, (left, right, factor), dtype = self.block, self.tiles, self.block.config.dtype
        scores, grads = (make_accumulator(block.step_rows) for _ in range(2))
        grads.fill(0.0)
        for index, result in enumerate([scores] if block.gradients == "v" else [scores, grads]):
            cute.arch.sync_threads()
            if index == 0:
                whole = self._copier(factor, block.streamed, int(block.gradients == "v"), step.head)
                whole.from_column(column * (element_bytes(dtype) // ELEMENT_BYTES)).copy(step.row)
                self._copy_row_stats(step, Int32(0))
            owned = self._copier(left, block.owned, index, block.owned_head), block.row
            streamed = self._copier(right, block.streamed, index, step.head), step.row
            deep.gemm(result, dtype, owned, streamed, self.warp_row, swapped=block.by_keys)
        band.differentiate(step, scores, grads, self._row_stats(Int32(0)))
        ((acc, rounded, _),) = band.factors(scores, grads)
        deep.add_gemm_of_fragment(acc, dtype, rounded, factor)

    def _copy(self, tiles: tuple[Shared, ...], tensors: Tensors, head: Int32, row: Int32) -> None:
        for index, tile in enumerate(tiles):
            self._copier(tile, tensors, index, head).copy(row)

    def _copier(self, tile: Shared, tensors: Tensors, index: int, head: Int32) -> Copier:
        rows = tensors.views[index].rows().in_halves(element_bytes(self.block.config.dtype))
        start = rows.at(self.block.sequence, tensors.run.first, head, ELEMENT_BYTES)
        return Copier(tile, _threads(self.block.config), rows, start, tensors.run.length)

    def _staged(self, stage: Int32) -> tuple[Shared, ...]:
        return tuple(x.in_stage(stage) for x in self.tiles[2:])

    def _row_stats(self, stage: Int32) -> Int32:
        return self.row_stats + stage * (self.block.step_rows * ROW_STATS_BYTES)

    def _stream(self, step: Step, stage: Int32) -> None:
        self._copy(self._staged(stage), self.block.streamed, step.head, step.row)
        self._copy_row_stats(step, stage)

    def _copy_row_stats(self, step: Step, stage: Int32) -> None:
        block, thread = self.block, cute.arch.thread_idx()[0]
        if block.by_keys:
            address, present = block.stats_of(step, thread)
            size = select(present, Int32(ROW_STATS_BYTES), Int32(0))
            copy_async(self._row_stats(stage) + thread * ROW_STATS_BYTES, address, size, thread < block.step_rows)

    def _compute(self, band: Band, step: Step, following: Step, stage: Int32) -> None:
        scores, grads = (make_accumulator(self.block.step_rows) for _ in range(2))
        streamed = self._staged(stage)
        self._multiply(scores, 0, streamed)
        if self.block.gradients == "v":
            grads.fill(0.0)
        else:
            self._multiply(grads, 1, streamed)
        band.differentiate(step, scores, grads, self._row_stats(stage))
        band.fetch(following)
        for acc, left, right in band.factors(scores, grads):
            deep.add_gemm_of_fragment(acc, self.block.config.dtype, left, streamed[right])

    def _multiply(self, result: cute.Tensor, index: int, streamed: tuple[Shared, ...]) -> None:
        """Compute S if `index` is 0, and dP if it is 1."""
        own = self.tiles[index].from_row(self.warp_row)
        if self.block.config.dtype == "float32":
            tf32.gemm(result, own, streamed[index], swapped=self.block.by_keys)
        else:
            mma.gemm([result], [own], streamed[index])


@cute.kernel
def attention_backward_mma(
    config: cutlass.Constexpr[Sm80Backward], gradients: cutlass.Constexpr[str], args: Backward
) -> None:
    follow_previous_kernel(config.arch)
    slices = _slices(config, gradients, args)
    column = cute.arch.block_idx()[0] % slices * config.head_dim
    args = args.sliced(column, element_bytes(config.dtype))
    for tile_index in cutlass.range(*Block.own_indices(args, gradients, slices), unroll=1):
        block = Block.locate(config, args, gradients, tile_index)
        if block.has_rows:
            loop = Loop.of(block, config)
            loop.run_deep(column) if cutlass.const_expr(config.deep) else loop.run()
        cute.arch.sync_threads()


@cute.jit
def launch(config: cutlass.Constexpr[Sm80Backward], args: Backward, stream: cuda.CUstream) -> None:
    for index in cutlass.range_constexpr(len(config.kernels)):
        gradients = config.kernels[index]
        regions = _regions(config, gradients)
        attention_backward_mma(config, gradients, args).launch(
            grid=(Block.grid(args, gradients) * _slices(config, gradients, args), 1, 1),
            block=(_threads(config), 1, 1),
            smem=shared_total(config, regions) - select(args.mask.has_values, Int32(0), Int32(regions[-1])),
            min_blocks_per_mp=config.blocks_per_sm,
            preferred_smem_carveout=-1,
            stream=stream,
            use_pdl=config.arch != "8.0",
        )
