"""A warp's part of a backward `Block`: P and dS for each step, and the gradients at the end."""

import math
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common.access import Policy, View
from ..common.fragments import (
    ELEMENT_BYTES,
    ROWS,
    across_lanes,
    by_rows,
    column_offset,
    element_type,
    first_column,
    first_row,
    fold,
    make_accumulator,
    select,
)
from ..common.output import PackedStore, as_factor, normalize, store_float_row
from ..common.softmax import exp
from .arguments import ROW_STATS_BYTES, RowStats
from .block import Block, Step
from .row_stats import Query, read_row_stats, weight
from .scores import ScoreTile

# A row that finds its own origin starts at the lowest float32, since a mask can put all of its scores there.
LOWEST_ORIGIN = -(2 - 2**-23) * 2.0**127


@dataclass(frozen=True)
class Band:
    """A warp's 16 rows."""

    block: Block
    row: Int32
    sums: list[cute.Tensor]  # one for each of the block's gradients
    row_stats: list[RowStats]  # of its rows, if those are queries
    origins: cute.Tensor  # likewise: they stand for those of `row_stats`, and may move
    row_sums: cute.Tensor  # likewise: this thread's part of their weights
    buffer: Int32 | None  # for the mask's values

    @staticmethod
    def open(block: Block, row: Int32, buffer: Int32 | None = None, dots: list[Float32] | None = None) -> "Band":
        """`dots` are this lane's parts of out·grad_out for its queries, if those are known."""
        config, (origins, row_sums) = block.config, (cute.make_rmem_tensor(ROWS, Float32) for _ in range(2))
        queries = [] if block.by_keys else queries_of(block, row)
        row_stats = [
            query.open(element_type(config.dtype), config.head_dim, config.deep, dots[index] if dots else None)
            for index, query in enumerate(queries)
        ]
        sums = [make_accumulator(config.head_dim) for _ in block.gradients]
        for each in (*sums, row_sums):
            each.fill(0.0)
        band = Band(block, row, sums, row_stats, origins, row_sums, buffer if config.stages_mask else None)
        for index, (query, stats, moves) in enumerate(zip(queries, row_stats, band._moving_rows(), strict=False)):
            lowest = cute.arch.fmax(query.sink(), Float32(LOWEST_ORIGIN)) if config.general else stats.origin
            origins[index] = select(moves, lowest, stats.origin)
        return band

    def fetch(self, step: Step) -> None:
        """Start copying the mask's values for a step. Wait for the copies before `differentiate`."""
        self._tile(step).mask.fetch(step.row, step.mixed != 0)

    @cute.jit
    def differentiate(self, step: Step, scores: cute.Tensor, grads: cute.Tensor, row_stats: Int32) -> None:
        """S and dP become P and dS. Streamed queries have their statistics at `row_stats`, and zeros past the end."""
        if cutlass.const_expr(not self.block.config.general):
            self._differentiate(step, by_rows(scores), by_rows(grads), row_stats, False)
        elif ScoreTile.has_options(self.block.args) | ((step.mixed != 0) & self.block.args.mask.has_values):
            self._differentiate(step, by_rows(scores), by_rows(grads), row_stats, True)
        else:
            self._differentiate(step, by_rows(scores), by_rows(grads), row_stats, False)

    def factors(self, scores: cute.Tensor, grads: cute.Tensor) -> list[tuple[cute.Tensor, cute.Tensor, int]]:
        """List each accumulator, its left operand, and the index of the streamed tensor that is its right one."""
        return [
            (acc, as_factor(self.block.config.dtype, scores if name == "v" else grads), int(name == "v"))
            for name, acc in zip(self.block.gradients, self.sums, strict=True)
        ]

    def store(self, policy: Policy = None) -> None:
        block, args, factors = self.block, self.block.args, [Float32(1.0)] * ROWS
        if not block.by_keys:
            queries = queries_of(block, self.row)
            row_stats = self._moved_stats()
            factors = [query.close(row_stats[row], self.row_sums[row]).factor for row, query in enumerate(queries)]
        for name, acc in zip(block.gradients, self.sums, strict=True):
            scaled = [factor * (args.dropout.keep_scale if name == "v" else args.scale) for factor in factors]
            view = getattr(args, f"grad_{name}")
            if block.config.dtype == "float32":
                self._store_floats(by_rows(acc), scaled, view)
            else:
                self._store_rows(normalize(by_rows(acc), scaled, element_type(block.config.dtype)), view, policy)

    def _store_floats(self, sums: cute.Tensor, factors: list[Float32], view: View) -> None:
        block, run = self.block, self.block.owned.run
        for row, factor in enumerate(factors):
            index = self.row + first_row() + 8 * row
            address = view.rows().at(block.sequence, run.first + index, block.head, 4) + Int64(4 * first_column())
            limit = select(index < run.length, Int32(view.columns) - first_column(), Int32(0))
            store_float_row(sums, row, factor, address, limit)

    def _store_rows(self, packed: cute.Tensor, view: View, policy: Policy) -> None:
        block, run, lane = self.block, self.block.owned.run, PackedStore.of_lane()
        for row in range(ROWS):
            index = self.row + first_row() + 8 * row
            address = view.rows().at(block.sequence, run.first + index, block.head, ELEMENT_BYTES)
            limit = select(index < run.length, Int32(view.columns) - lane.column, Int32(0))
            lane.store_row(packed, row, address + Int64(lane.column * ELEMENT_BYTES), limit, policy)

    def _differentiate(
        self, step: Step, scores: cute.Tensor, grads: cute.Tensor, row_stats: Int32, options: bool
    ) -> None:
        block, tile = self.block, self._tile(step)
        if not options:
            tile.finish(scores, step.mixed != 0, None)
            if block.config.dtype == "float32" and not block.by_keys:
                self._move_origins(scores, self._moving_rows())
            self._recompute_softmax(scores, grads, row_stats)
            return
        derivatives = by_rows(make_accumulator(block.step_rows))
        derivatives.fill(1.0)
        tile.finish(scores, step.mixed != 0, derivatives)
        if block.config.dtype == "float32" and not block.by_keys:
            self._move_origins(scores, self._moving_rows())
        elif not block.by_keys:
            self._follow_shifted_rows(scores, step)
        kept = tile.drop(grads)
        self._recompute_softmax(scores, grads, row_stats)
        if "v" in block.gradients:
            tile.drop_again(scores, kept)
        for index in range(cute.size(grads)):
            grads[index] *= derivatives[index]

    def _tile(self, step: Step) -> ScoreTile:
        block = self.block
        head, middle = step.head if block.by_keys else block.head, block.args.middle(block.queries, block.keys)
        place = (block.sequence, head, middle, self.row, step.row)
        others = (block.step_rows, self.buffer, block.config.family == "sm90")
        return ScoreTile(block.args, block.by_keys, block.visibility, *place, *others)

    def _moving_rows(self) -> list[Boolean]:
        """Say which queries find their own origin, since the lse will not do.

        It has no bits left for a shifted row. In float32 the forward pass rounds the scores in another way.
        """
        block, rows = self.block, [self.row + first_row() + 8 * row for row in range(ROWS)]
        if block.by_keys or not block.config.general:
            return [Boolean(False)] * ROWS
        if block.config.dtype == "float32":
            return [(block.args.partial == 0) & (stats.origin != math.inf) for stats in self.row_stats]
        return [block.args.mask.shift(block.sequence, block.head, row) != 0.0 for row in rows]

    def _moved_stats(self) -> list[RowStats]:
        return [stats._replace(origin=self.origins[row]) for row, stats in enumerate(self.row_stats)]

    @cute.jit
    def _follow_shifted_rows(self, scores: cute.Tensor, step: Step) -> None:
        if (step.mixed != 0) & self.block.args.mask.has_values:
            upper, lower = self._moving_rows()
            if cute.arch.vote_any_sync(upper | lower):
                self._move_origins(scores, [upper, lower])

    def _move_origins(self, scores: cute.Tensor, moving: list[Boolean]) -> None:
        """Run a step of the online softmax."""
        sums = by_rows(self.sums[0])
        for row, moves in enumerate(moving):
            highest = fold([scores[row, column] for column in range(cute.size(scores, [1]))], cute.arch.fmax)
            origin = cute.arch.fmax(across_lanes(highest, cute.arch.fmax), self.origins[row])
            decay = select(moves, exp(self.origins[row] - origin), Float32(1.0))
            self.origins[row] = select(moves, origin, self.origins[row])
            self.row_sums[row] *= decay
            for column in range(cute.size(sums, [1])):
                sums[row, column] *= decay

    def _recompute_softmax(self, scores: cute.Tensor, grads: cute.Tensor, row_stats: Int32) -> None:
        by_keys, own = self.block.by_keys, row_stats + first_column() * ROW_STATS_BYTES
        for column in range(cute.size(scores, [1])):
            by_row = (
                [read_row_stats(own + column_offset(column) * ROW_STATS_BYTES)] * ROWS
                if by_keys
                else self._moved_stats()
            )
            for row, stats in enumerate(by_row):
                share = weight(scores[row, column], stats.origin)
                if by_keys:
                    share *= stats.factor
                else:
                    self.row_sums[row] += share
                scores[row, column], grads[row, column] = share, share * (grads[row, column] - stats.delta)


def queries_of(block: Block, warp_row: Int32) -> list[Query]:
    rows, run = (warp_row + first_row() + 8 * row for row in range(ROWS)), block.queries
    return [Query(block.args, block.sequence, block.head, run.first + row, row < run.length) for row in rows]
