"""How a tile of keys is cut up where there are too few tiles for the SMs. Each cut sums its gradients apart."""

from __future__ import annotations

from ...runtime.device import Gpu
from ...runtime.instances import FusedBackward
from ...runtime.tiling import ceil_div
from ..call import Call
from .sizes import keys_per_query, mean_lengths, slots

# In the time that a tile of keys takes for so many queries: a part's start, store and sum, and the sums' launch.
PART_QUERIES, SUM_QUERIES = 200, 512
# At the end, the SMs idle for about this share of the longest tile.
IDLE_SHARE = 0.8
# With more tiles for each SM, parts gain too little for their memory.
MAX_WAVES_WITH_PARTS = 6
# The same for shares, which also need the fused kernel for masks. That is so much slower.
MAX_WAVES_WITH_SHARES, SHARING_SLOWDOWN = 2, 1.1
# Each share's gradient is rounded, and a thread adds them in turn.
MAX_SHARES = 64
# A tile takes a block for so many bytes of a row.
SLICE_BYTES = 512


def choose_parts(call: Call, gpu: Gpu) -> int:
    """A tile of keys takes the heads of its group in turn. A part has only some of them."""
    group, (queries, keys) = call.group, mean_lengths(call)
    waves = call.k.shape[-2] * slots(call, call.capacity, FusedBackward.tile_rows) / gpu.multiprocessors
    if waves > MAX_WAVES_WITH_PARTS:
        return 1
    mean = queries * keys_per_query(call) / keys

    def time(parts: int) -> float:
        longest = min(2 * mean, queries) * group / parts
        summing = (waves * parts * PART_QUERIES + SUM_QUERIES) * (parts > 1)
        return float(max(waves * mean * group + IDLE_SHARE * longest, longest) + summing)

    return min((parts for parts in range(1, group + 1) if group % parts == 0), key=time)


def choose_shares(call: Call, parts: int, gpu: Gpu) -> int:
    """A share has only some of a part's queries."""
    tiles = call.k.shape[-2] * parts * slots(call, call.capacity, FusedBackward.tile_rows)
    slices = ceil_div(max(call.q.shape[-1], call.v.shape[-1]) * call.q.dtype.itemsize, SLICE_BYTES)
    workers, (queries, keys) = max(gpu.multiprocessors // slices, 1), mean_lengths(call)
    if tiles > MAX_WAVES_WITH_SHARES * workers:
        return 1
    mean = queries * keys_per_query(call) / keys * call.group / parts
    longest = min(2 * mean, queries * call.group / parts)

    def time(shares: int) -> float:
        waves = ceil_div(tiles * shares, workers)
        busiest = max(waves * mean, longest) / shares + waves * PART_QUERIES
        return float(busiest * (SHARING_SLOWDOWN if shares > 1 else 1) + SUM_QUERIES * (parts * shares > 1))

    fitting = (waves * workers // tiles for waves in range(1, 2 * MAX_WAVES_WITH_SHARES + 1))
    return min((1, *(min(x, MAX_SHARES) for x in fitting if x)), key=time)
