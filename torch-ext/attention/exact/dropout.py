"""Which weights dropout keeps. cute_kernels/common/dropout.py has the same hash."""

from __future__ import annotations

import torch
from torch import Tensor

_BITS = 2**32 - 1


def keep_scale(dropout_p: float) -> float:
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


def kept(dropout_p: float, seed: Tensor, sequences: range, heads: int, queries: range, distances: range) -> Tensor:
    """Return (B, H, queries, keys) in bool. A key's distance is its number less Sk - Sq."""
    sequence, head, query, distance = (
        torch.arange(x.start, x.stop, device=seed.device).view(-1, *[1] * trailing)
        for x, trailing in zip((sequences, range(heads), queries, distances), (3, 2, 1, 0))
    )
    low, high = (_mix(half, sequence) for half in (seed, seed >> 32))
    query_words = (_mix(_mix(low, head), query) + _mix(high, head)) & _BITS | 1
    key_words = _mix(_mix(~high, 1), distance) | 1
    # With one factor signed, the product fits int64.
    return query_words * (key_words - (key_words >> 31 << 32)) & _BITS >= drop_threshold(dropout_p)


def drop_threshold(dropout_p: float) -> int:
    return min(round(dropout_p * 2**32), _BITS)


def _mix(state: Tensor, number: Tensor | int) -> Tensor:
    """This is 32-bit arithmetic, done in int64."""
    state = (state + (number * 0x9E3779B9 & _BITS)) & _BITS
    state = (state ^ (state >> 16)) * 0x7FEB352D & _BITS
    return (state ^ (state >> 15)) * (0x846CA68B - 2**32) & _BITS
