"""Which backward kernels a call gets."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from ...runtime.device import HOPPER, Gpu
from ...runtime.instances import (
    ARCHS,
    BACKWARD,
    FUSED_BACKWARD,
    BackwardInstance,
    FusedBackward,
    ShortBackward,
)
from ...runtime.operand import dtype_name
from ...runtime.tiling import MAX_COUNT, balanced, ceil_div
from ..call import UNBOUNDED, Call
from ..masks.plan import measures_rows, skips_tiles
from .float32 import fastest_float32
from .parts import choose_parts, choose_shares
from .sizes import batch_size, keys_per_query, mean_lengths, slots
from .small_tiles import faster_small_tiles

# By head size. If a query sees fewer, clearing and rounding the float32 sums costs more than the products saved.
MIN_FUSED_KEYS = {32: 192, 48: 192, 64: 192, 128: 896, 192: 384, 256: 896}
# The same, where the sums that are held at one time fit L2.
MIN_CACHED_KEYS = {32: 48, 48: 64, 64: 96, 128: 432, 192: 16, 256: 500}
# With dropout or a softcap, fewer keys will do: only the slower, general deterministic kernels take those.
OPTIONS_GAIN = 3
# The scores of the busiest SM in the kernel for Q, times the head size. With less, the four more launches cost more
# than they save. A mask may hide many of them, and so doubles this.
MIN_FUSED_WORK = 16_000_000
# Keys times the head size, which make up for the passes around the fused kernel.
MIN_SAVED_COLUMNS = 2**15
# If a query sees fewer keys, the fused kernel's spare warps could not find the deltas in time.
MIN_RECYCLED_KEYS = 240
# A Hopper block that streams so few rows gains by loading its next tile early, and tiles need no balancing.
MAX_PERSISTENT_LENGTH = 512
# The sums are padded to whole steps, and may grow by this much unless they fit L2.
MAX_PADDING = 2
# The fused kernel multiplies the scale by log2(e).
MAX_FUSED_SCALE = 2.0**100
# Hopper's deterministic kernels are twice as fast, but standing by costs them a few microseconds more.
MIN_HOPPER_STANDBY_SCORES = 2**28
# A prime mixes the tiles that each block takes.
STANDBY_BLOCKS = {"sm80": 263, "sm90": 523}


class BackwardPlan(NamedTuple):
    fused: FusedBackward | None
    deterministic: BackwardInstance  # after a fused one, it works only if that one could not
    parts: int  # of each group of heads; they sum the gradients of K and V apart
    shares: int  # of each part's queries, likewise
    # The fused kernel's batch-heads are the heads of K, or their parts, in each sequence.
    l2_group: int = 0  # batch-heads whose tiles are taken together, longest first
    held: int = 0  # batch-heads that have room for Q's sums; with less than an L2 group, the kernel would wait forever
    prepared: int = 0  # batch-heads whose deltas a pass finds first

    @property
    def cuts(self) -> tuple[int, int]:
        return self.parts, self.shares


def choose_backward(call: Call, family: str, gpu: Gpu, mask_gradient: bool, partial: bool) -> BackwardPlan:
    if call.q.dtype.itemsize == 4:
        plan = _choose_large(call, "sm80", gpu)
        if gpu.capability != HOPPER:
            return plan
        # The kernel for a mask's gradient must round the scores as the one for Q does, and it has only TF32.
        takes_triples = family == "sm90" and not mask_gradient
        return plan._replace(deterministic=fastest_float32(call, plan.deterministic, takes_triples, plan.cuts, gpu))
    # The kernel for a mask's gradient reads what the deterministic one for Q leaves.
    plan = _choose_large(call._replace(deterministic=True) if mask_gradient else call, family, gpu)
    # Small blocks would spread over all SMs.
    if call.sm_margin:
        return plan
    small = faster_small_tiles(call, plan.fused or plan.deterministic, plan.cuts, partial, gpu)
    return plan if small is None else BackwardPlan(None, small, *plan.cuts)


def _choose_large(call: Call, family: str, gpu: Gpu) -> BackwardPlan:
    arch, dtype, widest = ARCHS[gpu.capability.major], dtype_name(call.q.dtype), max(call.q.shape[-1], call.v.shape[-1])
    parts, drops, caps = choose_parts(call, gpu), call.seed is not None, call.softcap is not None
    shares, has_options = choose_shares(call, parts, gpu), drops or caps or call.alibi_slopes is not None
    deterministic = _deterministic(family, arch, dtype, widest, has_options or call.has_mask_values)
    if family == "sm90" and _may_fuse(call):
        kind = (dtype, call.has_mask or has_options or shares > 1, drops, caps)
        able = (x for x in FUSED_BACKWARD if (x.dtype, x.masked, x.drops, x.caps) == kind)
        if fused := next((x for x in able if x.head_dim >= widest), None):
            batch_heads = batch_size(call) * call.k.shape[-2] * parts
            key_tiles = ceil_div(call.capacity, fused.tile_rows) * shares
            l2_group = choose_l2_group(call, key_tiles, batch_heads, gpu)
            held = min(max(held_batch_heads(key_tiles, l2_group, gpu), l2_group), batch_heads)
            prepared = held if recyclers_find_deltas(call, fused) else batch_heads
            # Only the GPU finds out whether a floating mask is a bias, so then the kernels behind it must be fast too.
            is_long = batch_size(call) * call.queries * call.heads * keys_per_query(call) >= MIN_HOPPER_STANDBY_SCORES
            standby = deterministic if call.has_mask or is_long else _deterministic("sm80", arch, dtype, widest, False)
            plan = BackwardPlan(fused, standby, parts, shares, l2_group, held, prepared)
            if gains_by_fusing(call, fused, plan, gpu):
                return plan
    return BackwardPlan(None, deterministic, parts, shares)


def most_blocks(call: Call, plan: BackwardPlan, by_keys: bool, gpu: Gpu) -> int:
    """Bound the grid of a deterministic kernel."""
    if plan.fused:
        # There is seldom anything to do, and few blocks find that out soon.
        return STANDBY_BLOCKS[plan.deterministic.family]
    instance, (queries, keys) = plan.deterministic, mean_lengths(call)
    longest = max(call.max_seqlen_q, queries) if by_keys else max(call.max_seqlen_k, keys)
    is_persistent = (
        instance.family == "sm90" and not instance.deep and (longest <= MAX_PERSISTENT_LENGTH or call.sm_margin > 0)
    )
    # An odd number mixes the tiles that each block takes.
    return (gpu.multiprocessors - 1) | 1 if is_persistent else MAX_COUNT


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


def gains_by_fusing(call: Call, instance: FusedBackward, plan: BackwardPlan, gpu: Gpu) -> bool:
    batch, grad_heads = batch_size(call), call.heads // call.group * plan.parts
    padded = slots(call, call.queries, instance.step_queries) * instance.step_queries
    fills_the_gpu = grad_heads * plan.shares * slots(call, call.capacity, instance.tile_rows) >= gpu.multiprocessors
    sums_bytes = 4 * sums_columns(instance) * call.heads * padded * plan.held / (batch * grad_heads)
    fewest_keys = (MIN_CACHED_KEYS if sums_bytes <= gpu.l2_bytes else MIN_FUSED_KEYS)[instance.head_dim]
    seen_keys = keys_per_query(call) * call.visited_share(instance.tile_rows)
    seen_keys *= OPTIONS_GAIN if instance.drops or instance.caps else 1
    # With idle SMs, the longest tiles set the time. Fusing adds one product to those of keys, and saves Q's three.
    rounds = ceil_div(call.heads * slots(call, call.queries, instance.tile_rows), gpu.multiprocessors)
    saved_keys = rounds * seen_keys - mean_lengths(call)[0] * (call.group // plan.parts) / (3 * plan.shares)
    gains = fills_the_gpu or saved_keys * sums_columns(instance) >= MIN_SAVED_COLUMNS
    work = rounds * FusedBackward.tile_rows * seen_keys * sums_columns(instance)
    has_room = padded <= MAX_PADDING * batch * call.queries or sums_bytes <= gpu.l2_bytes
    return gains and work >= MIN_FUSED_WORK * (1 + call.has_mask) and seen_keys >= fewest_keys and has_room


def recyclers_find_deltas(call: Call, instance: FusedBackward) -> bool:
    """A wide kernel's would lose what they saved. The sinks' gradient needs what only the first pass writes."""
    seen_keys = keys_per_query(call) * call.visited_share(instance.tile_rows)
    return not instance.wide and call.sinks is None and seen_keys >= MIN_RECYCLED_KEYS


def choose_l2_group(call: Call, key_tiles: int, batch_heads: int, gpu: Gpu) -> int:
    # A mask tensor is often causal.
    if not call.causal and call.window_right == UNBOUNDED and (not call.has_mask or call.mask_facts):
        return 1
    return balanced(ceil_div(gpu.multiprocessors, key_tiles), key_tiles, batch_heads, gpu)


def held_batch_heads(key_tiles: int, l2_group: int, gpu: Gpu) -> int:
    """With fewer, tiles would wait for their room. With more, the sums would leave L2 between their uses."""
    return l2_group + 2 * ceil_div(gpu.multiprocessors, key_tiles)


@cache
def _deterministic(family: str, arch: str, dtype: str, widest: int, general: bool) -> BackwardInstance:
    able = (x for x in BACKWARD if (x.family, x.arch, x.dtype) == (family, arch, dtype) and x.general >= general)
    return next(x for x in able if (x.deep or x.head_dim >= widest) and not isinstance(x, ShortBackward))
