"""Which kernels share a ragged call's sequences."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import torch

from ...runtime.device import Gpu
from ...runtime.instances import ARCHS, FP8, GENERAL, PLAIN, RAGGED, SLICE_COLUMNS, SM90_FP8, ForwardInstance
from ...runtime.operand import dtype_name
from ...runtime.tiling import MAX_COUNT, Workload, ceil_div, round_up
from .. import short
from ..call import E4M3
from ..dense.choice import fullest, smallest_fitting
from ..dense.estimates import relative_time
from .shape import Shape

DECODE_TILE_ROWS = 16
# Queries times the heads of a group. Each further tile of rows reads the keys again, from L2.
DECODE_ROWS = 2 * DECODE_TILE_ROWS
# Where only a sequence's own sizes may count, so few queries or rows are packed.
PACKED_QUERIES, PACKED_ROWS = 16, 64
# On an H100, what a score of a packed tile costs beside one of each family's whole tiles, and its launches in scores.
PACKED_COSTS, PACKED_OVERHEAD = {"sm90": 5.5, "sm80": 2.0}, 21000
# With fewer keys, small dense tiles may beat a decode's. Beside those, packed tiles take so much longer for a score.
MIN_DECODE_KEYS, GATHERING_SLOWDOWN, UNSTAGED_SLOWDOWN = 256, 1.3, 2.0
# A shorter box of keys would cost the producer more instructions than it has time for.
MIN_BOX_ROWS = 8


class Division(NamedTuple):
    """Sequences of up to `few_queries` go to `split`, and the others to `whole`."""

    whole: ForwardInstance | None
    split: ForwardInstance | None
    few_queries: int


def box_rows(shape: Shape, instance: ForwardInstance) -> int:
    """Count the keys in one TMA copy. With pages that is a power of two."""
    if not shape.page_run:
        return instance.tile_keys
    common = math.gcd(shape.page_run, instance.tile_keys)
    return common & -common


def divide(shape: Shape, family: str, gpu: Gpu) -> Division:
    """With `num_splits`, a sequence's kernel depends on nothing but its own number of queries."""
    queries, chosen = shape.most_queries, shape.num_splits == 0
    packed, few = _packed(shape, gpu, decoding=False), max(DECODE_ROWS // shape.group, 1)
    if packed.dtype == "float32":
        return Division(None, packed, MAX_COUNT)
    decode = _packed(shape, gpu, decoding=True)
    if queries <= few:
        return Division(None, decode, MAX_COUNT)

    short = queries <= PACKED_QUERIES or queries * shape.group <= PACKED_ROWS
    asked = not shape.varlen and (shape.num_splits > 1 or short)
    if _packing_pays(shape, packed, family, gpu) if chosen else asked:
        return Division(None, packed, MAX_COUNT)

    whole = _whole(shape, family, gpu)
    if whole is None:
        return Division(None, decode, MAX_COUNT)
    # Without a cache, a sequence of few queries has few keys, and is not worth two more launches.
    shortest = shape.queries - (shape.sequences - 1) * queries
    if shape.varlen and (not chosen or (shape.has_cache and shortest <= few)):
        return Division(whole, decode, few)
    return Division(whole, None, -1)


def undivided(shape: Shape, family: str, gpu: Gpu) -> Division:
    """Treat all sequences as long. The call has no options."""
    return Division(_best_tiling(shape, _candidates(family, PLAIN, False, *_kind(shape, gpu)), gpu), None, -1)


def beats_dense(shape: Shape, division: Division) -> bool:
    """The sequences are all alike. The dense float32 kernels pack no heads, but all except the deep ones split keys."""
    if shape.dtype == torch.float32:
        return (shape.group > 1 or shape.head_dim > SLICE_COLUMNS) and shape.queries * shape.group <= PACKED_ROWS
    return division.split is not None


def packed_nanoseconds(shape: Shape, packed: ForwardInstance, has_values: bool, gpu: Gpu) -> float:
    """Estimate the time. Splits keep all SMs busy, and each thread loads its own values of a mask."""
    sweep = short.Sweep(shape.sequences * shape.kv_heads, shape.queries * shape.group, shape.most_keys, 0)
    score_ns = short.FORWARD_NS[packed.tile_rows][packed.head_dim] * (
        UNSTAGED_SLOWDOWN if has_values else GATHERING_SLOWDOWN
    )
    return sweep.time(packed.tile_rows, packed.tile_keys, score_ns, gpu)


def _packed(shape: Shape, gpu: Gpu, decoding: bool) -> ForwardInstance:
    """In e4m3, the kernel for decoding is the only one on mma.sync."""
    if shape.fp8:
        able: list[ForwardInstance] = [x for x in FP8 if (x.family, x.arch) == ("sm80", ARCHS[gpu.capability.major])]
        return smallest_fitting(able, shape.head_dim, shape.value_dim)[0]
    return _candidates("sm80", GENERAL, decoding, *_kind(shape, gpu), shape.masked)[0]


def _whole(shape: Shape, family: str, gpu: Gpu) -> ForwardInstance | None:
    """Choose the kernel for long sequences, if there is one."""
    kind = _kind(shape, gpu)
    if not shape.fp8:
        whole = _best_tiling(shape, _candidates(family, shape.scope, False, *kind), gpu)
        has_boxes = family == "sm80" or box_rows(shape, whole) >= MIN_BOX_ROWS
        return whole if has_boxes else _candidates("sm80", shape.scope, False, *kind)[0]
    if family == "sm80" or (shape.dtype == E4M3 and shape.alters_weights):
        return None
    able: list[ForwardInstance] = [
        x for x in SM90_FP8 if x.native == (shape.dtype == E4M3) and (x.native or x.scope >= shape.scope)
    ]
    whole = _best_tiling(shape, smallest_fitting(able, shape.head_dim, shape.value_dim), gpu)
    return whole if box_rows(shape, whole) >= MIN_BOX_ROWS else None


def _kind(shape: Shape, gpu: Gpu) -> tuple[str, str, int, int]:
    return ARCHS[gpu.capability.major], dtype_name(shape.dtype), shape.head_dim, shape.value_dim


def _packing_pays(shape: Shape, packed: ForwardInstance, family: str, gpu: Gpu) -> bool:
    """Packed tiles are slower, but have less padding, and their splits fill the SMs."""
    queries, keys, sequences = shape.most_queries, shape.most_keys, shape.sequences
    if shape.varlen and shape.has_cache:
        # Beside decodes, only so many sequences can be chunks of that length.
        sequences = min(max(ceil_div(shape.queries - sequences, queries - 1), 1), sequences)
    scores = sequences * shape.kv_heads * round_up(queries * shape.group, packed.tile_rows) * keys
    whole = Workload(sequences * shape.heads, shape.group, queries, keys, False).busiest_scores(gpu, 128, 128)
    return PACKED_COSTS[family] * (scores / gpu.multiprocessors + PACKED_OVERHEAD) < whole


def _best_tiling(shape: Shape, tilings: list[ForwardInstance], gpu: Gpu) -> ForwardInstance:
    """Choose for sequences of the mean length."""
    tilings = fullest(tilings, gpu)
    if shape.num_splits:
        return tilings[0]
    queries, keys = shape.most_queries, shape.most_keys
    if shape.varlen:
        mean = ceil_div(shape.queries, shape.sequences)
        queries, keys = min(queries, mean), max(keys - max(queries - mean, 0), 1)
    causal = shape.causal and not shape.windowed
    work = Workload(shape.sequences * shape.heads, shape.group, queries, keys, causal)
    workers = {x: gpu._replace(multiprocessors=gpu.multiprocessors // x.tile_blocks) for x in tilings}
    return min((x for x in tilings if workers[x].multiprocessors), key=lambda x: relative_time(x, work, workers[x]))


@cache
def _candidates(
    family: str, scope: int, decoding: bool, arch: str, dtype: str, head_dim: int, value_dim: int, masked: bool = False
) -> list[ForwardInstance]:
    able = [
        x
        for x in RAGGED
        if (x.family, x.arch, x.dtype, x.tile_rows == DECODE_TILE_ROWS) == (family, arch, dtype, decoding)
        and x.scope >= scope
        and x.masked == masked
        and x.deep == (head_dim > SLICE_COLUMNS)
    ]
    return smallest_fitting(able, head_dim, value_dim)
