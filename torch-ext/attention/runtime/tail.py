"""Cutting the tiles of a persistent kernel's last round by rows, so that it occupies more SMs."""

from __future__ import annotations

import math
from typing import NamedTuple

from .device import Gpu
from .instances import WARPGROUP_ROWS
from .tiling import Schedule, Workload, ceil_div


class Tail(NamedTuple):
    """Each tile after the first `whole` is cut into `pieces` of whole warpgroups; only the last may be smaller."""

    whole: int
    pieces: int = 1


class Cutter(NamedTuple):
    warpgroups: int  # of a whole tile
    idle_saving: float  # the share of a tile's time that each idle warpgroup saves

    def cut(self, work: Workload, schedule: Schedule, gpu: Gpu) -> tuple[Schedule, Tail]:
        tiles, sms = schedule.tiles, gpu.multiprocessors
        # Blocks that draw their tiles make use of the time that a head's short last tile saves.
        idle = schedule.row_tiles * self.warpgroups - ceil_div(work.queries, WARPGROUP_ROWS)
        left = math.ceil(tiles - work.batch_heads * idle * self.idle_saving * schedule.dynamic) % sms
        piece = ceil_div(self.warpgroups, sms // max(left, 1))
        # Causal tiles end with the shortest, which fill the gaps.
        if work.causal or left == 0 or piece == self.warpgroups or work.queries <= piece * WARPGROUP_ROWS:
            return schedule, Tail(tiles)
        pieces = ceil_div(self.warpgroups, piece)
        return schedule._replace(blocks=min(tiles + left * (pieces - 1), sms)), Tail(tiles - left, pieces)

    def time_share(self, work: Workload, gpu: Gpu) -> float:
        """Return what cutting leaves of a call's time."""
        schedule, tail = self.cut(work, work.schedule(gpu, self.warpgroups * WARPGROUP_ROWS, key_bytes=1), gpu)
        idle = self.warpgroups - ceil_div(self.warpgroups, tail.pieces)
        return 1 - idle * self.idle_saving / ceil_div(schedule.tiles, gpu.multiprocessors)
