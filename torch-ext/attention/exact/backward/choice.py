"""Which backward kernels a call gets."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

from ...runtime.device import Gpu
from ...runtime.instances import ARCHS, BACKWARD, FUSED_BACKWARD, BackwardInstance, FusedBackward
from ...runtime.operand import dtype_name
from ...runtime.tiling import MAX_COUNT, balanced, ceil_div
from ..call import UNBOUNDED, Call
from ..masks.plan import measures_rows, skips_tiles

# By head size. If a query sees fewer, clearing and rounding the float32 sums costs more than the products saved.
MIN_FUSED_KEYS = {64: 192, 128: 896, 192: 384, 256: 896}
# The same, where the sums that are held at one time fit L2.
MIN_CACHED_KEYS = {64: 128, 128: 480, 192: 128, 256: 500}
DROPOUT_GAIN = 3
# The sums are padded to whole steps, and may grow by this much.
MAX_PADDING = 2
# The fused kernel multiplies the scale by log2(e).
MAX_FUSED_SCALE = 2.0**100
# Hopper's deterministic kernels are twice as fast, but standing by costs them a few microseconds more.
MIN_HOPPER_STANDBY_SCORES = 2**28
# A prime mixes the tiles that each block takes.
STANDBY_BLOCKS = {"sm80": 263, "sm90": 523}
# In the time that a tile of keys takes for so many queries: a part's start, store and sum, and the sums' launches.
PART_QUERIES, SUM_QUERIES = 320, 1024
# At the end, the SMs idle for about this share of the longest tile.
IDLE_SHARE = 0.4
# With more tiles for each SM, parts gain too little for their memory.
MAX_WAVES_WITH_PARTS = 6


class BackwardPlan(NamedTuple):
    fused: FusedBackward | None
    deterministic: BackwardInstance  # after a fused one, it works only if that one could not
    parts: int  # of each group of heads; they sum the gradients of K and V apart
    # The fused kernel's batch-heads are the heads of K, or their parts, in each sequence.
    l2_group: int = 0  # batch-heads whose tiles are taken together, longest first
    held: int = 0  # batch-heads that have room for Q's sums; with less than an L2 group, the kernel would wait forever


def choose_backward(call: Call, family: str, gpu: Gpu) -> BackwardPlan:
    arch, dtype, widest = ARCHS[gpu.capability.major], dtype_name(call.q.dtype), max(call.q.shape[-1], call.v.shape[-1])
    parts, drops = choose_parts(call, gpu), call.seed is not None
    has_options = call.softcap is not None or call.alibi_slopes is not None
    # float32 has only mma.sync kernels.
    family = "sm80" if dtype == "float32" else family
    deterministic = _deterministic(family, arch, dtype, widest, has_options or drops or call.has_mask_values)
    if family == "sm90" and not has_options and _may_fuse(call):
        able = (x for x in FUSED_BACKWARD if (x.dtype, x.masked, x.drops) == (dtype, call.has_mask or drops, drops))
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
    return STANDBY_BLOCKS[plan.deterministic.family] if plan.fused else MAX_COUNT


def sums_columns(instance: FusedBackward) -> int:
    return max(instance.head_dim, 64)


def _may_fuse(call: Call) -> bool:
    """The fused kernel takes a floating mask only as bits."""
    needs_values = call.has_mask_values and (
        not (skips_tiles(call, backward=True) and measures_rows(call))
        or (call.mask_facts and call.mask_facts.has_other_values)
    )
    return not (call.deterministic or needs_values) and abs(call.resolved_scale()) < MAX_FUSED_SCALE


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
    # Otherwise the deterministic kernel for Q has work for SMs that would idle.
    fills_the_gpu = grad_heads * slots(call, call.capacity, instance.tile_rows) >= gpu.multiprocessors
    sums_bytes = 4 * sums_columns(instance) * call.heads * padded * plan.held / (batch * grad_heads)
    fewest_keys = (MIN_CACHED_KEYS if sums_bytes <= gpu.l2_bytes else MIN_FUSED_KEYS)[sums_columns(instance)]
    seen_keys = _seen_keys(call) * call.visited_share(instance.tile_rows)
    # Only the slower, general kernels of the deterministic ones take dropout.
    seen_keys *= DROPOUT_GAIN if instance.drops else 1
    return fills_the_gpu and seen_keys >= fewest_keys and padded <= MAX_PADDING * batch * call.queries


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
    return next(x for x in able if (x.deep or x.head_dim >= widest) and x.tile_rows > 16)
