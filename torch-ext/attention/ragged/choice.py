"""Which kernels share a ragged call's sequences."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import torch

from .._gpu import Gpu
from .._instances import ARCHS, GENERAL, PLAIN, RAGGED, WINDOWED, ForwardInstance
from .._operand import dtype_name
from .._tiling import MAX_COUNT, Workload, ceil_div, round_up
from ..exact.choice import relative_time, smallest_fitting
from ..exact.problem import UNBOUNDED
from .problem import UNKNOWN, Problem

DECODE_TILE_ROWS = 16
# Queries times the heads of a group. Each further tile of rows reads the keys again, from L2.
DECODE_ROWS = 2 * DECODE_TILE_ROWS
# Where only a sequence's own sizes may count, so few queries or rows are packed.
PACKED_QUERIES, PACKED_ROWS = 16, 64
# On an H100, what a score of a packed tile costs beside one of each family's whole tiles, and its launches in scores.
PACKED_COSTS, PACKED_OVERHEAD = {"sm90": 5.5, "sm80": 2.0}, 21000
# A shorter box of keys would cost the producer more instructions than it has time for.
MIN_BOX_ROWS = 8


class Division(NamedTuple):
    """Sequences of up to `few_queries` go to `split`, and the others to `whole`."""

    whole: ForwardInstance | None
    split: ForwardInstance | None
    few_queries: int


def longest(problem: Problem) -> tuple[int, int]:
    """The most queries of a sequence, and the most keys that they see."""
    hints = ((problem.max_seqlen_q, problem.queries), (problem.max_seqlen_k, problem.capacity))
    queries, keys = (bound if hint == UNKNOWN else max(min(hint, bound), 1) for hint, bound in hints)
    return queries, keys if problem.window_left == UNBOUNDED else min(keys, queries + problem.window_left)


def box_rows(problem: Problem, instance: ForwardInstance) -> int:
    """The keys in one TMA copy. With pages it is a power of two."""
    if problem.block_table is None:
        return instance.tile_keys
    common = math.gcd(problem.k.shape[1], instance.tile_keys)
    return common & -common


def divide(problem: Problem, family: str, gpu: Gpu) -> Division:
    """With `num_splits`, a sequence's kernel depends on nothing but its own number of queries."""
    queries, chosen = longest(problem)[0], problem.num_splits == 0
    kind = _kind(problem, gpu)
    packed = _candidates("sm80", GENERAL, False, *kind)[0]
    if packed.dtype == "float32":
        return Division(None, packed, MAX_COUNT)
    decode, few = _candidates("sm80", GENERAL, True, *kind)[0], max(DECODE_ROWS // problem.group, 1)
    if queries <= few:
        return Division(None, decode, MAX_COUNT)

    short = queries <= PACKED_QUERIES or queries * problem.group <= PACKED_ROWS
    asked = not problem.varlen and (problem.num_splits > 1 or short)
    if _packing_pays(problem, packed, family, gpu) if chosen else asked:
        return Division(None, packed, MAX_COUNT)

    scope = PLAIN if problem.window_left == UNBOUNDED else WINDOWED
    scope = GENERAL if problem.softcap or problem.dropout_p or problem.alibi_slopes is not None else scope
    whole = _best_tiling(problem, _candidates(family, scope, False, *kind), gpu)
    if family == "sm90" and box_rows(problem, whole) < MIN_BOX_ROWS:
        whole = _candidates("sm80", scope, False, *kind)[0]
    # Without a cache, a sequence of few queries has few keys, and is not worth two more launches.
    cached = problem.block_table is not None or problem.capacity > problem.queries
    shortest = problem.queries - (problem.sequences - 1) * queries
    if problem.varlen and (not chosen or (cached and shortest <= few)):
        return Division(whole, decode, few)
    return Division(whole, None, -1)


def undivided(problem: Problem, family: str, gpu: Gpu) -> Division:
    """For a call without options, whose sequences are all taken as long."""
    return Division(_best_tiling(problem, _candidates(family, PLAIN, False, *_kind(problem, gpu)), gpu), None, -1)


def beats_dense(problem: Problem, division: Division) -> bool:
    """For sequences that are all alike. The dense float32 kernels split the keys too, but pack no heads."""
    if problem.q.dtype == torch.float32:
        return problem.group > 1 and problem.queries * problem.group <= PACKED_ROWS
    return division.split is not None


def _kind(problem: Problem, gpu: Gpu) -> tuple[str, str, int, int]:
    return ARCHS[gpu.capability.major], dtype_name(problem.q.dtype), problem.q.shape[-1], problem.v.shape[-1]


def _packing_pays(problem: Problem, packed: ForwardInstance, family: str, gpu: Gpu) -> bool:
    """Packed tiles are slower, but have less padding, and their splits fill the SMs."""
    queries, keys = longest(problem)
    scores = problem.sequences * problem.k.shape[-2] * round_up(queries * problem.group, packed.tile_rows) * keys
    whole = Workload(problem.sequences * problem.heads, problem.group, queries, keys, False).busiest_scores(
        gpu, 128, 128
    )
    return PACKED_COSTS[family] * (scores / gpu.multiprocessors + PACKED_OVERHEAD) < whole


def _best_tiling(problem: Problem, tilings: list[ForwardInstance], gpu: Gpu) -> ForwardInstance:
    """For sequences of the mean length."""
    if problem.num_splits:
        return tilings[0]
    queries, keys = longest(problem)
    if problem.varlen:
        mean = ceil_div(problem.queries, problem.sequences)
        queries, keys = min(queries, mean), max(keys - max(queries - mean, 0), 1)
    causal = problem.causal and problem.window_left == UNBOUNDED
    work = Workload(problem.sequences * problem.heads, problem.group, queries, keys, causal)
    return min(tilings, key=lambda x: relative_time(x, work, gpu))


@cache
def _candidates(
    family: str, scope: int, decoding: bool, arch: str, dtype: str, head_dim: int, value_dim: int
) -> list[ForwardInstance]:
    able = [
        x
        for x in RAGGED
        if (x.family, x.arch, x.dtype, x.tile_rows == DECODE_TILE_ROWS) == (family, arch, dtype, decoding)
        and x.scope >= scope
    ]
    return smallest_fitting(able, head_dim, value_dim)
