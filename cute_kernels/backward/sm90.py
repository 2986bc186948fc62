"""The backward pass on wgmma. `block.py` has the arithmetic.

Warps
    Warpgroup 0 gives up its registers. Its first warp loads the tiles by TMA, and its second the `RowStats`.
    Warpgroups 1 and 2 compute 64 rows each. They run freely, so one's weights are made under the other's products.

Shared memory
    each warpgroup's two owned tiles | stages of each streamed tile | stages of the queries' `RowStats` |
    each warp's rows of a floating mask | its `Exchange`, in a deep kernel | barriers

Barriers: a `Pipeline` for the owned tiles, and one for the stages.

A block takes one tile, or several in turn. In float32 its tiles hold the triples of `sm90/triples.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, product

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import GridConstant, Int32, Uint32
from cutlass.experimental.cuda import TensorMap

from ..common.access import follow_previous_kernel, prefetch_row, wait_for_copies
from ..common.fragments import ELEMENT_BYTES, WARP_ROWS, element_type, make_accumulator
from ..common.tiles import CAPACITY, Shared, TileLayout, shared_base, shared_total
from ..instances import TRIPLE, WARPGROUP_ROWS, Sm90Backward
from ..masks.staging import buffer_bytes
from ..sm90 import cluster, tma, triples, wgmma
from ..sm90.cluster import Exchange
from ..sm90.forward import GENERAL_REGISTERS
from ..sm90.forward_memory import WARPS_PER_GROUP
from ..sm90.pipeline import Pipeline
from .arguments import ROW_STATS_BYTES, Backward, Triples
from .band import Band
from .block import Block, Place, Step
from .copies import Maps, box_of, copy_row_stats, describe_all, load_tiles

WARPGROUPS = Sm90Backward.tile_rows // WARPGROUP_ROWS
MAX_STAGES = 4

Role = Callable[[Block, Uint32, Uint32], Uint32]


def _owned_count(gradients: str) -> int:
    """V's gradient does not depend on V."""
    return 1 if gradients == "v" else 2


def _mask_bytes(config: Sm90Backward, gradients: str) -> int:
    return config.stages_mask * WARPGROUPS * WARPS_PER_GROUP * buffer_bytes(config.step_rows(gradients))


def _traded_columns(config: Sm90Backward, gradients: str) -> int:
    return _owned_count(gradients) * config.step_rows(gradients)


def _exchange_bytes(config: Sm90Backward, gradients: str) -> int:
    return config.deep * WARPGROUPS * WARPS_PER_GROUP * Exchange.bytes(_traded_columns(config, gradients))


def _slices(config: Sm90Backward, args: Backward) -> Int32 | int:
    return cluster.size_for(config.head_dim, args.q.columns, args.v.columns) if config.deep else 1


def _layouts(config: Sm90Backward, gradients: str) -> list[TileLayout]:
    dtype, parts = ("bfloat16", TRIPLE) if config.dtype == "float32" else (config.dtype, 1)
    owned = TileLayout(element_type(dtype), WARPGROUP_ROWS, parts * config.head_dim, WARPGROUPS, config.deep)
    streamed = replace(owned, rows=config.step_rows(gradients))
    count = _owned_count(gradients)
    room = CAPACITY["sm90"] - count * owned.bytes - _mask_bytes(config, gradients) - _exchange_bytes(config, gradients)
    stages = min(room // (2 * streamed.stage_bytes), MAX_STAGES)
    return [owned, replace(owned, stages=WARPGROUPS * (count - 1))] + [replace(streamed, stages=stages)] * 2


def _regions(config: Sm90Backward, gradients: str) -> list[int]:
    layouts = _layouts(config, gradients)
    row_stats = layouts[2].stages * layouts[2].rows * ROW_STATS_BYTES * (gradients != "q")
    pipelines = (Pipeline.bytes(1), Pipeline.bytes(layouts[2].stages))
    return [
        *(x.bytes for x in layouts),
        row_stats,
        _mask_bytes(config, gradients),
        _exchange_bytes(config, gradients),
        *pipelines,
    ]


@dataclass(frozen=True)
class Loop:
    config: Sm90Backward
    gradients: str
    args: Backward
    tiles: tuple[Shared, ...]  # the owned, and then the streamed
    row_stats: Int32
    masks: Int32
    exchanges: Int32
    owned_pipeline: Pipeline
    pipeline: Pipeline

    @staticmethod
    def of(config: Sm90Backward, gradients: str, args: Backward) -> "Loop":
        layouts = _layouts(config, gradients)
        starts = accumulate(_regions(config, gradients)[:-1], initial=shared_base())
        *addresses, row_stats, masks, exchanges, owned, pipeline = starts
        tiles = tuple(Shared(*pair) for pair in zip(layouts, addresses, strict=True))
        pipelines = (Pipeline(owned, 1), Pipeline(pipeline, layouts[2].stages))
        return Loop(config, gradients, args, tiles, row_stats, masks, exchanges, *pipelines)

    def initialize(self) -> None:
        self.owned_pipeline.initialize(WARPGROUPS * WARPS_PER_GROUP)
        self.pipeline.initialize(WARPGROUPS * WARPS_PER_GROUP, 1 + (self.gradients != "q"))
        self.exchange(0).initialize(self.config.deep * WARPGROUPS * WARPS_PER_GROUP)

    def exchange(self, warp: Int32 | int) -> Exchange:
        return Exchange.of(self.exchanges, warp, _traded_columns(self.config, self.gradients))

    @cute.jit
    def run(self, role: cutlass.Constexpr[Role]) -> None:
        """A role takes a block, and the uses of both pipelines so far. It returns the next use of the stages."""
        done, use = Uint32(0), Uint32(0)
        for tile_index in cutlass.range(
            *Block.own_indices(self.args, self.gradients, _slices(self.config, self.args)), unroll=1
        ):
            block = Block.locate(self.config, self.args, self.gradients, tile_index)
            if block.has_rows:
                done, use = done + 1, role(block, done, use)

    @cute.jit
    def produce(self, maps: Maps, split: Triples | None, block: Block, done: Uint32, use: Uint32) -> Uint32:
        block = replace(block, args=block.args.as_loaded(split))
        steps, count = block.steps(), _owned_count(block.gradients)
        step = steps.first()
        if cutlass.const_expr(split is None and not self.config.deep):
            if done > 0:
                self._prefetch(maps[:count], block)
        self.owned_pipeline.wait_empty(done)
        self.owned_pipeline.expect(done, count * self.tiles[0].layout.bytes)
        for index in cutlass.range_constexpr(WARPGROUPS):
            place = Place(block.owned_head, block.row + index * WARPGROUP_ROWS)
            load_tiles(block, maps[:count], self.tiles[:count], block.owned, place, index, self.owned_pipeline.full(0))
        for taken in cutlass.range(steps.count, unroll=1):
            self.pipeline.wait_empty(use)
            self.pipeline.expect(use, 2 * self.tiles[2].layout.stage_bytes)
            load_tiles(
                block, maps[2:], self.tiles[2:], block.streamed, step, self.pipeline.stage(use), self.pipeline.full(use)
            )
            step, use = steps.after(step, taken), use + 1
        return use

    def _prefetch(self, maps: Maps, block: Block) -> None:
        """Bring the owned tiles into L2, while the last ones are still in use."""
        for (index, source), first in product(enumerate(maps), range(0, self.config.tile_rows, WARPGROUP_ROWS)):
            box = box_of(block, block.owned, index, Place(block.owned_head, block.row + first), self.tiles[index])
            tma.prefetch(source, self.tiles[index].layout, box)

    @cute.jit
    def load_row_stats(self, block: Block, done: Uint32, use: Uint32) -> Uint32:
        steps = block.steps()
        step = steps.first()
        for taken in cutlass.range(steps.count, unroll=1):
            self.pipeline.wait_empty(use)
            for first in cutlass.range(0, block.step_rows, 64, unroll=1):
                copy_row_stats(block, step, first, self._row_stats(use))
            cute.arch.sync_warp()
            with cute.arch.elect_one():
                self.pipeline.publish(use)
            step, use = steps.after(step, taken), use + 1
        return use

    @cute.jit
    def consume(self, warp: Int32, exchange: Exchange, block: Block, done: Uint32, use: Uint32) -> Uint32:
        steps = block.steps()
        step = steps.first()
        band = Band.open(block, block.row + warp * WARP_ROWS, self.masks + warp * buffer_bytes(block.step_rows))
        band.fetch(step)
        if cutlass.const_expr(self.gradients == "q" and not self.config.deep and self.config.dtype != "float32"):
            self._prefetch_next_output(warp, done)
        self.owned_pipeline.wait_full(done)
        for taken in cutlass.range(steps.count, unroll=1):
            following = steps.after(step, taken)
            self._compute(band, exchange, step, following, warp >> 2, use)
            step, use = following, use + 1
        self.owned_pipeline.release(done)
        band.store()
        return use

    @cute.jit
    def _prefetch_next_output(self, warp: Int32, done: Uint32) -> None:
        """Bring the rows into L2 with which this warp will open its next tile. Offsets would take too long to read."""
        args, (first, count, stride) = self.args, Block.own_indices(self.args, "q")
        tile_index = first + Int32(done + 1) * stride
        if (args.queries.offsets == 0) & (tile_index < count):
            block, lane = Block.locate(self.config, args, "q", tile_index), cute.arch.lane_idx()
            row = block.row + warp * WARP_ROWS + lane
            address = args.out.rows().at(block.sequence, row, block.head, ELEMENT_BYTES)
            sizes = (Int32(args.out.columns) * ELEMENT_BYTES, self.config.head_dim * ELEMENT_BYTES)
            prefetch_row(address, *sizes, (lane < WARP_ROWS) & (row < block.queries.length))

    def _row_stats(self, use: Uint32) -> Int32:
        return self.row_stats + self.pipeline.stage(use) * (self.config.step_rows(self.gradients) * ROW_STATS_BYTES)

    def _compute(
        self, band: Band, exchange: Exchange, step: Step, following: Step, warpgroup: Int32, use: Uint32
    ) -> None:
        scores, grads = (make_accumulator(band.block.step_rows) for _ in range(2))
        stage = self.pipeline.stage(use)
        if self.config.deep:
            exchange.invite()
        self.pipeline.wait_full(use)
        self._start_product(scores, 0, warpgroup, stage)
        if self.gradients == "v":
            grads.fill(0.0)
        else:
            self._start_product(grads, 1, warpgroup, stage)
        if self.config.stages_mask:
            wait_for_copies()
        wgmma.wait_for_gemms()
        if self.config.deep:
            exchange.add_up([scores, grads][: _owned_count(self.gradients)])
        band.differentiate(step, scores, grads, self._row_stats(use))
        for acc, left, right in band.factors(scores, grads):
            self._add_product(acc, left, self.tiles[2 + right], stage)
        band.fetch(following)
        wgmma.wait_for_gemms()
        self.pipeline.release(use)

    def _start_product(self, result: cute.Tensor, index: int, warpgroup: Int32, stage: Uint32) -> None:
        """Compute S if `index` is 0, and dP if it is 1."""
        owned, streamed = self.tiles[index], self.tiles[2 + index]
        if self.config.dtype == "float32":
            triples.start_gemm(result, owned, streamed, warpgroup, stage, swapped=self.gradients != "q")
        else:
            wgmma.gemm(result, owned, streamed, a_stage=warpgroup, b_stage=stage, wait=False)

    def _add_product(self, sums: cute.Tensor, left: cute.Tensor, streamed: Shared, stage: Uint32) -> None:
        if self.config.dtype == "float32":
            triples.add_gemm_of_fragment(sums, left, streamed, stage)
        else:
            wgmma.gemm(sums, left, replace(streamed, transposed=True), b_stage=stage, accumulate=True, wait=False)


@cute.kernel
def attention_backward(
    config: cutlass.Constexpr[Sm90Backward],
    gradients: cutlass.Constexpr[str],
    first_owned: GridConstant[TensorMap],
    second_owned: GridConstant[TensorMap],
    first_streamed: GridConstant[TensorMap],
    second_streamed: GridConstant[TensorMap],
    args: Backward,
    split: Triples | None,
) -> None:
    if cutlass.const_expr(config.deep):
        args = args.sliced(cluster.rank() * config.head_dim, ELEMENT_BYTES)
    warp, loop = cute.arch.make_warp_uniform(cute.arch.warp_idx()), Loop.of(config, gradients, args)
    if warp == 0:
        with cute.arch.elect_one():
            loop.initialize()
    cute.arch.mbarrier_init_fence()
    cluster.meet() if cutlass.const_expr(config.deep) else cute.arch.sync_threads()
    follow_previous_kernel(config.arch)
    if warp < WARPS_PER_GROUP:
        cute.arch.setmaxregister_decrease(GENERAL_REGISTERS[0])
        if warp == 0:
            with cute.arch.elect_one():
                maps = (first_owned, second_owned, first_streamed, second_streamed)
                loop.run(partial(loop.produce, maps, split))
        if cutlass.const_expr(gradients != "q"):
            if warp == 1:
                loop.run(loop.load_row_stats)
    else:
        cute.arch.setmaxregister_increase(GENERAL_REGISTERS[1])
        loop.run(partial(loop.consume, warp - WARPS_PER_GROUP, loop.exchange(warp - WARPS_PER_GROUP)))


def start(config: Sm90Backward, gradients: str, args: Backward, split: Triples | None, stream: cuda.CUstream) -> None:
    maps = describe_all(args.as_loaded(split), gradients, _layouts(config, gradients))
    attention_backward(config, gradients, *maps, args, split).launch(
        grid=(Block.grid(args, gradients) * _slices(config, args), 1, 1),
        cluster=(_slices(config, args), 1, 1) if config.deep else None,
        block=((WARPGROUPS + 1) * cute.arch.THREADS_PER_WARPGROUP, 1, 1),
        smem=shared_total(config, _regions(config, gradients)),
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=True,
    )


@cute.jit
def launch(config: cutlass.Constexpr[Sm90Backward], args: Backward, stream: cuda.CUstream) -> None:
    for index in cutlass.range_constexpr(len(config.kernels)):
        start(config, config.kernels[index], args, None, stream)
