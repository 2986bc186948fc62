"""Which backward kernels a task gets."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

from .._gpu import Gpu
from .._instances import ARCHS, BACKWARD, FUSED_BACKWARD, BackwardInstance, FusedBackward
from .._operand import dtype_name
from .._tiling import L2_SHARES, ceil_div
from ..exact.problem import UNBOUNDED
from .task import Task

# By head size. If a query sees fewer, clearing and rounding the float32 sums costs more than the products saved.
MIN_FUSED_KEYS = {64: 192, 128: 896}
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
        if fused and gains_by_fusing(task, fused, parts, gpu):
            section = choose_section(task, fused, parts, gpu)
            held = max(held_slices(task, fused, section, gpu), section)
            return Plan(fused, _ordered("sm80", arch, dtype, widest, False), parts, section, held)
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


def gains_by_fusing(task: Task, instance: FusedBackward, parts: int, gpu: Gpu) -> bool:
    (batch, queries, _, _), (_, keys, kv_heads, _) = task.call.q.shape, task.call.k.shape
    padded = task.slots(queries, instance.step_queries) * instance.step_queries
    # Otherwise the ordered kernel for Q has work for SMs that would idle.
    fills_the_gpu = kv_heads * parts * task.slots(keys, instance.tile_rows) >= gpu.multiprocessors
    enough_keys = _seen_keys(task) >= MIN_FUSED_KEYS[instance.head_dim]
    return fills_the_gpu and enough_keys and padded <= MAX_PADDING * batch * queries


def choose_section(task: Task, instance: FusedBackward, parts: int, gpu: Gpu) -> int:
    call = task.call
    if not call.causal and call.window_right == UNBOUNDED:
        return 1
    # Q, the output's gradient, and the sums.
    streamed = call.q.shape[1] * call.q.shape[2] // (call.k.shape[2] * parts) * instance.head_dim * (2 + 2 + 4)
    return max(gpu.l2_bytes // L2_SHARES // streamed, _running_slices(task, instance, gpu))


def held_slices(task: Task, instance: FusedBackward, section: int, gpu: Gpu) -> int:
    """Enough that no tile waits for its slice's room."""
    return 2 * (section + _running_slices(task, instance, gpu))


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
