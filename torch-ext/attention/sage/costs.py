"""A model of the exact and the quantized call's times, for choosing between them."""

from __future__ import annotations

from typing import NamedTuple

from ..exact.call import Call
from ..exact.dense.estimates import relative_time, thinned
from ..runtime.device import HOPPER, Gpu
from ..runtime.instances import PLAIN, SM90_FORWARD, SPARSE
from ..runtime.tiling import Workload, ceil_div
from .formats import QUANTIZED_ROWS, Arithmetic
from .masks import MASKED_ROWS, slowdown, visited_share
from .tilings import OVERHEAD_KEYS, choose_tiling

# An H100's speeds.
EXACT_SCORES_PER_US = {64: 15000.0, 96: 11900.0, 128: 11100.0}  # of one SM, with a tiling of speed 1
BYTES_PER_US = 2.7e6
QUANTIZING_US = 24.0  # whatever the size, the guard's launches included
LISTING_US = 6.0  # a mask's tiles are listed a second time, for the guard's exact kernel
MASKED_MARGIN = 1.02  # a mask's tiles are uneven, so the model knows less
# The same for one SM of any other GPU. These are estimates from data sheets: 8-bit products run twice as fast.
MMA_OPERATIONS_PER_US, MMA_BYTES_PER_US = 1.5e6, 1.0e4
MMA_GAINS = {"fp16": 1.2, "fp8": 1.8}


class Packed(NamedTuple):
    """What the host knows of packed sequences. The longest lengths are hints."""

    sequences: int
    longest_queries: int
    longest_keys: int

    def typical(self, total: int, longest: int) -> int:
        """Estimate the length of a token's sequence on average, if all but the longest are alike."""
        longest = min(max(longest, ceil_div(total, self.sequences)), total)
        return ceil_div(longest**2 + (total - longest) ** 2 // max(self.sequences - 1, 1), total)


def quantizing_pays(call: Call, packed: Packed | None, gpu: Gpu, head_dim: int, arithmetic: Arithmetic) -> bool:
    q, v, causal, masked = call.q, call.v, call.causal, call.has_mask
    if 0 in (*q.shape, *v.shape) or (packed is not None and packed.sequences == 0):
        return False
    sequences, queries, heads, q_columns = q.shape
    _, keys, kv_heads, v_columns = v.shape
    read = written = sequences * keys
    if packed is not None:
        written += packed.sequences * QUANTIZED_ROWS
        total, queries = queries, packed.typical(queries, packed.longest_queries)
        sequences, keys = round(total / queries), packed.typical(keys, packed.longest_keys)
        keys = min(keys, queries) if causal else keys
    whole = Workload(sequences * heads, heads // kv_heads, queries, keys, causal)

    def visited(tile_rows: int) -> Workload:
        return thinned(whole, visited_share(call, tile_rows)) if masked else whole

    work, fixed = visited(MASKED_ROWS), QUANTIZING_US + masked * LISTING_US
    # K is read once and V twice, and both are written once.
    moved = kv_heads * (read * 2 * (q_columns + 2 * v_columns) + written * (2 if arithmetic.fp8 else 3) * head_dim)
    if gpu.capability != HOPPER:
        exact = visited(64).busiest_scores(gpu, 128, 64) * 4 * max(q_columns, v_columns, 64) / MMA_OPERATIONS_PER_US
        scores = work.busiest_scores(gpu, 128, 64, OVERHEAD_KEYS)
        attending = scores * 4 * head_dim / MMA_OPERATIONS_PER_US / MMA_GAINS[arithmetic.values] * slowdown(call)
        return fixed + moved / (MMA_BYTES_PER_US * gpu.multiprocessors) + attending < exact
    able = [x for x in SM90_FORWARD if x.scope == (SPARSE if masked else PLAIN) and x.head_dim in EXACT_SCORES_PER_US]
    exact_dim = min(x.head_dim for x in able if x.head_dim >= max(q_columns, v_columns))
    exact_scores = min(relative_time(x, visited(x.tile_rows), gpu) for x in able if x.head_dim == exact_dim)
    attending = choose_tiling("fp8", head_dim, work, gpu, masked)[0].microseconds(work, gpu) * slowdown(call)
    margin = MASKED_MARGIN if masked else 1
    return margin * (fixed + moved / BYTES_PER_US + attending) < exact_scores / EXACT_SCORES_PER_US[exact_dim]
