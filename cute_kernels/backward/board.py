"""Where the blocks of a team (`sm90_teams.py`) leave their products for one another: in global memory, and so in L2.

Only the warps that have the same rows meet, at a counter. Their meetings use two sides of the board in turn. Whoever
writes to a side again has been at the meeting in between, to which nobody comes before having read that side.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..common.access import Reading, load_if, store
from ..common.counters import count_up, wait_for_count
from ..common.divisor import divide
from ..common.fragments import ROWS, WARP_ROWS, across_lanes, add, make_accumulator, select
from ..instances import TeamBackward

WARPS = TeamBackward.tile_rows // WARP_ROWS
STEP_ROWS = 64
FRAGMENT_BYTES = 4 * WARP_ROWS * STEP_ROWS
VECTOR_BYTES = 16


class Teams(NamedTuple):
    count: Int64
    size: Int64  # in blocks
    boards: Int64  # float32 (teams, warps, 2 sides, steps of a round, 2 products, a fragment)
    counters: Int64  # zeros, int32 (2 kernels, teams, warps)

    def own(self) -> Int32:
        return divide(cute.arch.block_idx()[0], Int32(self.size))

    def rank(self) -> Int32:
        return cute.arch.block_idx()[0] - self.own() * Int32(self.size)

    def own_step(self, product: Int32 | int, steps: Int32) -> Int32:
        """Say for which of a round's steps, if any, this block computes S or dP. A short round is spread out."""
        step = self.rank() - product * steps
        return select(step < 0, step + Int32(self.size), step)


@dataclass(frozen=True)
class Board:
    """Serves one warp."""

    teams: Teams
    warp: Int32
    counter: Int64
    meetings: cute.Tensor  # so far

    @staticmethod
    def of(teams: Teams, kernel: int, warp: Int32) -> "Board":
        meetings = cute.make_rmem_tensor(1, Int32)
        meetings.fill(0)
        index = (kernel * Int32(teams.count) + teams.own()) * WARPS + warp
        return Board(teams, warp, teams.counters + Int64(4 * index), meetings)

    def write(self, step: Int32, product: Int32, fragment: cute.Tensor) -> None:
        address = self._fragment(self.meetings[0] + 1, step, product)
        for first in range(0, cute.size(fragment), 4):
            store("global", address + 8 * first * VECTOR_BYTES, [fragment[first + each] for each in range(4)])

    def meet(self) -> None:
        """Wait until the whole team has written. Its fragments can be read until the next meeting."""
        self.meetings[0] += 1
        cute.arch.sync_warp()
        count_up(self.counter, cute.arch.lane_idx() == 0)
        wait_for_count(self.counter, self.meetings[0] * Int32(self.teams.size), pause=20)
        cute.arch.sync_warp()

    def read(self, step: Int32) -> list[cute.Tensor]:
        fragments = [make_accumulator(STEP_ROWS) for _ in range(2)]
        for product, fragment in enumerate(fragments):
            address = self._fragment(self.meetings[0], step, product)
            for first in range(0, cute.size(fragment), 4):
                values = load_if(True, address + 8 * first * VECTOR_BYTES, Float32(0.0), 4, Reading.FRESH)
                for index, value in enumerate(values, first):
                    fragment[index] = value
        return fragments

    @cute.jit
    def add_up(self, parts: list[Float32]) -> list[Float32]:
        """Sum a value of each row over the team. Like the parts, each sum is shared out among its row's four lanes."""
        address = self._fragment(self.meetings[0] + 1, self.teams.rank(), 0)
        store("global", address, [across_lanes(part, add) for part in parts])
        self.meet()
        upper, lower = Float32(0.0), Float32(0.0)
        for rank in cutlass.range(cute.arch.lane_idx() & 3, Int32(self.teams.size), 4, unroll=1):
            values = load_if(True, self._fragment(self.meetings[0], rank, 0), Float32(0.0), ROWS, Reading.FRESH)
            upper, lower = upper + values[0], lower + values[1]
        return [upper, lower]

    def _fragment(self, meeting: Int32, step: Int32, product: Int32 | int) -> Int64:
        """Locate this lane's first vector."""
        side = (self.teams.own() * WARPS + self.warp) * 2 + (meeting & 1)
        index = (side * Int32(self.teams.size) + step) * 2 + product
        return self.teams.boards + Int64(index * FRAGMENT_BYTES + cute.arch.lane_idx() * VECTOR_BYTES)
