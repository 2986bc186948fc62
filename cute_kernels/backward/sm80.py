"""The backward pass on mma.sync, for float32 too. `block.py` has the arithmetic.

Warps
    Each computes 16 of the block's rows, and all of them copy.

Shared memory, at most 99 KB
    the two owned tiles | two stages of each streamed tile | two stages of the streamed queries' `RowStats` |
    each warp's rows of a floating mask

Barriers: one of the whole block in each step. This step's stage has landed, and the other is free.
"""

from dataclasses import dataclass, replace
from itertools import accumulate

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Int32

from ..common.access import copy_async, follow_previous_kernel, wait_for_copies
from ..common.fragments import ELEMENT_BYTES, WARP_ROWS, element_bytes, element_type, make_accumulator, select
from ..common.tiles import Shared, TileLayout, shared_base, shared_total
from ..instances import BackwardInstance, Sm80Backward
from ..masks.staging import buffer_bytes
from ..sm80 import mma, tf32
from ..sm80.forward import Copier
from .arguments import ROW_STATS_BYTES, Backward
from .band import Band
from .block import Block, Step, Tensors

STAGES = 2
# A prime mixes the tiles that each block takes.
STANDBY_BLOCKS = 263


def _threads(config: BackwardInstance) -> int:
    return 32 * config.tile_rows // WARP_ROWS


def _layouts(config: Sm80Backward, gradients: str) -> list[TileLayout]:
    owned = TileLayout(element_type(config.dtype), config.tile_rows, config.head_dim * element_bytes(config.dtype) // 2)
    return [owned] * 2 + [replace(owned, rows=config.step_rows(gradients), stages=STAGES)] * 2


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

    def _copy(self, tiles: tuple[Shared, ...], tensors: Tensors, head: Int32, row: Int32) -> None:
        for tile, view in zip(tiles, tensors.views, strict=True):
            rows = view.rows().in_halves(element_bytes(self.block.config.dtype))
            start = rows.at(self.block.sequence, tensors.run.first, head, ELEMENT_BYTES)
            Copier(tile, _threads(self.block.config), rows, start, tensors.run.length).copy(row)

    def _staged(self, stage: Int32) -> tuple[Shared, ...]:
        return tuple(replace(x, address=x.address + stage * x.layout.stage_bytes) for x in self.tiles[2:])

    def _row_stats(self, stage: Int32) -> Int32:
        return self.row_stats + stage * (self.block.step_rows * ROW_STATS_BYTES)

    def _stream(self, step: Step, stage: Int32) -> None:
        block, thread = self.block, cute.arch.thread_idx()[0]
        self._copy(self._staged(stage), block.streamed, step.head, step.row)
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
            if self.block.config.dtype == "float32":
                tf32.add_gemm_of_fragment(acc, left, streamed[right])
            else:
                mma.gemm([acc], [left], replace(streamed[right], transposed=True), accumulate=True)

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
    for tile_index in cutlass.range(*Block.own_indices(args, gradients), unroll=1):
        block = Block.locate(config, args, gradients, tile_index)
        if block.has_rows:
            Loop.of(block, config).run()
        cute.arch.sync_threads()


@cute.jit
def launch(config: cutlass.Constexpr[Sm80Backward], args: Backward, stream: cuda.CUstream) -> None:
    for index in cutlass.range_constexpr(len(config.kernels)):
        gradients = config.kernels[index]
        regions = _regions(config, gradients)
        attention_backward_mma(config, gradients, args).launch(
            grid=(Block.grid(args, gradients, STANDBY_BLOCKS), 1, 1),
            block=(_threads(config), 1, 1),
            smem=shared_total(config, regions) - select(args.mask.has_values, Int32(0), Int32(regions[-1])),
            min_blocks_per_mp=2,
            preferred_smem_carveout=-1,
            stream=stream,
            use_pdl=config.arch != "8.0",
        )
