"""What the host knows of a backward call's sizes, with offsets or without."""

from __future__ import annotations

import math

from ...runtime.tiling import ceil_div, round_up
from ..call import UNBOUNDED, Call
from ..short import Sweep


def batch_size(call: Call) -> int:
    """With offsets, all sequences lie in a batch of one."""
    return 1 if call.varlen else call.sequences


def slots(call: Call, rows: int, tile_rows: int) -> int:
    """Count the tiles that a head's queries or keys may have. `rows` is the length of their tensor."""
    return rows // tile_rows + call.sequences if call.varlen else call.sequences * ceil_div(rows, tile_rows)


def mean_lengths(call: Call) -> tuple[float, float]:
    """Average over the tokens, as far as the host can know that, since one long sequence outweighs many short ones."""
    if not call.varlen:
        return call.queries, call.capacity
    sides = ((call.queries, call.max_seqlen_q), (call.capacity, call.max_seqlen_k))
    queries, keys = (max(rows / call.sequences, min(longest, rows) ** 2 / rows) for rows, longest in sides)
    return queries, keys


def sweeps(call: Call, step_queries: int, cuts: tuple[int, int]) -> tuple[Sweep, Sweep]:
    """Describe the work of the kernel for Q, and that of the one for K and V. `cuts` are its parts and shares."""
    (queries, keys), (parts, shares) = map(math.ceil, mean_lengths(call)), cuts
    batch_heads, members = call.sequences * call.heads, call.group // parts
    own, most_own = ceil_div(queries, shares), ceil_div(max(queries, call.max_seqlen_q), shares)
    streamed, most_streamed = round_up(own, step_queries) * members, most_own * members
    return (
        Sweep(batch_heads, queries, keys, max(keys, call.max_seqlen_k), call.causal),
        Sweep(batch_heads // members * shares, keys, streamed, most_streamed, call.causal * members),
    )


def keys_per_query(call: Call) -> float:
    """Count the keys that a query sees in the middle of a sequence of average length."""
    queries, keys = mean_lengths(call)
    middle = queries / 2 if call.top_left else keys - queries / 2
    left, right = (math.inf if x == UNBOUNDED else x for x in (call.window_left, call.window_right))
    return min(middle + (0 if call.causal else right), keys) - max(middle - left, 0)
