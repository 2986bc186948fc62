"""The float32 backward pass on wgmma, for heads of more than 64 columns. `block.py` has the arithmetic.

A block has room for the triples (`sm90/triples.py`) of only 64 columns. So a tile has a team, with a block for each
such slice, which takes as many steps in a round as it has blocks:
    1. Each block computes S and dP of one step, over all columns, and leaves them on the team's `Board`.
    2. Each block reads those of all the steps, and adds to its own slice of the gradients.
No product is repeated, and a block's work in a step does not grow with the team, as it would in a cluster's exchange.

Warps
    Warpgroup 0 gives up its registers. Its first warp loads the tiles by TMA, and its second the `RowStats`.
    Warpgroups 1 and 2 compute 64 rows each.

Shared memory
    stages of three tiles | stages of the queries' `RowStats` | barriers
    A stage holds a slice of each warpgroup's owned rows and of the streamed ones, or else of both streamed tensors.

Barriers: a `Pipeline` for each kind of stage.

The launch is cooperative, so all the blocks that wait for one another run at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import GridConstant, Int32, Uint32
from cutlass.experimental.cuda import TensorMap

from ..common.access import follow_previous_kernel
from ..common.divisor import divide_up
from ..common.fragments import WARP_ROWS, make_accumulator, select
from ..common.tiles import Shared, TileLayout, shared_base, shared_total
from ..instances import TRIPLE, TRIPLE_COLUMNS, WARPGROUP_ROWS, TeamBackward
from ..sm90 import tma, triples, wgmma
from ..sm90.forward import GENERAL_REGISTERS
from ..sm90.forward_memory import WARPS_PER_GROUP
from ..sm90.pipeline import Pipeline
from .arguments import ROW_STATS_BYTES, Backward, Triples
from .band import Band, queries_of
from .block import Block, Place, Step, Tensors
from .board import WARPS, Board, Teams
from .copies import Maps, box_of, copy_row_stats, describe_all

WARPGROUPS = WARPS // WARPS_PER_GROUP
STAGES, STAGE_TILES = 3, WARPGROUPS + 1
TILES = TileLayout(cutlass.BFloat16, WARPGROUP_ROWS, TRIPLE * TRIPLE_COLUMNS, STAGES * STAGE_TILES)
STEP_STATS_BYTES = TILES.rows * ROW_STATS_BYTES
REGIONS = [TILES.bytes, STAGES * STEP_STATS_BYTES, Pipeline.bytes(STAGES), Pipeline.bytes(STAGES)]

Role = Callable[[Block, Uint32, Uint32], tuple[Uint32, Uint32]]


@dataclass(frozen=True)
class Loop:
    config: TeamBackward
    gradients: str
    args: Backward
    teams: Teams
    tiles: Shared
    row_stats: Int32
    pipeline: Pipeline
    stats_pipeline: Pipeline

    @staticmethod
    def of(config: TeamBackward, gradients: str, args: Backward, teams: Teams) -> "Loop":
        tiles, row_stats, *barriers = accumulate(REGIONS[:-1], initial=shared_base())
        pipelines = (Pipeline(address, STAGES) for address in barriers)
        return Loop(config, gradients, args, teams, Shared(TILES, tiles), row_stats, *pipelines)

    @cute.jit
    def run(self, role: cutlass.Constexpr[Role]) -> None:
        """A role takes a block and the uses of both pipelines so far, and returns the next ones."""
        count, teams, team = Block.count(self.args, self.gradients), Int32(self.teams.count), self.teams.own()
        use, stats_use = Uint32(0), Uint32(0)
        for turn in cutlass.range(divide_up(count, teams), unroll=1):
            # Dealing the tiles back and forth evens out a causal mask.
            tile_index = turn * teams + select((turn & 1) == 0, team, teams - 1 - team)
            if tile_index < count:
                block = Block.locate(self.config, self.args, self.gradients, tile_index)
                if block.has_rows:
                    use, stats_use = role(block, use, stats_use)

    @cute.jit
    def produce(
        self, maps: Maps, split: Triples, block: Block, use: Uint32, stats_use: Uint32
    ) -> tuple[Uint32, Uint32]:
        block = replace(block, args=block.args.as_loaded(split))
        steps, size = block.steps(), Int32(self.teams.size)
        for first in cutlass.range(0, steps.count, size, unroll=1):
            count = cutlass.min(steps.count - first, size)
            for product in cutlass.range_constexpr(2):
                own = self.teams.own_step(product, count)
                step = steps.at(first + own)
                for part in cutlass.range(select(own < count, self._slices(product), Int32(0)), unroll=1):
                    self._load_factors(maps, block, product, step, part, use)
                    use += 1
            for index in cutlass.range(first, first + count, unroll=1):
                self._load_streamed(maps, block, steps.at(index), use)
                use += 1
        return use, stats_use

    @cute.jit
    def load_row_stats(self, block: Block, use: Uint32, stats_use: Uint32) -> tuple[Uint32, Uint32]:
        steps = block.steps()
        for index in cutlass.range(steps.count, unroll=1):
            self.stats_pipeline.wait_empty(stats_use)
            copy_row_stats(block, steps.at(index), 0, self._row_stats(stats_use))
            cute.arch.sync_warp()
            with cute.arch.elect_one():
                self.stats_pipeline.publish(stats_use)
            stats_use += 1
        return use, stats_use

    @cute.jit
    def consume(self, board: Board, block: Block, use: Uint32, stats_use: Uint32) -> tuple[Uint32, Uint32]:
        steps, size = block.steps(), Int32(self.teams.size)
        band = self._open_band(board, block)
        for first in cutlass.range(0, steps.count, size, unroll=1):
            count = cutlass.min(steps.count - first, size)
            for product in cutlass.range(2, unroll=1):
                own = self.teams.own_step(product, count)
                if own < count:
                    board.write(own, product, self._multiply(self._slices(product), board.warp >> 2, use))
                    use += Uint32(self._slices(product))
            board.meet()
            for index in cutlass.range(count, unroll=1):
                self._add_step(band, steps.at(first + index), board.read(index), use, stats_use)
                use, stats_use = use + 1, stats_use + 1
        band.store()
        return use, stats_use

    def _slices(self, product: Int32 | int) -> Int32:
        """S is product 0, and dP is product 1."""
        return divide_up(Int32(select(Int32(product) == 0, self.args.q.columns, self.args.v.columns)), TRIPLE_COLUMNS)

    def _tile(self, use: Uint32, place: Int32 | int) -> Int32:
        return self.pipeline.stage(use) * STAGE_TILES + place

    def _row_stats(self, use: Uint32) -> Int32:
        return self.row_stats + self.stats_pipeline.stage(use) * STEP_STATS_BYTES

    def _load_factors(self, maps: Maps, block: Block, product: int, step: Step, part: Int32, use: Uint32) -> None:
        owned = [Place(block.owned_head, block.row + index * WARPGROUP_ROWS) for index in range(WARPGROUPS)]
        sources = [(maps[product], block.owned, product, place) for place in owned]
        self._load(block, [*sources, (maps[2 + product], block.streamed, product, step)], part, use)

    def _load_streamed(self, maps: Maps, block: Block, step: Step, use: Uint32) -> None:
        sources = [(maps[2 + index], block.streamed, index, step) for index in range(len(self.gradients))]
        self._load(block, sources, self.teams.rank(), use)

    def _load(
        self, block: Block, sources: Sequence[tuple[TensorMap, Tensors, int, Place | Step]], part: Int32, use: Uint32
    ) -> None:
        self.pipeline.wait_empty(use)
        self.pipeline.expect(use, len(sources) * TILES.stage_bytes)
        for place, (source, tensors, index, step) in enumerate(sources):
            at, target = (
                box_of(block, tensors, index, step, self.tiles),
                self.tiles.in_stage(self._tile(use, place)).address,
            )
            tma.load(source, TILES, at, target, self.pipeline.full(use), first_column=part * TILES.columns)

    def _open_band(self, board: Board, block: Block) -> Band:
        row, first = block.row + board.warp * WARP_ROWS, self.teams.rank() * TRIPLE_COLUMNS
        if block.by_keys:
            return Band.open(block, row)
        dots = [query.dot(cutlass.Float32, TRIPLE_COLUMNS, first) for query in queries_of(block, row)]
        return Band.open(block, row, dots=board.add_up(dots))

    @cute.jit
    def _multiply(self, slices: Int32, warpgroup: Int32, first_use: Uint32) -> cute.Tensor:
        total = make_accumulator(TILES.rows)
        total.fill(0.0)
        for index in cutlass.range(slices, unroll=1):
            use, part = first_use + Uint32(index), make_accumulator(TILES.rows)
            self.pipeline.wait_full(use)
            places = (self._tile(use, warpgroup), self._tile(use, WARPGROUPS))
            triples.start_gemm(part, self.tiles, self.tiles, *places, swapped=self.gradients != "q")
            wgmma.wait_for_gemms()
            self.pipeline.release(use)
            total.store(total.load() + part.load())
        return total

    def _add_step(self, band: Band, step: Step, products: list[cute.Tensor], use: Uint32, stats_use: Uint32) -> None:
        if band.block.by_keys:
            self.stats_pipeline.wait_full(stats_use)
        band.differentiate(step, *products, self._row_stats(stats_use))
        self.pipeline.wait_full(use)
        for sums, left, right in band.factors(*products):
            triples.add_gemm_of_fragment(sums, left, self.tiles, self._tile(use, right))
        self.pipeline.release(use)
        if band.block.by_keys:
            self.stats_pipeline.release(stats_use)


@cute.kernel
def attention_backward_in_teams(
    config: cutlass.Constexpr[TeamBackward],
    gradients: cutlass.Constexpr[str],
    first_owned: GridConstant[TensorMap],
    second_owned: GridConstant[TensorMap],
    first_streamed: GridConstant[TensorMap],
    second_streamed: GridConstant[TensorMap],
    args: Backward,
    split: Triples,
    teams: Teams,
) -> None:
    args = args.sliced(teams.rank() * TRIPLE_COLUMNS, 4)
    warp, loop = cute.arch.make_warp_uniform(cute.arch.warp_idx()), Loop.of(config, gradients, args, teams)
    if warp == 0:
        with cute.arch.elect_one():
            loop.pipeline.initialize(WARPS)
            loop.stats_pipeline.initialize(WARPS)
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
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
        loop.run(partial(loop.consume, Board.of(teams, config.kernels.index(gradients), warp - WARPS_PER_GROUP)))


def _start(
    config: TeamBackward, gradients: str, args: Backward, split: Triples, teams: Teams, stream: cuda.CUstream
) -> None:
    maps = describe_all(args.as_loaded(split), gradients, [TILES] * 4)
    attention_backward_in_teams(config, gradients, *maps, args, split, teams).launch(
        grid=(Int32(teams.count * teams.size), 1, 1),
        block=((WARPGROUPS + 1) * cute.arch.THREADS_PER_WARPGROUP, 1, 1),
        smem=shared_total(config, REGIONS),
        min_blocks_per_mp=1,
        stream=stream,
        cooperative=True,
    )


@cute.jit
def launch(
    config: cutlass.Constexpr[TeamBackward], triples: Triples, teams: Teams, args: Backward, stream: cuda.CUstream
) -> None:
    for index in cutlass.range_constexpr(len(config.kernels)):
        _start(config, config.kernels[index], args, triples, teams, stream)
