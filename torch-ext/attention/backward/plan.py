"""Which backward kernels a task gets."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

from .._gpu import Gpu
from .._instances import ARCHS, BACKWARD, FUSED_BACKWARD, BackwardInstance, FusedBackward
from .._operand import dtype_name
from .._tiling import balanced, ceil_div
from ..exact.problem import UNBOUNDED
from .task import Task

# By head size. If a query sees fewer, clearing and rounding the float32 sums costs more than the products saved.
MIN_FUSED_KEYS = {64: 192, 128: 896, 192: 384, 256: 896}
# The same, where the sums that are held at one time fit L2.
MIN_CACHED_KEYS = {64: 128, 128: 480, 192: 128, 256: 500}
# The sums are padded to whole steps, and may grow by this much.
MAX_PADDING = 2
# The fused kernel multiplies the scale by log2(e).
MAX_FUSED_SCALE = 2.0**100
# In the time that a tile of keys takes for so many queries: a part's start, store and sum, and the sums' launches.
PART_QUERIES, SUM_QUERIES = 320, 1024
# At the end, the SMs idle for about this share of the longest tile.
IDLE_SHARE = 0.4
# With more tiles for each SM, parts gain too little for their memory.
MAX_WAVES_WITH_PARTS = 6


class Plan(NamedTuple):
    fused: FusedBackward | None
    ordered: BackwardInstance  # after a fused one, it works only if that one could not
    parts: int  # of each group of heads; they sum the gradients of K and V apart
    # The fused kernel's slices are the heads of K, or their parts, in each sequence.
    section: int = 0  # slices whose tiles are taken together, longest first
    held: int = 0  # slices that have room for Q's sums; with less than a section, the kernel would wait forever


def make_plan(task: Task, scale: float, family: str, gpu: Gpu) -> Plan:
    call, arch = task.call, ARCHS[gpu.capability.major]
    dtype, widest = dtype_name(call.q.dtype), max(call.q.shape[3], call.v.shape[3])
    parts = choose_parts(task, gpu)
    if family == "sm90" and not (task.general or task.deterministic) and abs(scale) < MAX_FUSED_SCALE:
        fused = next((x for x in FUSED_BACKWARD if x.dtype == dtype and x.head_dim >= widest), None)
        if fused:
            slices = len(call.k) * call.k.shape[2] * parts
            section = choose_section(task, fused, slices, gpu)
            held = min(max(held_slices(task, fused, section, gpu), section), slices)
            plan = Plan(fused, _ordered("sm80", arch, dtype, widest, False), parts, section, held)
            if gains_by_fusing(task, fused, plan, gpu):
                return plan
    return Plan(None, _ordered(family, arch, dtype, widest, task.general), parts)


def choose_parts(task: Task, gpu: Gpu) -> int:
    """A tile of keys takes all the heads of its group in turn. With few tiles, that would leave SMs idle."""
    call = task.call
    group, queries = call.q.shape[2] // call.k.shape[2], len(call.q) * call.q.shape[1] / task.sequences
    waves = call.k.shape[2] * task.slots(call.k.shape[1], FusedBackward.tile_rows) / gpu.multiprocessors
    if waves > MAX_WAVES_WITH_PARTS:
        return 1
    mean = queries * _seen_keys(task) / (len(call.k) * call.k.shape[1] / task.sequences)

    def time(parts: int) -> float:
        longest = min(2 * mean, queries) * group / parts
        summing = (waves * parts * PART_QUERIES + SUM_QUERIES) * (parts > 1)
        return max(waves * mean * group + IDLE_SHARE * longest, longest) + summing

    return min((parts for parts in range(1, group + 1) if group % parts == 0), key=time)


def gains_by_fusing(task: Task, instance: FusedBackward, plan: Plan, gpu: Gpu) -> bool:
    (batch, queries, heads, _), (_, keys, kv_heads, _) = task.call.q.shape, task.call.k.shape
    padded, grad_heads = task.slots(queries, instance.step_queries) * instance.step_queries, kv_heads * plan.parts
    # Otherwise the ordered kernel for Q has work for SMs that would idle.
    fills_the_gpu = grad_heads * task.slots(keys, instance.tile_rows) >= gpu.multiprocessors
    sums_bytes = 4 * instance.head_dim * heads * padded * plan.held / (batch * grad_heads)
    fewest_keys = (MIN_CACHED_KEYS if sums_bytes <= gpu.l2_bytes else MIN_FUSED_KEYS)[instance.head_dim]
    return fills_the_gpu and _seen_keys(task) >= fewest_keys and padded <= MAX_PADDING * batch * queries


def choose_section(task: Task, instance: FusedBackward, slices: int, gpu: Gpu) -> int:
    even = not task.call.causal and task.call.window_right == UNBOUNDED
    tiles = ceil_div(task.call.k.shape[1], instance.tile_rows)
    return 1 if even else balanced(_running_slices(task, instance, gpu), tiles, slices, gpu)


def held_slices(task: Task, instance: FusedBackward, section: int, gpu: Gpu) -> int:
    """With fewer, tiles would wait for their room. With more, the sums would leave L2 between their uses."""
    return section + 2 * _running_slices(task, instance, gpu)


def _running_slices(task: Task, instance: FusedBackward, gpu: Gpu) -> int:
    return ceil_div(gpu.multiprocessors, ceil_div(task.call.k.shape[1], instance.tile_rows))


def _seen_keys(task: Task) -> float:
    """By a query in the middle of a sequence of average length."""
    call = task.call
    queries, keys = (len(x) * x.shape[1] / task.sequences for x in (call.q, call.k))
    middle = queries / 2 if call.top_left else keys - queries / 2
    left, right = (math.inf if x == UNBOUNDED else x for x in (call.window_left, call.window_right))
    return min(middle + (0 if call.causal else right), keys) - max(middle - left, 0)


@cache
def _ordered(family: str, arch: str, dtype: str, widest: int, general: bool) -> BackwardInstance:
    able = (x for x in BACKWARD if (x.family, x.arch, x.dtype) == (family, arch, dtype) and x.general >= general)
    return next(x for x in able if x.head_dim >= widest)
