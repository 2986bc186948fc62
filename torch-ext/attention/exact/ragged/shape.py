"""All that the choice of ragged kernels and of their grids depends on."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ...runtime.instances import GENERAL, PLAIN, WINDOWED
from ..call import UNBOUNDED, UNKNOWN, Call

# With few queries, keys are counted in runs that divide a decode's steps. So a growing cache seldom has a new shape.
KEY_RUN = 32


class Shape(NamedTuple):
    sequences: int
    queries: int  # of each sequence, or with offsets of all together
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    most_queries: int  # of one sequence
    most_keys: int  # that its queries see
    page_run: int  # keys that surely lie together, from any multiple of so many on; 0 without pages
    varlen: bool
    has_cache: bool  # there may be far more keys than queries
    uneven: bool  # each sequence's keys are counted on the GPU
    causal: bool
    windowed: bool  # on the left
    scope: int
    num_splits: int
    masked: bool = False
    fp8: bool = False  # whether K and V are in e4m3; `dtype` is Q's
    alters_weights: bool = False  # by dropout or ALiBi

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def key_bytes(self) -> int:
        """The size of a row of K and one of V."""
        return (self.head_dim + self.value_dim) * (1 if self.fp8 else self.dtype.itemsize)


def shape_of(call: Call) -> Shape:
    (queries, heads, head_dim), (kv_heads, value_dim) = call.q.shape[-3:], call.v.shape[-2:]
    sequences, capacity, paged = call.sequences, call.capacity, call.block_table is not None
    most_queries = queries if call.max_seqlen_q == UNKNOWN else max(min(call.max_seqlen_q, queries), 1)
    keys = capacity if call.max_seqlen_k == UNKNOWN else max(min(call.max_seqlen_k, capacity), 1)
    windowed = call.window_left != UNBOUNDED
    keys = min(keys, most_queries + call.window_left) if windowed else keys
    alters_weights = call.dropout_p > 0 or call.alibi_slopes is not None
    return Shape(
        sequences,
        queries,
        heads,
        kv_heads,
        head_dim,
        value_dim,
        call.q.dtype,
        most_queries,
        keys + -keys % KEY_RUN if most_queries <= KEY_RUN else keys,
        page_run(call),
        call.cu_seqlens_q is not None,
        paged or call.cached or capacity > queries,
        sequences > 1 and (call.cache_seqlens or call.cache_leftpad) is not None,
        call.causal,
        windowed,
        GENERAL if call.softcap or alters_weights else WINDOWED if windowed else PLAIN,
        call.num_splits,
        call.has_mask,
        call.is_fp8,
        alters_weights,
    )


def page_run(call: Call) -> int:
    """A sequence's keys may start within a page."""
    if call.block_table is None:
        return 0
    return math.gcd(call.k.shape[1], call.attention_chunk) if call.cache_leftpad is None else 1
