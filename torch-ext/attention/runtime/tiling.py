"""How a persistent kernel's tiles are dealt out to the SMs, and how long that takes."""

from __future__ import annotations

import math
from typing import NamedTuple

from .device import Gpu

# The most rows, keys or tiles: kernels add two such numbers in 32 bits.
MAX_COUNT = 2**30 - 2**10
# Up to this many tiles a block, a fixed order balances well enough and saves zeroing a counter.
MAX_FIXED_ROUNDS = 3
# Each half of L2 keeps its own copy of K and V, and Q and the output pass through as well.
L2_SHARES = 3
# Up to this many tiles a block, the last L2 group's longest tiles would end far too late, so groups are doubled.
MAX_BALANCED_ROUNDS = 16


class Schedule(NamedTuple):
    """The parameters of a kernel's tile order."""

    row_tiles: int
    tiles: int
    l2_group: int  # heads whose tiles are taken together, longest first
    blocks: int
    dynamic: bool  # whether blocks draw tiles from a counter


class Workload(NamedTuple):
    batch_heads: int  # sequences times query heads
    group: int  # query heads for each head of K
    queries: int
    keys: int
    causal: bool

    def busiest_scores(self, gpu: Gpu, tile_rows: int, tile_keys: int, overhead_keys: int = 128) -> float:
        """Count the scores that the busiest SM computes, padding included. Each tile costs `overhead_keys` more."""
        rounds = self.batch_heads * ceil_div(self.queries, tile_rows) / gpu.multiprocessors
        longest = round_up(self.keys, tile_keys) + overhead_keys
        if not self.causal:
            return math.ceil(rounds) * longest * tile_rows
        mean = longest - max(min(self.queries, self.keys) - tile_rows, 0) / 2
        return max(longest, rounds * mean) * tile_rows

    def schedule(self, gpu: Gpu, tile_rows: int, key_bytes: int) -> Schedule:
        """`key_bytes` is the size of a row of K and one of V."""
        row_tiles = ceil_div(self.queries, tile_rows)
        tiles = self.batch_heads * row_tiles
        uneven = row_tiles > 1 and (self.causal or self.queries % tile_rows != 0)
        dynamic = uneven and tiles > MAX_FIXED_ROUNDS * gpu.multiprocessors
        if not (self.causal and uneven):
            l2_group = 1
        elif dynamic:
            cached_kv_heads = gpu.l2_bytes // L2_SHARES // (self.keys * key_bytes)
            l2_group = min(
                balanced(max(cached_kv_heads, 1) * self.group, row_tiles, self.batch_heads, gpu), self.batch_heads
            )
        else:
            l2_group = self.batch_heads
        return Schedule(row_tiles, tiles, l2_group, min(tiles, gpu.multiprocessors), dynamic)


def balanced(l2_group: int, tiles: int, batch_heads: int, gpu: Gpu) -> int:
    """Double an L2 group that is too short: it takes two rounds of causal tiles to outlast the longest."""
    sms = gpu.multiprocessors
    return 2 * l2_group if l2_group * tiles < 2 * sms and batch_heads * tiles <= MAX_BALANCED_ROUNDS * sms else l2_group


def ceil_div(value: int, step: int) -> int:
    return (value + step - 1) // step


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step
