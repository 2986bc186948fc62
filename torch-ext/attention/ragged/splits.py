"""How far a ragged call's keys are split, and how many of its blocks share an SM."""

from __future__ import annotations

from typing import NamedTuple

from .._gpu import Gpu
from .._instances import ForwardInstance
from .._tiling import ceil_div
from .choice import DECODE_TILE_ROWS, longest
from .problem import MAX_SPLITS, Problem

# So many blocks an SM keep the memory busy, and leave room for the merge to start under them.
ENOUGH_BLOCKS = 4
# The schedule's rounding may give this many splits for each that it aims at.
MOST_ROUNDING = 8 / 5
# Memory fills about so small a part of L2 while a schedule is made.
PREFETCH_SHARES = 6
EVICTING_L2S = 3
RESERVED_BYTES = 1024  # of shared memory, for each block


class Splits(NamedTuple):
    """Most of `Rule` in cute_kernels/ragged/schedule.py."""

    entries: int
    min_steps: int
    fewest: int
    most: int


def choose_splits(problem: Problem, instance: ForwardInstance, gpu: Gpu) -> Splits:
    """All split tiles should run at once."""
    slots = gpu.multiprocessors * _most_blocks(instance, gpu) // problem.k.shape[-2]
    entries, min_steps = max(int(slots / MOST_ROUNDING), 1), 2 if _decodes(instance) else 4
    if problem.num_splits:
        return Splits(entries, min_steps, problem.num_splits, problem.num_splits)
    steps = ceil_div(longest(problem)[1], instance.tile_keys)
    return Splits(entries, min_steps, 1, max(min((steps + min_steps // 2) // min_steps, slots, MAX_SPLITS), 1))


def even_splits(problem: Problem, instance: ForwardInstance, splits: Splits, gpu: Gpu) -> int:
    """For sequences that are all the longest."""
    queries, keys = longest(problem)
    slots = gpu.multiprocessors * min(_most_blocks(instance, gpu), ENOUGH_BLOCKS)
    fitting = max(min(slots // _even_tiles(problem, instance, queries), splits.most), 1)
    # Equal shares of whole steps may leave the last splits empty.
    steps = ceil_div(keys, instance.tile_keys)
    return max(ceil_div(steps, ceil_div(steps, fitting)), splits.fewest)


def claimed_bytes(problem: Problem, instance: ForwardInstance, gpu: Gpu) -> int:
    """The shared memory that makes a decode's waves of blocks alike: a small last one would leave the memory idle."""
    tiles = _even_tiles(problem, instance, 1 if problem.varlen else problem.queries) * max(problem.num_splits, 1)
    waves = ceil_div(tiles, _most_blocks(instance, gpu) * gpu.multiprocessors)
    if not _decodes(instance) or waves == 1:
        return 0
    return gpu.shared_bytes // ceil_div(tiles, waves * gpu.multiprocessors) - 2 * RESERVED_BYTES


def early_blocks(instance: ForwardInstance, gpu: Gpu) -> int:
    """How many of a decode's blocks prefetch a step's keys."""
    return gpu.l2_bytes // PREFETCH_SHARES // (4 * instance.tile_keys * instance.head_dim) * _decodes(instance)


def evicts_first(problem: Problem, gpu: Gpu) -> bool:
    """Such keys push nothing else out of L2, but come a few percent slower. So it pays only while they are few."""
    key_bytes = problem.k.shape[-2] * (problem.k.shape[-1] + problem.v.shape[-1]) * problem.k.dtype.itemsize
    return problem.sequences * longest(problem)[1] * key_bytes <= EVICTING_L2S * gpu.l2_bytes


def _decodes(instance: ForwardInstance) -> bool:
    return instance.tile_rows == DECODE_TILE_ROWS


def _even_tiles(problem: Problem, instance: ForwardInstance, queries: int) -> int:
    return problem.sequences * problem.k.shape[-2] * ceil_div(queries * problem.group, instance.tile_rows)


def _most_blocks(instance: ForwardInstance, gpu: Gpu) -> int:
    """On one SM."""
    if not _decodes(instance):
        return instance.blocks_per_sm
    rows = instance.tile_rows + 2 * instance.tile_keys
    return max(min(instance.blocks_per_sm, gpu.shared_bytes // (2 * rows * instance.head_dim + RESERVED_BYTES)), 1)
