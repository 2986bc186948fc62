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
    SM90_SHORT_FORWARD,
    SPARSE,
    WARPGROUP_ROWS,
    WINDOWED,
    Float32Forward,
    ForwardInstance,
    Sm80Forward,
    Sm90Forward,
)
from ...runtime.operand import dtype_name
from ...runtime.tiling import ceil_div, round_up
from .. import short
from ..call import Call
from ..masks.plan import is_tma_bias
from .estimates import best_split, nanoseconds, relative_time, thinned, workload

FLOAT32_SLICE_COLUMNS = 128
# Up to so many queries or keys, the copies may limit a Hopper kernel, and not its products.
MAX_COPY_BOUND_LENGTH = 512


def choose_instance(call: Call, family: str, gpu: Gpu) -> tuple[ForwardInstance, int]:
    arch, dtype, dims = ARCHS[gpu.capability.major], dtype_name(call.q.dtype), (call.q.shape[3], call.v.shape[3])
    able = _candidates(family, arch, dtype, _scope(call), *dims, _is_deep(call, family, gpu))
    able = fullest(able, gpu)
    if isinstance(able[0], Float32Forward) and not able[0].deep:
        times = {x: best_split(x, workload(call, x.tile_rows), gpu) for x in able if isinstance(x, Float32Forward)}
        fastest = min(times, key=lambda x: times[x][0])
        return fastest, times[fastest][1]
    if family == "sm90" and able[0].scope == PLAIN and may_be_copy_bound(call):
        tilings = _hopper_tilings(dtype, *dims)
    elif family == "sm90" and call.mask_facts is None and may_be_short(call, gpu):
        tilings = able
    else:
        tilings = [min(able, key=lambda x: _long_time(call, x, gpu))]
    if may_be_short(call, gpu) and call.strategy != "sm90":
        tilings = [*tilings, *_small_tilings(arch, dtype, max(dims))]
    return tilings[0] if len(tilings) == 1 else min(tilings, key=lambda x: nanoseconds(call, x, gpu)), 1


def _long_time(call: Call, instance: ForwardInstance, gpu: Gpu) -> float:
    return relative_time(
        instance, thinned(workload(call, instance.tile_rows), call.visited_share(instance.tile_rows)), gpu
    )


def may_be_copy_bound(call: Call) -> bool:
    """Smaller blocks would spread over all SMs, so a call with a margin never counts."""
    has_tiles = call.q.dtype.itemsize == 2 and max(call.q.shape[3], call.v.shape[3]) <= SLICE_COLUMNS
    return has_tiles and not call.sm_margin and min(call.queries, call.capacity) <= MAX_COPY_BOUND_LENGTH


def may_be_short(call: Call, gpu: Gpu) -> bool:
    """Small tiles can win only if there are more heads than SMs, and one side would leave large ones part empty."""
    return (
        may_be_copy_bound(call)
        and _tiles(call, short.LARGE_TILE) > gpu.multiprocessors
        and min(call.queries, call.capacity) <= 2 * short.LARGE_TILE
    )


def _tiles(call: Call, rows: int) -> int:
    return call.sequences * call.heads * ceil_div(call.queries, rows)


def _is_deep(call: Call, family: str, gpu: Gpu) -> bool:
    """In float32, a cluster beats two passes over V too, if the GPU is full without splitting the keys."""
    if call.q.dtype.itemsize == 4 and family == "sm90" and call.q.shape[3] > FLOAT32_SLICE_COLUMNS:
        return call.q.shape[3] > SLICE_COLUMNS or _tiles(call, WARPGROUP_ROWS) >= gpu.multiprocessors // 2
    return bool(call.q.shape[3] > SLICE_COLUMNS)


@cache
def _hopper_tilings(dtype: str, head_dim: int, value_dim: int) -> list[ForwardInstance]:
    """A wider instance may have fewer boxes to copy."""
    own, wider = (
        _candidates("sm90", "9.0a", dtype, PLAIN, round_up(head_dim, step), round_up(value_dim, step), False)
        for step in (1, 64)
    )
    single = [x for x in SM90_SHORT_FORWARD if (x.dtype, x.head_dim) == (dtype, wider[0].head_dim)]
    return list(dict.fromkeys([*own, *wider, *single]))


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


@cache
def _candidates(
    family: str, arch: str, dtype: str, scope: int, head_dim: int, value_dim: int, deep: bool
) -> list[ForwardInstance]:
    able = [x for x in FORWARD if (x.family, x.arch, x.dtype) == (family, arch, dtype) and x.scope >= scope]
    able = [x for x in able if x not in SHORT_FORWARD + SM90_SHORT_FORWARD and x.deep == deep]
    if deep and (family, dtype) == ("sm90", "float32"):
        return [min(able, key=lambda x: _cluster_columns(x, max(head_dim, value_dim)))]
    # A biased kernel takes no bits.
    return smallest_fitting([x for x in able if x.scope != BIASED or scope == BIASED], head_dim, value_dim)


def _cluster_columns(instance: ForwardInstance, widest: int) -> float:
    """A cluster's blocks are a power of two, so some of its columns may lie idle."""
    blocks = max(1 << (ceil_div(widest, instance.head_dim) - 1).bit_length(), 2)
    return blocks * instance.head_dim if blocks <= MAX_CLUSTER else math.inf


def smallest_fitting(able: list[ForwardInstance], head_dim: int, value_dim: int) -> list[ForwardInstance]:
    """Return the tilings of the smallest head sizes that hold these."""
    value_dim = min(value_dim, max(x.value_dim for x in able))
    fitting = [x for x in able if x.deep or (x.head_dim >= head_dim and x.value_dim >= value_dim)]
    smallest = min(map(_size, fitting))
    return [x for x in fitting if _size(x) == smallest]


def fullest(tilings: list[ForwardInstance], gpu: Gpu) -> list[ForwardInstance]:
    """Of several tilings on mma.sync, keep the first that gives an SM the most warps."""
    if len(tilings) == 1 or not isinstance(tilings[0], Sm80Forward):
        return tilings
    return [
        max((x for x in tilings if isinstance(x, Sm80Forward)), key=lambda x: x.block_warps * gpu.resident_blocks(x))
    ]


def _size(instance: ForwardInstance) -> tuple[int, int]:
    """The softmax limits Hopper's kernels up to head size 64, so there the better tiling counts for more."""
    return max(instance.head_dim + instance.value_dim, 128 * isinstance(instance, Sm90Forward)), instance.scope
