"""Which built instance serves a dense call, and into how many splits its keys go."""

from __future__ import annotations

import math
from functools import cache

from ...runtime.device import Gpu
from ...runtime.instances import (
    ARCHS,
    BIASED,
    FORWARD,
    GENERAL,
    MAX_CLUSTER,
    PLAIN,
    SHORT_FORWARD,
    SLICE_COLUMNS,
    SPARSE,
    WARPGROUP_ROWS,
    WINDOWED,
    Float32Forward,
    ForwardInstance,
    Sm90Forward,
)
from ...runtime.operand import dtype_name
from ...runtime.tail import Cutter
from ...runtime.tiling import MAX_COUNT, Workload, ceil_div
from .. import short
from ..call import Call
from ..masks.plan import is_tma_bias

# What float32 calls cost on an H100: a block's start and end, in keys; a further launch; and moving a byte.
BLOCK_OVERHEAD_KEYS, LAUNCH_NS, BYTE_NS = 48, 2500, 1 / 2500
# A block that has its SM to itself leaves it idle while its Q arrives.
START_NS = 1500
# Splits stop at this many rounds of blocks, which bounds their memory.
MAX_SPLIT_ROUNDS = 3
# Rounding errors grow with the steps that one block sums, so longer sums are split even on a full GPU.
ACCURATE_STEPS, MAX_ACCURACY_SPLITS = 2048, 8
# The share of a Hopper tile's time that goes with its busy warpgroups.
SCALING_SHARE = 0.7
# What options cost Hopper's kernels, relative to what they cost the general mma.sync kernels.
SLOWDOWNS, DROPOUT_SLOWDOWN = {SPARSE: 0.85, BIASED: 1.1, GENERAL: 1.6}, 1.3
FLOAT32_SLICE_COLUMNS = 128


def workload(call: Call, tile_rows: int) -> Workload:
    """A window counts as the keys that a tile of rows sees."""
    sequences, queries, heads, _ = call.q.shape
    _, keys, kv_heads, _ = call.k.shape
    diagonal, lowest = call.bounds()
    span = diagonal - lowest + tile_rows
    windowed = lowest > -queries and span < keys
    return Workload(
        sequences * heads, heads // kv_heads, queries, span if windowed else keys, call.causal and not windowed
    )


def choose_instance(call: Call, family: str, gpu: Gpu) -> tuple[ForwardInstance, int]:
    kind = (ARCHS[gpu.capability.major], dtype_name(call.q.dtype), _scope(call), call.q.shape[3], call.v.shape[3])
    choices = []
    for instance in _candidates(family, *kind, _is_deep(call, family, gpu)):
        work = workload(call, instance.tile_rows)
        if isinstance(instance, Float32Forward) and not instance.deep:
            cost, splits = _best_split(instance, work, gpu)
        else:
            cost, splits = relative_time(instance, thinned(work, call.visited_share(instance.tile_rows)), gpu), 1
        choices.append((cost, instance, splits))
    _, instance, splits = min(choices, key=lambda choice: choice[0])
    if may_be_short(call, gpu) and call.strategy != "sm90":
        instance = min((instance, *_small_tilings(*kind[:2], max(kind[3:]))), key=lambda x: nanoseconds(call, x, gpu))
    return instance, splits


def _is_deep(call: Call, family: str, gpu: Gpu) -> bool:
    """In float32, a cluster beats two passes over V too, if the GPU is full without splitting the keys."""
    if call.q.dtype.itemsize == 4 and family == "sm90" and call.q.shape[3] > FLOAT32_SLICE_COLUMNS:
        return call.q.shape[3] > SLICE_COLUMNS or _sweep(call).tiles(WARPGROUP_ROWS) >= gpu.multiprocessors // 2
    return bool(call.q.shape[3] > SLICE_COLUMNS)


def may_be_short(call: Call, gpu: Gpu) -> bool:
    """Small tiles can win only if there are more heads than SMs, and one side would leave large ones part empty."""
    has_tiles = call.q.dtype.itemsize == 2 and max(call.q.shape[3], call.v.shape[3]) <= short.MAX_HEAD_DIM
    sweep = _sweep(call)
    return (
        has_tiles
        and sweep.tiles(short.LARGE_TILE) > gpu.multiprocessors
        and min(sweep.rows, sweep.columns) <= 2 * short.LARGE_TILE
    )


def nanoseconds(call: Call, instance: ForwardInstance, gpu: Gpu) -> float:
    """Estimate the time of a call that `may_be_short`."""
    if isinstance(instance, Sm90Forward):
        score_ns = short.hopper_ns(short.HOPPER_FORWARD_NS, instance.head_dim)
        slowdown = DROPOUT_SLOWDOWN if call.seed is not None and instance.scope == SPARSE else 1
        work = workload(call, instance.tile_rows)
        return relative_time(instance, work, gpu) * score_ns * SLOWDOWNS.get(instance.scope, 1) * slowdown
    by_size = short.FORWARD_NS[min(instance.tile_rows, 64)]
    score_ns = by_size[min(x for x in by_size if x >= instance.head_dim)] / instance.speed
    return _sweep(call).time(instance.tile_rows, instance.tile_keys, score_ns, gpu)


def _sweep(call: Call) -> short.Sweep:
    return short.Sweep(call.sequences * call.heads, call.queries, call.capacity, call.capacity)


@cache
def _small_tilings(arch: str, dtype: str, widest: int) -> list[ForwardInstance]:
    able = [x for x in FORWARD if (x.family, x.arch, x.dtype) == ("sm80", arch, dtype) and x.general and not x.deep]
    size = min(x.head_dim for x in able if x.head_dim >= widest)
    return [x for x in able if x.head_dim == size]


def _scope(call: Call) -> int:
    if call.has_mask_values:
        return BIASED if is_tma_bias(call) else GENERAL
    if call.softcap is not None:
        return GENERAL if call.has_mask else BIASED
    if call.has_mask or call.seed is not None:
        return SPARSE
    return WINDOWED if call.windowed or call.sinks is not None else PLAIN


def thinned(work: Workload, share: float) -> Workload:
    """Count only the keys that a mask leaves."""
    if share == 1:
        return work
    return work._replace(keys=max(round(work.keys * share / (1 + work.causal)), 1), causal=False)


def relative_time(instance: ForwardInstance, work: Workload, gpu: Gpu) -> float:
    """Estimate the time without splits, in scores of a tiling whose speed is 1."""
    time = work.busiest_scores(gpu, instance.tile_rows, instance.tile_keys) / instance.speed
    cutter = cutter_of(instance)
    return time * cutter.time_share(work, gpu) if cutter else time


def cutter_of(instance: ForwardInstance) -> Cutter | None:
    if isinstance(instance, Sm90Forward) and instance.cuts_tiles:
        return Cutter(instance.warpgroups, SCALING_SHARE / instance.warpgroups)
    return None


@cache
def _candidates(
    family: str, arch: str, dtype: str, scope: int, head_dim: int, value_dim: int, deep: bool
) -> list[ForwardInstance]:
    if dtype == "float32" and deep and max(head_dim, value_dim) > FLOAT32_SLICE_COLUMNS * MAX_CLUSTER:
        family = "sm80"
    able = [x for x in FORWARD if (x.family, x.arch, x.dtype) == (family, arch, dtype) and x.scope >= scope]
    able = [x for x in able if x not in SHORT_FORWARD and x.deep == deep]
    # A biased kernel takes no bits.
    return smallest_fitting([x for x in able if x.scope != BIASED or scope == BIASED], head_dim, value_dim)


def smallest_fitting(able: list[ForwardInstance], head_dim: int, value_dim: int) -> list[ForwardInstance]:
    """Return the tilings of the smallest head sizes that hold these."""
    value_dim = min(value_dim, max(x.value_dim for x in able))
    fitting = [x for x in able if x.deep or (x.head_dim >= head_dim and x.value_dim >= value_dim)]
    smallest = min(map(_size, fitting))
    return [x for x in fitting if _size(x) == smallest]


def _size(instance: ForwardInstance) -> tuple[int, int]:
    """The softmax limits Hopper's kernels up to head size 64, so there the better tiling counts for more."""
    return max(instance.head_dim + instance.value_dim, 128 * isinstance(instance, Sm90Forward)), instance.scope


def _best_split(instance: Float32Forward, work: Workload, gpu: Gpu) -> tuple[float, int]:
    """Return the shortest time, in nanoseconds, and the splits that give it."""
    tiles, steps = (
        work.batch_heads * ceil_div(work.queries, instance.tile_rows),
        ceil_div(work.keys, instance.tile_keys),
    )
    sms, fewest = gpu.multiprocessors, min(ceil_div(steps, ACCURATE_STEPS), MAX_ACCURACY_SPLITS)
    presplit_bytes = work.batch_heads // work.group * steps * 2 * instance.presplit_bytes
    presplitting = LAUNCH_NS + 2 * presplit_bytes * BYTE_NS if instance.stages else 0
    idle = START_NS if instance.blocks_per_sm == 1 else 0

    def time(splits: int) -> float:
        blocks = ceil_div(tiles * splits, sms)
        scores = blocks * instance.tile_rows * (ceil_div(steps, splits) * instance.tile_keys + BLOCK_OVERHEAD_KEYS)
        # Blocks that share an SM fill one another's waits.
        slowdown = math.sqrt(instance.blocks_per_sm / min(blocks, instance.blocks_per_sm))
        part_bytes = splits * work.batch_heads * work.queries * instance.value_dim * 4
        return (
            presplitting
            + (blocks - 1) * idle
            + scores / instance.speed * slowdown
            + (splits > 1) * (LAUNCH_NS + part_bytes * BYTE_NS)
        )

    counts = (min(blocks * sms // tiles, steps) for blocks in range(1, MAX_SPLIT_ROUNDS * instance.blocks_per_sm + 1))
    # Equal shares of whole steps may leave the last splits empty.
    options = {ceil_div(steps, ceil_div(steps, max(count, fewest))) for count in (1, *counts)}
    # The merge numbers each four columns of its rows.
    if work.batch_heads * work.queries * instance.value_dim // 4 > MAX_COUNT:
        options = {1}
    return min((time(splits), splits) for splits in options)
