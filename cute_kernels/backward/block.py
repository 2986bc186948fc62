"""The backward pass is a kernel for Q's gradient, and then one for K's and V's. No sum crosses blocks.

Both are one loop. A block owns some rows of two tensors, and streams the other two:
    owns Q and grad_out, streams K and V     S = Q·Kᵀ     dP = grad_out·Vᵀ     grad_q += dS·K
    owns K and V, streams Q and grad_out     Sᵀ = K·Qᵀ    dPᵀ = V·grad_outᵀ    grad_k += dSᵀ·Q     grad_v += Pᵀ·grad_out
with P = exp(S - lse) and dS = P * (dP - delta). The second takes all query heads of its group in turn.

This module and `band.py` have what the two families share: all but the copies and the products.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from ..common.access import View, load_if
from ..common.divisor import divide
from ..common.fragments import select
from ..common.visibility import Visibility
from ..instances import BackwardInstance
from .arguments import ROW_STATS_BYTES, Backward, Run


class Place(NamedTuple):
    head: Int32
    row: Int32


class Step(NamedTuple):
    head: Int32  # of the streamed tensors
    row: Int32
    mixed: Int32  # 1 if the mask must be applied


@dataclass(frozen=True)
class Steps:
    """A block's steps follow a mask's list, or else take all rows of each head in turn. A list may be empty."""

    count: Int32
    unlisted: Step  # the first
    end_row: Int32
    rows: int  # of a step
    listed: Int64 | None = None  # the list's address, or 0; None if the kernel takes no mask
    member_shift: Int32 | None = None
    mixed: Int32 | None = None  # 1 if there is a mask, but no list

    def first(self) -> Step:
        return self._listed_or(self.unlisted, Int32(0))

    def after(self, step: Step, index: Int32) -> Step:
        """`step` is the `index`-th."""
        last = step.row + self.rows == self.end_row
        following = Step(step.head + Int32(last), select(last, self.unlisted.row, step.row + self.rows), Int32(0))
        return self._listed_or(following, index + 1)

    def at(self, index: Int32) -> Step:
        each_head = cutlass.max(divide(self.end_row - self.unlisted.row, self.rows), 1)
        heads = divide(index, each_head)
        row = self.unlisted.row + (index - heads * each_head) * self.rows
        return self._listed_or(Step(self.unlisted.head + heads, row, Int32(0)), index)

    def _listed_or(self, step: Step, index: Int32) -> Step:
        if self.listed is None:
            return step
        otherwise = Int32(0) if self.mixed is None else select(index < self.count, self.mixed, Int32(0))
        entry = load_if((self.listed != 0) & (index < self.count), self.listed + 4 * Int64(index + 1), otherwise)[0]
        member = entry >> self.member_shift
        head, row = self.unlisted.head + member, ((entry - (member << self.member_shift)) >> 1) * self.rows
        return Step(select(self.listed != 0, head, step.head), select(self.listed != 0, row, step.row), entry & 1)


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
    def part_and_share(config: BackwardInstance, args: Backward, head: Int32) -> tuple[Int32, Int32 | None]:
        """A share may have no steps, which only a kernel for masks can do with."""
        return args.shares.split(head) if config.masked else (head, None)

    @staticmethod
    def count(args: Backward, gradients: str) -> Int32:
        if gradients == "q":
            return Int32(args.queries.slots * args.heads)
        return Int32(args.keys.slots * args.heads // args.group * args.shares.value)

    @staticmethod
    def grid(args: Backward, gradients: str) -> Int32:
        side = args.queries if gradients == "q" else args.keys
        return cutlass.min(Block.count(args, gradients), Int32(side.most_blocks))

    @staticmethod
    def own_indices(args: Backward, gradients: str, slices: Int32 | int = 1) -> tuple[Int32, Int32, Int32]:
        """Return the range of this block's tile indices. So many blocks in a row take the slices of one tile."""
        count = select((args.large_lse == 0) | args.has_large_lse(), Block.count(args, gradients), Int32(0))
        return divide(cute.arch.block_idx()[0], slices), count, divide(cute.arch.grid_dim()[0], slices)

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
    def part(self) -> Int32:
        """A query's head counts as one."""
        return Block.part_and_share(self.config, self.args, self.head)[0] if self.by_keys else self.head

    @property
    def owned_head(self) -> Int32:
        return divide(self.part, Int32(self.args.parts)) if self.by_keys else self.head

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
        if self.by_keys and self.config.masked:
            skipped, own = self._share_of(end - first)
            first, end = first + skipped, first + skipped + own
        group = Int32(self.args.group)
        head = self.part * group if self.by_keys else divide(self.head, group * Int32(self.args.parts))
        count = (end - first) * group if self.by_keys else end - first
        steps = Steps(count, Step(head, first * self.step_rows, Int32(0)), end * self.step_rows, self.step_rows)
        if not self.config.masked:
            return steps
        lists = {"q": self.args.query_lists, "v": self.args.value_lists}.get(self.gradients, self.args.key_lists)
        address = lists.of(self.sequence, self.part, divide(self.row, self.config.tile_rows))
        count = load_if(lists.address != 0, address, steps.count)[0]
        if self.by_keys:
            skipped, own = self._share_of(count)
            address, count = (
                select(lists.address != 0, address + 4 * Int64(skipped), address),
                select(lists.address != 0, own, count),
            )
        mixed = Int32(self.args.mask.has_values & (lists.address == 0)) if self.config.general else None
        return replace(steps, count=count, listed=address, member_shift=Int32(lists.member_shift), mixed=mixed)

    def stats_of(self, step: Step, index: Int32) -> tuple[Int64, Boolean]:
        """Return the address of a streamed query's `RowStats`, and whether it has any."""
        row = self.args.row_index(self.sequence, step.head, self.queries.first + step.row + index)
        return self.args.row_stats + ROW_STATS_BYTES * row, step.row + index < self.queries.length

    def _share_of(self, count: Int32) -> tuple[Int32, Int32]:
        """Return how many of so many steps go to the earlier shares, and how many to this one."""
        (each, rest), (_, share) = self.args.shares.split(count), self.args.shares.split(self.head)
        return each * share + cutlass.min(share, rest), each + Int32(share < rest)

    def _tensors(self, of_keys: bool) -> Tensors:
        args = self.args
        return Tensors((args.k, args.v), self.keys) if of_keys else Tensors((args.q, args.grad_out), self.queries)
