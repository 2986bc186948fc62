"""How long a dense call takes on each instance."""

from __future__ import annotations

import math

from ...runtime.device import Gpu
from ...runtime.instances import BIASED, GENERAL, PLAIN, SPARSE, Float32Forward, ForwardInstance, Sm90Forward
from ...runtime.tail import Cutter
from ...runtime.tiling import MAX_COUNT, Workload, ceil_div
from .. import short
from ..call import Call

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
# On short sequences, two blocks of one SM hide each other's start.
SHARED_SM_SPEEDUP = 0.68
# TMA takes so long for a row of a box, however narrow, and so much longer if the box runs past the last column.
BOX_ROW_NS, PARTIAL_BOX_SLOWDOWN = 1.27, 1.6
# Q's prefetch and its load, and the output's store.
BOXES_FOR_EACH_QUERY = 3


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


def nanoseconds(call: Call, instance: ForwardInstance, gpu: Gpu) -> float:
    """Estimate the time of a short call in 16 bits."""
    work = workload(call, instance.tile_rows)
    if not isinstance(instance, Sm90Forward):
        by_size = short.FORWARD_NS[min(instance.tile_rows, 64)]
        sweep = short.Sweep(work.batch_heads, work.queries, call.capacity, call.capacity, work.causal)
        return sweep.time(instance.tile_rows, instance.tile_keys, short.by_head_size(by_size, instance.head_dim), gpu)
    table = short.HOPPER_FORWARD_NS if instance.scope == PLAIN else short.HOPPER_OPTIONS_NS
    slowdown = DROPOUT_SLOWDOWN if call.seed is not None and instance.scope == SPARSE else 1
    slowdown *= SHARED_SM_SPEEDUP if instance.scope == SPARSE and instance.blocks_per_sm > 1 else 1
    score_ns = short.by_head_size(table, instance.head_dim) * SLOWDOWNS.get(instance.scope, 1) * slowdown
    return max(relative_time(instance, work, gpu) * score_ns, _copying_ns(instance, work, call.q.shape[3], gpu))


def _copying_ns(instance: Sm90Forward, work: Workload, head_dim: int, gpu: Gpu) -> float:
    """A head size that is no multiple of 64 has narrow boxes, and so many."""
    rows, box_columns = instance.tile_rows, math.gcd(instance.head_dim, 64)
    keys = work.busiest_scores(gpu, rows, instance.tile_keys, BOXES_FOR_EACH_QUERY * rows // 2) / rows
    slowdown = PARTIAL_BOX_SLOWDOWN if head_dim % box_columns else 1
    return 2 * keys * instance.head_dim / box_columns * BOX_ROW_NS * slowdown


def best_split(instance: Float32Forward, work: Workload, gpu: Gpu) -> tuple[float, int]:
    """Return the shortest time, in nanoseconds, and the splits that give it."""
    tiles, steps = (
        work.batch_heads * ceil_div(work.queries, instance.tile_rows),
        ceil_div(work.keys, instance.tile_keys),
    )
    sms, fewest = gpu.multiprocessors, min(ceil_div(steps, ACCURATE_STEPS), MAX_ACCURACY_SPLITS)
    presplit_bytes = work.batch_heads // work.group * steps * 2 * instance.presplit_bytes
    presplitting = LAUNCH_NS + 2 * presplit_bytes * BYTE_NS if instance.stages else 0
    resident = instance.blocks_per_sm if instance.wgmma else gpu.resident_blocks(instance)
    idle = START_NS if resident == 1 else 0

    def time(splits: int) -> float:
        blocks = ceil_div(tiles * splits, sms)
        scores = blocks * instance.tile_rows * (ceil_div(steps, splits) * instance.tile_keys + BLOCK_OVERHEAD_KEYS)
        # Blocks that share an SM fill one another's waits.
        slowdown = math.sqrt(instance.blocks_per_sm / min(blocks, resident))
        part_bytes = splits * work.batch_heads * work.queries * instance.value_dim * 4
        return (
            presplitting
            + (blocks - 1) * idle
            + scores / instance.speed * slowdown
            + (splits > 1) * (LAUNCH_NS + part_bytes * BYTE_NS)
        )

    counts = (min(blocks * sms // tiles, steps) for blocks in range(1, MAX_SPLIT_ROUNDS * resident + 1))
    # Equal shares of whole steps may leave the last splits empty.
    options = {ceil_div(steps, ceil_div(steps, max(count, fewest))) for count in (1, *counts)}
    # The merge numbers each four columns of its rows.
    if work.batch_heads * work.queries * instance.value_dim // 4 > MAX_COUNT:
        options = {1}
    return min((time(splits), splits) for splits in options)
