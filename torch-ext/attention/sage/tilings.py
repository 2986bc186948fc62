"""The instances of the wgmma kernel, and the choice among them."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from .._gpu import Gpu
from .._instances import WARPGROUP_ROWS
from .._tiling import Schedule, Workload, ceil_div

# More than an exact tile's, because Q is quantized first.
OVERHEAD_KEYS = 320
# The share of a tile's time that each idle consumer saves.
IDLE_SAVING = 0.23


class Tail(NamedTuple):
    """Each tile after the first `whole` is cut into `pieces` of rows, so that the last round occupies more SMs."""

    whole: int
    pieces: int = 1


class Tiling(NamedTuple):
    values: str
    head_dim: int
    rows: int
    keys: int
    scores_per_us: float  # of one SM of an H100, on long sequences

    @property
    def name(self) -> str:
        return f"sage_wgmma_{self.values}_d{self.head_dim}_{self.rows}x{self.keys}"

    def microseconds(self, work: Workload, gpu: Gpu) -> float:
        scores = work.busiest_scores(gpu, self.rows, self.keys, OVERHEAD_KEYS)
        schedule, tail = self.order(work, gpu)
        last_round = self._share(ceil_div(self.rows, tail.pieces))
        return scores * (1 - (1 - last_round) / ceil_div(schedule.tiles, gpu.multiprocessors)) / self.scores_per_us

    def order(self, work: Workload, gpu: Gpu) -> tuple[Schedule, Tail]:
        schedule = work.schedule(gpu, self.rows, self.head_dim * (2 if self.values == "fp8" else 3))
        tiles, sms = schedule.tiles, gpu.multiprocessors
        # Blocks that draw their tiles make use of the time that a head's short last tile saves.
        saved = work.slices * (1 - self._share((work.queries - 1) % self.rows + 1)) if schedule.dynamic else 0
        left = math.ceil(tiles - saved) % sms
        pieces = min(sms // max(left, 1), ceil_div(min(self.rows, work.queries), WARPGROUP_ROWS))
        # Causal tiles end with the shortest, which fill the gaps.
        if work.causal or left == 0 or pieces == 1:
            return schedule, Tail(tiles)
        return schedule._replace(blocks=min(tiles + left * (pieces - 1), sms)), Tail(tiles - left, pieces)

    def _share(self, rows: int) -> float:
        """The time of a tile that has so many rows, over a full one's."""
        return 1 - IDLE_SAVING * ((self.rows - rows) // WARPGROUP_ROWS)


# As csrc/sage/attention_wgmma.cu lists them.
TILINGS = (
    Tiling("fp8", 64, 192, 128, 20600),
    Tiling("fp8", 128, 192, 128, 15400),
    Tiling("fp8", 128, 128, 128, 13800),
    Tiling("fp16", 64, 192, 128, 16200),
    Tiling("fp16", 128, 128, 128, 12000),
)


@lru_cache(maxsize=4096)
def choose_tiling(values: str, head_dim: int, work: Workload, gpu: Gpu) -> tuple[Tiling, Schedule, Tail]:
    fitting = (tiling for tiling in TILINGS if (tiling.values, tiling.head_dim) == (values, head_dim))
    tiling = min(fitting, key=lambda tiling: tiling.microseconds(work, gpu))
    return tiling, *tiling.order(work, gpu)
