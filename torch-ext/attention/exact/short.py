"""What short sequences cost in each kernel, and so when small tiles on mma.sync beat large ones.

Times are nanoseconds of an H100's SM, fitted to batches of 4 to 512 tokens. They leave out the time that memory takes,
which is the same for all.
"""

from __future__ import annotations

from typing import NamedTuple

from ..runtime.device import Gpu
from ..runtime.tiling import ceil_div, round_up

LARGE_TILE = 128  # rows
# A tile's start and end cost as much as so many columns of scores.
OVERHEAD_COLUMNS = 56
# A block takes so long for a step, however idle its SM is: forward, and backward by a tile's rows.
STEP_NS, BACKWARD_STEP_NS = 1100, {16: 1100, 64: 2000, 128: 2000}
# For each score, by a tile's rows and the head size.
FORWARD_NS = {
    16: {32: 0.17, 64: 0.26, 128: 0.44, 256: 0.55},
    32: {32: 0.12, 64: 0.175},
    64: {32: 0.1, 64: 0.15, 128: 0.25, 256: 0.5},
}
# The same for each of the two deterministic backward kernels.
BACKWARD_NS = {16: {32: 0.23, 64: 0.29, 128: 0.56}, 64: {32: 0.145, 64: 0.24, 128: 0.42}}
# The same for Hopper's tiles of 128 rows, by head size: forward without options and with some, and backward.
HOPPER_FORWARD_NS = {64: 0.035, 96: 0.049, 128: 0.065, 192: 0.111, 256: 0.116}
HOPPER_OPTIONS_NS, HOPPER_BACKWARD_NS = {64: 0.055, 128: 0.08, 256: 0.12}, {64: 0.145, 128: 0.215}


class Sweep(NamedTuple):
    """Describes a kernel's work: tiles of rows, each of which steps through all columns."""

    batch_heads: int
    rows: int
    columns: int
    longest: int  # The most columns that one tile has.
    diagonals: int = 0  # Under a causal mask, one for each head whose columns a tile takes.

    def tiles(self, tile_rows: int) -> int:
        return self.batch_heads * ceil_div(self.rows, tile_rows)

    def visited(self, tile_rows: int, step: int) -> float:
        """Count the columns that an average tile steps through."""
        skipped = self.diagonals * max(min(self.rows, self.columns / max(self.diagonals, 1)) - tile_rows, 0) / 2
        return round_up(self.columns, step) - skipped

    def time(
        self,
        tile_rows: int,
        step: int,
        score_ns: float,
        gpu: Gpu,
        step_ns: float = STEP_NS,
        overhead: int = OVERHEAD_COLUMNS,
    ) -> float:
        scores = tile_rows * (self.visited(tile_rows, step) + overhead)
        rounds = ceil_div(self.tiles(tile_rows), gpu.multiprocessors)
        return max(rounds * scores * score_ns, ceil_div(self.longest, step) * step_ns)


def by_head_size(table: dict[int, float], head_dim: int) -> float:
    return table[min(size for size in table if size >= head_dim)]
