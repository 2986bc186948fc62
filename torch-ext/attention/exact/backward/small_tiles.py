"""When a backward pass gets the mma.sync kernels for short sequences."""

from __future__ import annotations

from functools import cache

from ...runtime.device import Gpu
from ...runtime.instances import BACKWARD, WHOLE_BACKWARD, BackwardInstance, FusedBackward, ShortBackward
from ...runtime.tiling import ceil_div
from .. import short
from ..call import Call
from .sizes import mean_lengths, sweeps

# Above this head size there are no small tiles.
MAX_HEAD_DIM = 128
# The fused kernel's time beside the deterministic ones', up to head size 32 and above it.
FUSED_SHARES = (0.62, 0.85)
# What a bias or a softcap costs Hopper's kernels, relative to what it costs the others.
GENERAL_SLOWDOWN = 1.13


def faster_small_tiles(
    call: Call, large: BackwardInstance, cuts: tuple[int, int], partial: bool, gpu: Gpu
) -> BackwardInstance | None:
    """Small tiles can win only if large ones would fill the GPU."""
    widest, longest = max(call.q.shape[-1], call.v.shape[-1]), round(max(mean_lengths(call)))
    has_tiles = call.q.dtype.itemsize == 2 and widest <= MAX_HEAD_DIM and call.strategy != "sm90"
    if not has_tiles or call.sequences * call.heads * ceil_div(longest, short.LARGE_TILE) <= gpu.multiprocessors:
        return None
    if not partial and (whole := _whole(call, large.arch, large.dtype, widest)):
        return whole
    fills_large_tiles = min(mean_lengths(call)) > short.LARGE_TILE
    able = (
        x for x in _tilings(large.arch, large.dtype, widest) if not (fills_large_tiles and isinstance(x, ShortBackward))
    )
    best = min((large, *able), key=lambda x: _nanoseconds(call, x, cuts, gpu))
    return None if best is large else best


def _whole(call: Call, arch: str, dtype: str, widest: int) -> BackwardInstance | None:
    if call.varlen or call.group > 1 or not call.softcap is call.sinks is call.alibi_slopes is None:
        return None
    able = (x for x in WHOLE_BACKWARD if (x.arch, x.dtype) == (arch, dtype) and x.head_dim >= widest)
    return next((x for x in able if x.tile_rows >= max(call.queries, call.capacity)), None)


def _nanoseconds(call: Call, instance: BackwardInstance, cuts: tuple[int, int], gpu: Gpu) -> float:
    rows, steps, share = instance.tile_rows, (instance.step_keys, instance.step_queries), 1.0
    if instance.family == "sm90":
        # The table was fitted with the steps of the kernels without options.
        steps = (128, 128 if instance.head_dim <= 64 else 64)
        score_ns = short.by_head_size(short.HOPPER_BACKWARD_NS, instance.head_dim)
        score_ns *= GENERAL_SLOWDOWN if call.has_mask_values or call.softcap else 1
        share = FUSED_SHARES[instance.head_dim > 32] if isinstance(instance, FusedBackward) else 1
    else:
        score_ns = short.BACKWARD_NS[rows][instance.head_dim]
    both = zip(sweeps(call, steps[1], cuts), steps)
    return share * sum(x.time(rows, step, score_ns, gpu, short.BACKWARD_STEP_NS[rows]) for x, step in both)


@cache
def _tilings(arch: str, dtype: str, widest: int) -> list[BackwardInstance]:
    able = [x for x in BACKWARD if (x.family, x.arch, x.dtype) == ("sm80", arch, dtype) and not x.deep]
    size = min(x.head_dim for x in able if x.head_dim >= widest)
    return [x for x in able if x.head_dim == size]
