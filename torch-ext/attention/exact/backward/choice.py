"""Which backward kernels a call gets."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

from ...runtime.device import Gpu
from ...runtime.instances import (
    ARCHS,
    BACKWARD,
    FUSED_BACKWARD,
    WHOLE_BACKWARD,
    BackwardInstance,
    FusedBackward,
    ShortBackward,
    WholeBackward,
)
from ...runtime.operand import dtype_name
from ...runtime.tiling import MAX_COUNT, balanced, ceil_div, round_up
from .. import short
from ..call import UNBOUNDED, Call
from ..masks.plan import measures_rows, skips_tiles

# By head size. If a query sees fewer, clearing and rounding the float32 sums costs more than the products saved.
MIN_FUSED_KEYS = {32: 192, 48: 192, 64: 192, 128: 896, 192: 384, 256: 896}
# The same, where the sums that are held at one time fit L2.
MIN_CACHED_KEYS = {32: 96, 48: 128, 64: 128, 128: 480, 192: 128, 256: 500}
OPTIONS_GAIN = 3
# Keys times the head size, which make up for the passes around the fused kernel.
MIN_SAVED_COLUMNS = 2**15
# The fused kernel's time beside the deterministic ones', up to head size 32 and above it.
FUSED_SHARES = (0.62, 0.85)
GENERAL_SLOWDOWN = 1.25
# Up to so many tokens, a Hopper block gains by loading its next tile under its stores, and tiles need no balancing.
MAX_PERSISTENT_LENGTH = 512
# The sums are padded to whole steps, and may grow by this much.
MAX_PADDING = 2
# The fused kernel multiplies the scale by log2(e).
MAX_FUSED_SCALE = 2.0**100
# Hopper's deterministic kernels are twice as fast, but standing by costs them a few microseconds more.
MIN_HOPPER_STANDBY_SCORES = 2**28
# A prime mixes the tiles that each block takes.
STANDBY_BLOCKS = {"sm80": 263, "sm90": 523}
# In the time that a tile of keys takes for so many queries: a part's start, store and sum, and the sums' launch.
PART_QUERIES, SUM_QUERIES = 200, 512
# At the end, the SMs idle for about this share of the longest tile.
IDLE_SHARE = 0.8
# With more tiles for each SM, parts gain too little for their memory.
MAX_WAVES_WITH_PARTS = 6


class BackwardPlan(NamedTuple):
    fused: FusedBackward | None
    deterministic: BackwardInstance  # after a fused one, it works only if that one could not
    parts: int  # of each group of heads; they sum the gradients of K and V apart
    # The fused kernel's batch-heads are the heads of K, or their parts, in each sequence.
    l2_group: int = 0  # batch-heads whose tiles are taken together, longest first
    held: int = 0  # batch-heads that have room for Q's sums; with less than an L2 group, the kernel would wait forever


def choose_backward(call: Call, family: str, gpu: Gpu, mask_gradient: bool, partial: bool) -> BackwardPlan:
    # The kernel for a mask's gradient reads what the deterministic one for Q leaves.
    plan = _choose_large(call._replace(deterministic=True) if mask_gradient else call, family, gpu)
    widest, large = max(call.q.shape[-1], call.v.shape[-1]), plan.deterministic
    has_small_tiles = call.q.dtype.itemsize == 2 and widest <= short.MAX_HEAD_DIM and call.strategy != "sm90"
    if (
        not has_small_tiles
        or call.sequences * call.heads * ceil_div(round(max(_mean_lengths(call))), 128) <= gpu.multiprocessors
    ):
        return plan
    if not partial and (whole := _whole(call, large.arch, large.dtype, widest)):
        return BackwardPlan(None, whole, 1)
    small = min(_small_tilings(large.arch, large.dtype, widest), key=lambda x: _nanoseconds(call, x, plan.parts, gpu))
    large_time = _nanoseconds(call, plan.fused or large, plan.parts, gpu) * (
        FUSED_SHARES[widest > 32] if plan.fused else 1
    )
    return BackwardPlan(None, small, plan.parts) if _nanoseconds(call, small, plan.parts, gpu) < large_time else plan


def _whole(call: Call, arch: str, dtype: str, widest: int) -> WholeBackward | None:
    longest = max(call.queries, call.capacity)
    if call.varlen or call.group > 1 or not call.softcap is call.sinks is call.alibi_slopes is None:
        return None
    able = (x for x in WHOLE_BACKWARD if (x.arch, x.dtype) == (arch, dtype))
    return next((x for x in able if x.head_dim >= widest and x.tile_rows >= longest), None)


def _nanoseconds(call: Call, instance: BackwardInstance, parts: int, gpu: Gpu) -> float:
    queries, keys = map(math.ceil, _mean_lengths(call))
    most_queries, most_keys = (max(x, y) for x, y in ((queries, call.max_seqlen_q), (keys, call.max_seqlen_k)))
    batch_heads, members = call.sequences * call.heads, call.group // parts
    if instance.family == "sm90":
        score_ns, steps = (
            short.hopper_ns(short.HOPPER_BACKWARD_NS, instance.head_dim),
            (128, 128 if instance.head_dim <= 64 else 64),
        )
        score_ns *= GENERAL_SLOWDOWN if call.has_mask_values or call.softcap else 1
    else:
        score_ns, steps = (
            short.BACKWARD_NS[instance.tile_rows][instance.head_dim],
            (instance.step_keys, instance.step_queries),
        )
    streamed = round_up(queries, steps[1]) * members
    sweeps = (
        short.Sweep(batch_heads, queries, keys, most_keys),
        short.Sweep(batch_heads // members, keys, streamed, most_queries * members),
    )
    return sum(
        sweep.time(instance.tile_rows, step, score_ns, gpu, short.BACKWARD_STEP_NS[instance.tile_rows])
        for sweep, step in zip(sweeps, steps)
    )


@cache
def _small_tilings(arch: str, dtype: str, widest: int) -> list[BackwardInstance]:
    able = [x for x in BACKWARD if (x.family, x.arch, x.dtype) == ("sm80", arch, dtype) and not x.deep]
    size = min(x.head_dim for x in able if x.head_dim >= widest)
    return [x for x in able if x.head_dim == size]


def _choose_large(call: Call, family: str, gpu: Gpu) -> BackwardPlan:
    arch, dtype, widest = ARCHS[gpu.capability.major], dtype_name(call.q.dtype), max(call.q.shape[-1], call.v.shape[-1])
    parts, drops, caps = choose_parts(call, gpu), call.seed is not None, call.softcap is not None
    has_options = drops or caps or call.alibi_slopes is not None
    # float32 has only mma.sync kernels.
    family = "sm80" if dtype == "float32" else family
    deterministic = _deterministic(family, arch, dtype, widest, has_options or call.has_mask_values)
    if family == "sm90" and _may_fuse(call):
        kind = (dtype, call.has_mask or has_options, drops, caps)
        able = (x for x in FUSED_BACKWARD if (x.dtype, x.masked, x.drops, x.caps) == kind)
        if fused := next((x for x in able if x.head_dim >= widest), None):
            batch_heads = batch_size(call) * call.k.shape[-2] * parts
            l2_group = choose_l2_group(call, fused, batch_heads, gpu)
            held = min(max(held_batch_heads(call, fused, l2_group, gpu), l2_group), batch_heads)
            # Only the GPU finds out whether a floating mask is a bias, so then the kernels behind it must be fast too.
            is_long = batch_size(call) * call.queries * call.heads * _seen_keys(call) >= MIN_HOPPER_STANDBY_SCORES
            standby = deterministic if call.has_mask or is_long else _deterministic("sm80", arch, dtype, widest, False)
            plan = BackwardPlan(fused, standby, parts, l2_group, held)
            if gains_by_fusing(call, fused, plan, gpu):
                return plan
    return BackwardPlan(None, deterministic, parts)


def most_blocks(call: Call, plan: BackwardPlan, gpu: Gpu) -> int:
    """After the fused kernel there is seldom anything to do, and few blocks find that out soon."""
    if plan.fused:
        return STANDBY_BLOCKS[plan.deterministic.family]
    longest = max(call.max_seqlen_q, call.max_seqlen_k, *_mean_lengths(call))
    is_persistent = (
        plan.deterministic.family == "sm90" and not plan.deterministic.deep and longest <= MAX_PERSISTENT_LENGTH
    )
    # An odd number mixes the tiles that each block takes.
    return gpu.multiprocessors - 1 | 1 if is_persistent else MAX_COUNT


def sums_columns(instance: FusedBackward) -> int:
    return max(instance.head_dim, 64)


def _may_fuse(call: Call) -> bool:
    """The fused kernel takes a floating mask only as bits."""
    needs_values = call.has_mask_values and (
        not (skips_tiles(call, backward=True) and measures_rows(call))
        or (call.mask_facts and call.mask_facts.has_other_values)
    )
    factor = max(abs(call.resolved_scale()), call.softcap or 0)
    return not (call.deterministic or needs_values) and call.alibi_slopes is None and factor < MAX_FUSED_SCALE


def batch_size(call: Call) -> int:
    """With offsets, all sequences lie in a batch of one."""
    return 1 if call.varlen else call.sequences


def slots(call: Call, rows: int, tile_rows: int) -> int:
    """Count the tiles that a head's queries or keys may have. `rows` is the length of their tensor."""
    return rows // tile_rows + call.sequences if call.varlen else call.sequences * ceil_div(rows, tile_rows)


def choose_parts(call: Call, gpu: Gpu) -> int:
    """A tile of keys takes all the heads of its group in turn. With few tiles, that would leave SMs idle."""
    group, (queries, keys) = call.group, _mean_lengths(call)
    waves = call.k.shape[-2] * slots(call, call.capacity, FusedBackward.tile_rows) / gpu.multiprocessors
    if waves > MAX_WAVES_WITH_PARTS:
        return 1
    mean = queries * _seen_keys(call) / keys

    def time(parts: int) -> float:
        longest = min(2 * mean, queries) * group / parts
        summing = (waves * parts * PART_QUERIES + SUM_QUERIES) * (parts > 1)
        return float(max(waves * mean * group + IDLE_SHARE * longest, longest) + summing)

    return min((parts for parts in range(1, group + 1) if group % parts == 0), key=time)


def gains_by_fusing(call: Call, instance: FusedBackward, plan: BackwardPlan, gpu: Gpu) -> bool:
    batch, grad_heads = batch_size(call), call.heads // call.group * plan.parts
    padded = slots(call, call.queries, instance.step_queries) * instance.step_queries
    fills_the_gpu = grad_heads * slots(call, call.capacity, instance.tile_rows) >= gpu.multiprocessors
    sums_bytes = 4 * sums_columns(instance) * call.heads * padded * plan.held / (batch * grad_heads)
    fewest_keys = (MIN_CACHED_KEYS if sums_bytes <= gpu.l2_bytes else MIN_FUSED_KEYS)[instance.head_dim]
    seen_keys = _seen_keys(call) * call.visited_share(instance.tile_rows)
    # Only the slower, general kernels of the deterministic ones take these options.
    seen_keys *= OPTIONS_GAIN if instance.drops or instance.caps else 1
    # With idle SMs, the longest tiles set the time. Fusing adds one product to those of keys, and saves Q's three.
    rounds = ceil_div(call.heads * slots(call, call.queries, instance.tile_rows), gpu.multiprocessors)
    saved_keys = rounds * seen_keys - _mean_lengths(call)[0] * (call.group // plan.parts) / 3
    gains = fills_the_gpu or saved_keys * sums_columns(instance) >= MIN_SAVED_COLUMNS
    return gains and seen_keys >= fewest_keys and padded <= MAX_PADDING * batch * call.queries


def choose_l2_group(call: Call, instance: FusedBackward, batch_heads: int, gpu: Gpu) -> int:
    # A mask tensor is often causal.
    if not call.causal and call.window_right == UNBOUNDED and (not call.has_mask or call.mask_facts):
        return 1
    return balanced(_running(call, instance, gpu), ceil_div(call.capacity, instance.tile_rows), batch_heads, gpu)


def held_batch_heads(call: Call, instance: FusedBackward, l2_group: int, gpu: Gpu) -> int:
    """With fewer, tiles would wait for their room. With more, the sums would leave L2 between their uses."""
    return l2_group + 2 * _running(call, instance, gpu)


def _running(call: Call, instance: FusedBackward, gpu: Gpu) -> int:
    return ceil_div(gpu.multiprocessors, ceil_div(call.capacity, instance.tile_rows))


def _mean_lengths(call: Call) -> tuple[float, float]:
    """Average over the tokens, as far as the host can know that, since one long sequence outweighs many short ones."""
    if not call.varlen:
        return call.queries, call.capacity
    sides = ((call.queries, call.max_seqlen_q), (call.capacity, call.max_seqlen_k))
    queries, keys = (max(rows / call.sequences, min(longest, rows) ** 2 / rows) for rows, longest in sides)
    return queries, keys


def _seen_keys(call: Call) -> float:
    """Count the keys that a query sees in the middle of a sequence of average length."""
    queries, keys = _mean_lengths(call)
    middle = queries / 2 if call.top_left else keys - queries / 2
    left, right = (math.inf if x == UNBOUNDED else x for x in (call.window_left, call.window_right))
    return min(middle + (0 if call.causal else right), keys) - max(middle - left, 0)


@cache
def _deterministic(family: str, arch: str, dtype: str, widest: int, general: bool) -> BackwardInstance:
    able = (x for x in BACKWARD if (x.family, x.arch, x.dtype) == (family, arch, dtype) and x.general >= general)
    return next(x for x in able if (x.deep or x.head_dim >= widest) and not isinstance(x, ShortBackward))
