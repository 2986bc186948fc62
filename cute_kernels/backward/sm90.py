"""The backward pass on wgmma. `block.py` has the arithmetic.

Warps
    Warpgroup 0 gives up its registers. Its first warp loads the tiles by TMA, and its second the `RowStats`.
    Warpgroups 1 and 2 compute 64 rows each. They run freely, so one's weights are made under the other's products.

Shared memory
    each warpgroup's two owned tiles | stages of each streamed tile | stages of the queries' `RowStats` | barriers

Barriers: a `Pipeline` for the owned tiles, which is filled once, and one for the stages.
"""

from dataclasses import dataclass, replace
from itertools import accumulate

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import GridConstant, Int32, Uint32
from cutlass.experimental.cuda import TensorMap

from ..common.access import load_if, store
from ..common.fragments import WARP_ROWS, element_type, make_accumulator
from ..common.tiles import CAPACITY, Shared, TileLayout, shared_base, shared_total
from ..instances import WARPGROUP_ROWS, Sm90Backward
from ..sm90 import wgmma
from ..sm90.forward import REGISTERS
from ..sm90.forward_memory import WARPS_PER_GROUP
from ..sm90.pipeline import Pipeline
from .arguments import ROW_STATS_BYTES, Backward
from .block import Band, Block, Step
from .copies import Maps, describe_all, load_tiles

WARPGROUPS = Sm90Backward.tile_rows // WARPGROUP_ROWS
MAX_STAGES = 4


def _owned_count(gradients: str) -> int:
    """V's gradient does not depend on V."""
    return 1 if gradients == "v" else 2


def _layouts(config: Sm90Backward, gradients: str) -> list[TileLayout]:
    owned = TileLayout(element_type(config.dtype), WARPGROUP_ROWS, config.head_dim, WARPGROUPS)
    streamed = replace(owned, rows=config.step_rows(gradients))
    count = _owned_count(gradients)
    stages = min((CAPACITY["sm90"] - count * owned.bytes) // (2 * streamed.stage_bytes), MAX_STAGES)
    return [owned, replace(owned, stages=WARPGROUPS * (count - 1))] + [replace(streamed, stages=stages)] * 2


def _regions(config: Sm90Backward, gradients: str) -> list[int]:
    layouts = _layouts(config, gradients)
    row_stats = layouts[2].stages * layouts[2].rows * ROW_STATS_BYTES * (gradients != "q")
    return [*(x.bytes for x in layouts), row_stats, Pipeline.bytes(1), Pipeline.bytes(layouts[2].stages)]


@dataclass(frozen=True)
class Loop:
    block: Block
    tiles: tuple[Shared, ...]  # the owned, and then the streamed
    row_stats: Int32
    owned_pipeline: Pipeline
    pipeline: Pipeline

    @staticmethod
    def of(block: Block, config: Sm90Backward) -> "Loop":
        layouts = _layouts(config, block.gradients)
        *addresses, row_stats, owned, pipeline = accumulate(
            _regions(config, block.gradients)[:-1], initial=shared_base()
        )
        tiles = tuple(Shared(*pair) for pair in zip(layouts, addresses, strict=True))
        return Loop(block, tiles, row_stats, Pipeline(owned, 1), Pipeline(pipeline, layouts[2].stages))

    def initialize(self) -> None:
        self.owned_pipeline.initialize(1)
        self.pipeline.initialize(WARPGROUPS * WARPS_PER_GROUP, 1 + self.block.by_keys)

    @cute.jit
    def produce(self, maps: Maps) -> None:
        block = self.block
        steps = block.steps()
        step, count = steps.first, _owned_count(block.gradients)
        self.owned_pipeline.expect(Uint32(0), count * self.tiles[0].layout.bytes)
        for index in cutlass.range_constexpr(WARPGROUPS):
            place = Step(block.owned_head, block.row + index * WARPGROUP_ROWS)
            load_tiles(block, maps[:count], self.tiles[:count], block.owned, place, index, self.owned_pipeline.full(0))
        for done in cutlass.range(steps.count, unroll=1):
            use = Uint32(done)
            self.pipeline.wait_empty(use)
            self.pipeline.expect(use, 2 * self.tiles[2].layout.stage_bytes)
            load_tiles(
                block, maps[2:], self.tiles[2:], block.streamed, step, self.pipeline.stage(use), self.pipeline.full(use)
            )
            step = steps.after(step, block.step_rows)

    @cute.jit
    def load_row_stats(self) -> None:
        steps = self.block.steps()
        step = steps.first
        for done in cutlass.range(steps.count, unroll=1):
            use = Uint32(done)
            self.pipeline.wait_empty(use)
            for first in cutlass.range(0, self.block.step_rows, 64, unroll=1):
                self._copy_row_stats(step, first, use)
            cute.arch.sync_warp()
            with cute.arch.elect_one():
                self.pipeline.publish(use)
            step = steps.after(step, self.block.step_rows)

    @cute.jit
    def consume(self, warp: Int32) -> None:
        block = self.block
        steps = block.steps()
        step = steps.first
        band = Band.open(block, block.row + warp * WARP_ROWS)
        self.owned_pipeline.wait_full(Uint32(0))
        for done in cutlass.range(steps.count, unroll=1):
            self._compute(band, step, warp >> 2, Uint32(done))
            step = steps.after(step, block.step_rows)
        band.store()

    def _row_stats(self, use: Uint32) -> Int32:
        return self.row_stats + self.pipeline.stage(use) * (self.block.step_rows * ROW_STATS_BYTES)

    def _copy_row_stats(self, step: Step, first: Int32, use: Uint32) -> None:
        """Copy the statistics of up to 64 queries, from `first` on, into shared memory."""
        rows, own = min(self.block.step_rows, 64), first + cute.arch.lane_idx()
        places = {done: self.block.stats_of(step, own + done) for done in range(0, rows, 32)}
        loaded = {done: load_if(present, address, Int32(0), 4) for done, (address, present) in places.items()}
        for done, words in loaded.items():
            inside = own < rows - done if rows - done < 32 else None
            store("shared", self._row_stats(use) + (own + done) * ROW_STATS_BYTES, words, inside)

    def _compute(self, band: Band, step: Step, warpgroup: Int32, use: Uint32) -> None:
        scores, grads = (make_accumulator(self.block.step_rows) for _ in range(2))
        tiles, stage = self.tiles, self.pipeline.stage(use)
        self.pipeline.wait_full(use)
        wgmma.gemm(scores, tiles[0], tiles[2], a_stage=warpgroup, b_stage=stage, wait=False)
        if self.block.gradients == "v":
            grads.fill(0.0)
        else:
            wgmma.gemm(grads, tiles[1], tiles[3], a_stage=warpgroup, b_stage=stage, wait=False)
        wgmma.wait_for_gemms()
        band.differentiate(step, scores, grads, self._row_stats(use))
        for acc, left, right in band.factors(scores, grads):
            streamed = replace(tiles[2 + right], transposed=True)
            wgmma.gemm(acc, left, streamed, b_stage=stage, accumulate=True, wait=False)
        wgmma.wait_for_gemms()
        self.pipeline.release(use)


@cute.kernel
def attention_backward(
    config: cutlass.Constexpr[Sm90Backward],
    gradients: cutlass.Constexpr[str],
    first_owned: GridConstant[TensorMap],
    second_owned: GridConstant[TensorMap],
    first_streamed: GridConstant[TensorMap],
    second_streamed: GridConstant[TensorMap],
    args: Backward,
) -> None:
    warp, maps = (
        cute.arch.make_warp_uniform(cute.arch.warp_idx()),
        (first_owned, second_owned, first_streamed, second_streamed),
    )
    loop = Loop.of(Block.locate(config, args, gradients, cute.arch.block_idx()[0]), config)
    if warp == 0:
        with cute.arch.elect_one():
            loop.initialize()
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    if warp < WARPS_PER_GROUP:
        cute.arch.setmaxregister_decrease(REGISTERS[WARPGROUPS][0])
        if loop.block.has_rows & (warp == 0):
            with cute.arch.elect_one():
                loop.produce(maps)
        if cutlass.const_expr(gradients != "q"):
            if loop.block.has_rows & (warp == 1):
                loop.load_row_stats()
    else:
        cute.arch.setmaxregister_increase(REGISTERS[WARPGROUPS][1])
        if loop.block.has_rows:
            loop.consume(warp - WARPS_PER_GROUP)


def _start(config: Sm90Backward, gradients: str, args: Backward, stream: cuda.CUstream) -> None:
    maps = describe_all(args, gradients, _layouts(config, gradients))
    attention_backward(config, gradients, *maps, args).launch(
        grid=(Block.count(args, gradients), 1, 1),
        block=((WARPGROUPS + 1) * cute.arch.THREADS_PER_WARPGROUP, 1, 1),
        smem=shared_total(config, _regions(config, gradients)),
        min_blocks_per_mp=1,
        stream=stream,
    )


@cute.jit
def launch(config: cutlass.Constexpr[Sm90Backward], args: Backward, stream: cuda.CUstream) -> None:
    for index in cutlass.range_constexpr(len(config.kernels)):
        _start(config, config.kernels[index], args, stream)
