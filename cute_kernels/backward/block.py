"""The backward pass is a kernel for Q's gradient, and then one for K's and V's. No sum crosses blocks.

Both are one loop. A block owns some rows of two tensors, and streams the other two:
    owns Q and grad_out, streams K and V     S = Q·Kᵀ     dP = grad_out·Vᵀ     grad_q += dS·K
    owns K and V, streams Q and grad_out     Sᵀ = K·Qᵀ    dPᵀ = V·grad_outᵀ    grad_k += dSᵀ·Q     grad_v += Pᵀ·grad_out
with P = exp(S - lse) and dS = P * (dP - delta). The second takes all query heads of its group in turn.

This module has what the two families share: all but the copies and the products.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common.access import Policy
from ..common.divisor import divide
from ..common.fragments import (
    ELEMENT_BYTES,
    ROWS,
    by_rows,
    column_offset,
    element_type,
    first_column,
    first_row,
    make_accumulator,
    select,
)
from ..common.output import PackedStore, normalize
from ..common.visibility import Visibility
from ..instances import BackwardInstance
from ..ragged.arguments import View
from .arguments import ROW_STATS_BYTES, Backward, RowStats, Run
from .row_stats import Query, read_row_stats, weight
from .scores import ScoreTile


class Step(NamedTuple):
    head: Int32  # of the streamed tensors
    row: Int32


class Steps(NamedTuple):
    count: Int32
    first: Step
    end_row: Int32

    def after(self, step: Step, rows: int) -> Step:
        last = step.row + rows == self.end_row
        return Step(step.head + Int32(last), select(last, self.first.row, step.row + rows))


class Tensors(NamedTuple):
    """Q and grad_out, or K and V."""

    views: tuple[View, View]
    run: Run


@dataclass(frozen=True)
class Block:
    config: BackwardInstance
    args: Backward
    gradients: str  # of which of "q", "k" and "v"
    sequence: Int32
    head: Int32  # of the gradients
    row: Int32
    queries: Run
    keys: Run

    @staticmethod
    def locate(config: BackwardInstance, args: Backward, gradients: str, tile_index: Int32) -> "Block":
        """Under a causal mask the last queries and the first keys take longest, so they go first."""
        side = args.keys
        if gradients == "q":
            side, tile_index = args.queries, Block.count(args, gradients) - 1 - tile_index
        head = divide(tile_index, Int32(side.slots))
        return Block.in_slot(config, args, gradients, head, tile_index - head * Int32(side.slots))

    @staticmethod
    def in_slot(config: BackwardInstance, args: Backward, gradients: str, head: Int32, slot: Int32) -> "Block":
        side = args.queries if gradients == "q" else args.keys
        sequence, tile = side.locate(slot, Int32(args.sequences), config.tile_rows)
        return Block.at(config, args, gradients, sequence, head, tile * config.tile_rows)

    @staticmethod
    def at(
        config: BackwardInstance, args: Backward, gradients: str, sequence: Int32, head: Int32, row: Int32
    ) -> "Block":
        return Block(config, args, gradients, sequence, head, row, args.queries.run(sequence), args.keys.run(sequence))

    @staticmethod
    def count(args: Backward, gradients: str) -> Int32:
        return Int32(
            args.queries.slots * args.heads if gradients == "q" else args.keys.slots * args.heads // args.group
        )

    @property
    def by_keys(self) -> bool:
        return self.gradients != "q"

    @property
    def step_rows(self) -> int:
        return self.config.step_rows(self.gradients)

    @property
    def owned(self) -> Tensors:
        return self._tensors(self.by_keys)

    @property
    def owned_head(self) -> Int32:
        return divide(self.head, Int32(self.args.parts)) if self.by_keys else self.head

    @property
    def streamed(self) -> Tensors:
        return self._tensors(not self.by_keys)

    @property
    def has_rows(self) -> Boolean:
        return (self.row >= 0) & (self.row < self.owned.run.length)

    @property
    def visibility(self) -> Visibility:
        return self.args.visibility(self.queries, self.keys, self.by_keys)

    def steps(self) -> Steps:
        first, end = self.visibility.tile_range(self.row, self.config.tile_rows, self.step_rows)
        group = Int32(self.args.group)
        head = self.head * group if self.by_keys else divide(self.head, group * Int32(self.args.parts))
        count = (end - first) * group if self.by_keys else end - first
        return Steps(count, Step(head, first * self.step_rows), end * self.step_rows)

    def stats_of(self, step: Step, index: Int32) -> tuple[Int64, Boolean]:
        """Return the address of a streamed query's `RowStats`, and whether it has any."""
        row = self.args.row_index(self.sequence, step.head, self.queries.first + step.row + index)
        return self.args.row_stats + ROW_STATS_BYTES * row, step.row + index < self.queries.length

    def _tensors(self, of_keys: bool) -> Tensors:
        args = self.args
        return Tensors((args.k, args.v), self.keys) if of_keys else Tensors((args.q, args.grad_out), self.queries)


@dataclass(frozen=True)
class Band:
    """A warp's 16 rows."""

    block: Block
    row: Int32
    sums: list[cute.Tensor]  # one for each of the block's gradients
    row_stats: list[RowStats]  # of its rows, if those are queries
    row_sums: cute.Tensor  # likewise: this thread's part of their weights

    @staticmethod
    def open(block: Block, row: Int32) -> "Band":
        config, row_sums = block.config, cute.make_rmem_tensor(ROWS, Float32)
        queries = [] if block.by_keys else _queries(block, row)
        row_stats = [query.open(element_type(config.dtype), config.head_dim) for query in queries]
        sums = [make_accumulator(config.head_dim) for _ in block.gradients]
        for each in (*sums, row_sums):
            each.fill(0.0)
        return Band(block, row, sums, row_stats, row_sums)

    @cute.jit
    def differentiate(self, step: Step, scores: cute.Tensor, grads: cute.Tensor, row_stats: Int32) -> None:
        """S and dP become P and dS. Streamed queries have their statistics at `row_stats`, and zeros past the end."""
        if cutlass.const_expr(not self.block.config.general):
            self._differentiate(step, by_rows(scores), by_rows(grads), row_stats, False)
        elif ScoreTile.has_options(self.block.args):
            self._differentiate(step, by_rows(scores), by_rows(grads), row_stats, True)
        else:
            self._differentiate(step, by_rows(scores), by_rows(grads), row_stats, False)

    def factors(self, scores: cute.Tensor, grads: cute.Tensor) -> list[tuple[cute.Tensor, cute.Tensor, int]]:
        """List each accumulator, its left operand, and the index of the streamed tensor that is its right one."""
        return [
            (acc, as_factor(self.block.config, scores if name == "v" else grads), int(name == "v"))
            for name, acc in zip(self.block.gradients, self.sums, strict=True)
        ]

    def store(self, policy: Policy = None) -> None:
        block, args, factors = self.block, self.block.args, [Float32(1.0)] * ROWS
        if not block.by_keys:
            queries = _queries(block, self.row)
            factors = [query.close(self.row_stats[row], self.row_sums[row]).factor for row, query in enumerate(queries)]
        for name, acc in zip(block.gradients, self.sums, strict=True):
            scaled = [factor * (args.dropout.keep_scale if name == "v" else args.scale) for factor in factors]
            packed = normalize(by_rows(acc), scaled, element_type(block.config.dtype))
            self._store_rows(packed, getattr(args, f"grad_{name}"), policy)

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
        block = self.block
        head, middle = step.head if block.by_keys else block.head, block.args.middle(block.queries, block.keys)
        tile = ScoreTile(block.args, block.by_keys, block.visibility, block.sequence, head, middle, self.row, step.row)
        if not options:
            tile.finish(scores, None)
            self._recompute_softmax(scores, grads, row_stats)
            return
        derivatives = by_rows(make_accumulator(block.step_rows))
        derivatives.fill(1.0)
        tile.finish(scores, derivatives)
        kept = tile.drop(grads)
        self._recompute_softmax(scores, grads, row_stats)
        if "v" in block.gradients:
            tile.drop_again(scores, kept)
        if "k" in block.gradients:
            tile.add_to_mask_gradient(grads)
        for index in range(cute.size(grads)):
            grads[index] *= derivatives[index]

    def _recompute_softmax(self, scores: cute.Tensor, grads: cute.Tensor, row_stats: Int32) -> None:
        by_keys, own = self.block.by_keys, row_stats + first_column() * ROW_STATS_BYTES
        for column in range(cute.size(scores, [1])):
            by_row = (
                [read_row_stats(own + column_offset(column) * ROW_STATS_BYTES)] * ROWS if by_keys else self.row_stats
            )
            for row, stats in enumerate(by_row):
                share = weight(scores[row, column], stats.origin)
                if by_keys:
                    share *= stats.factor
                else:
                    self.row_sums[row] += share
                scores[row, column], grads[row, column] = share, share * (grads[row, column] - stats.delta)


def as_factor(config: BackwardInstance, values: cute.Tensor) -> cute.Tensor:
    """P or dS, rounded for the next product."""
    return normalize(by_rows(values), [Float32(1.0)] * ROWS, element_type(config.dtype))


def _queries(block: Block, warp_row: Int32) -> list[Query]:
    rows, run = (warp_row + first_row() + 8 * row for row in range(ROWS)), block.queries
    return [Query(block.args, block.sequence, block.head, run.first + row, row < run.length) for row in rows]
