"""Which kernels a float32 backward pass gets on Hopper: wgmma on triples, or mma.sync with large or small tiles."""

from __future__ import annotations

from functools import cache

from ...runtime.device import Gpu
from ...runtime.instances import (
    BACKWARD,
    TRIPLE_COLUMNS,
    BackwardInstance,
    Float32Backward,
    ShortBackward,
    TeamBackward,
)
from ...runtime.tiling import ceil_div, round_up
from .. import short
from ..call import Call
from .sizes import batch_size, mean_lengths, sweeps
from .triples import team_size

# Narrower rows would grow more than fourfold as triples.
MIN_TRIPLE_COLUMNS = 24
# Nanoseconds of an H100's SM for each score in each of the two kernels, by a tile's rows and the head size.
SCORE_NS = {
    16: {64: 1.25, 128: 4.8, 256: 10.9, 512: 41.0, 768: 78.0, 1024: 125.0, 1280: 183.0},
    64: {64: 1.05, 96: 2.25, 128: 2.95, 256: 7.1, 512: 22.0, 768: 48.0, 1024: 82.0, 1280: 122.0},
    128: {64: 0.42},
}
OVERHEAD_COLUMNS = {16: 18, 64: 12, 128: 52}
# A block of mma.sync is so much slower than its SM, which it cannot fill alone.
BLOCK_SLOWDOWNS = {16: 7.8, 64: 2.3, 128: 1.0}
# A team's block takes so long for a slice of S or dP, for a step of its gradients, and for a tile's start and end.
TEAM_SLICE_NS, TEAM_STEP_NS, TEAM_TILE_NS = 1150, 3000, 4000
# For each element of Q, K, V and grad_out.
SPLITTING_NS = 0.005


def fastest_float32(
    call: Call, large: BackwardInstance, takes_triples: bool, cuts: tuple[int, int], gpu: Gpu
) -> BackwardInstance:
    """`large` is the mma.sync instance with large tiles."""
    narrowest, widest = sorted((call.q.shape[-1], call.v.shape[-1]))
    takes_triples &= team_size(call) <= gpu.multiprocessors
    if takes_triples and call.strategy == "sm90":
        return _smallest(Float32Backward, widest)
    choices = [large]
    if min(mean_lengths(call)) <= 2 * short.LARGE_TILE:
        choices.append(_smallest(ShortBackward, widest))
    if takes_triples and narrowest >= MIN_TRIPLE_COLUMNS:
        choices.append(_smallest(Float32Backward, widest))
    return min(choices, key=lambda x: _nanoseconds(call, x, widest, cuts, gpu))


@cache
def _smallest(kind: type[BackwardInstance], widest: int) -> BackwardInstance:
    able = (x for x in BACKWARD if x.dtype == "float32" and isinstance(x, kind))
    return next(x for x in able if x.deep or x.head_dim >= widest)


def _nanoseconds(call: Call, instance: BackwardInstance, widest: int, cuts: tuple[int, int], gpu: Gpu) -> float:
    rows, step = instance.tile_rows, instance.step_keys
    if isinstance(instance, TeamBackward):
        time = sum(_team_nanoseconds(x, instance, team_size(call), gpu) for x in sweeps(call, step, cuts))
    else:
        score_ns = short.by_head_size(SCORE_NS[rows], widest)
        # A tile's slices run side by side.
        step_ns = BLOCK_SLOWDOWNS[rows] * rows * step * score_ns / ceil_div(widest, instance.head_dim)
        time = sum(x.time(rows, step, score_ns, gpu, step_ns, OVERHEAD_COLUMNS[rows]) for x in sweeps(call, step, cuts))
    if isinstance(instance, Float32Backward):
        rows_split = 2 * batch_size(call) * (call.queries * call.heads + call.capacity * call.k.shape[-2])
        time += rows_split * round_up(widest, TRIPLE_COLUMNS) * SPLITTING_NS
    return time


def _team_nanoseconds(sweep: short.Sweep, instance: TeamBackward, size: int, gpu: Gpu) -> float:
    """A round with few steps leaves some of the team idle while the others compute S and dP."""
    steps = ceil_div(round(sweep.visited(instance.tile_rows, instance.step_keys)), instance.step_keys)
    tile_ns = round_up(2 * steps, size) * TEAM_SLICE_NS + steps * TEAM_STEP_NS + TEAM_TILE_NS
    return ceil_div(sweep.tiles(instance.tile_rows), gpu.multiprocessors // size) * tile_ns
