"""The instances of the wgmma kernel, and the choice among them."""

from __future__ import annotations

from typing import NamedTuple

from ..runtime.device import Gpu
from ..runtime.instances import WARPGROUP_ROWS
from ..runtime.tail import Cutter, Tail
from ..runtime.tiling import Schedule, Workload

# More than an exact tile's, because Q is quantized first.
OVERHEAD_KEYS = 320
IDLE_SAVING = 0.23


class Tiling(NamedTuple):
    values: str
    head_dim: int
    rows: int
    keys: int
    scores_per_us: float  # of one SM of an H100, on long sequences
    masked: bool = False  # then its tiles are those of the mask's lists, and are never cut

    @property
    def name(self) -> str:
        return f"sage_wgmma_{self.values}_d{self.head_dim}_{self.rows}x{self.keys}" + "_masked" * self.masked

    def microseconds(self, work: Workload, gpu: Gpu) -> float:
        scores = work.busiest_scores(gpu, self.rows, self.keys, OVERHEAD_KEYS)
        return scores * (1 if self.masked else self._cutter.time_share(work, gpu)) / self.scores_per_us

    def order(self, work: Workload, gpu: Gpu) -> tuple[Schedule, Tail]:
        schedule = work.schedule(gpu, self.rows, self.head_dim * (2 if self.values == "fp8" else 3))
        return (schedule, Tail(schedule.tiles)) if self.masked else self._cutter.cut(work, schedule, gpu)

    @property
    def _cutter(self) -> Cutter:
        return Cutter(self.rows // WARPGROUP_ROWS, IDLE_SAVING)


# As csrc/sage/attention_wgmma.cu lists them.
TILINGS = (
    Tiling("fp8", 64, 192, 128, 20600),
    Tiling("fp8", 128, 192, 128, 15400),
    Tiling("fp8", 128, 128, 128, 13800),
    Tiling("fp8", 64, 128, 128, 17000, masked=True),
    Tiling("fp8", 128, 128, 128, 13500, masked=True),
    Tiling("fp16", 64, 192, 128, 16200),
    Tiling("fp16", 128, 128, 128, 12000),
)


def choose_tiling(
    values: str, head_dim: int, work: Workload, gpu: Gpu, masked: bool = False
) -> tuple[Tiling, Schedule, Tail]:
    fitting = (x for x in TILINGS if (x.values, x.head_dim, x.masked) == (values, head_dim, masked))
    tiling = min(fitting, key=lambda tiling: tiling.microseconds(work, gpu))
    return tiling, *tiling.order(work, gpu)


def packed_tiling(head_dim: int) -> Tiling:
    """Choose the fastest on long sequences, since the host does not know the lengths."""
    return max((x for x in TILINGS if (x.values, x.head_dim) == ("fp8", head_dim)), key=lambda x: x.scores_per_us)
