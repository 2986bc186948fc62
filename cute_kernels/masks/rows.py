"""Finds each row's shift: what the kernels subtract from a floating mask's values before they add them to the scores.

A row that is wholly at -1e9 has the softmax of its scores in float64, but float32 would round them away. So a row that
is not anchored (`summary.py`) is shifted by its highest value. Where float64 would lose the scores too, it is not.
"""

import math

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common.access import store
from ..common.elements import load_float
from ..common.fragments import across_lanes, fold, select
from ..common.visibility import Visibility
from ..instances import ANCHOR_VALUE
from .arguments import CELL_SHIFT, Mask
from .summary import HAS_UNANCHORED_ROWS, Summary

LOADS_AT_ONCE = 8


def _highest(mask: Mask, start: Int64, keys: list[Int32]) -> Float32:
    values = [load_float(start + Int64(key) * mask.values.key_stride, mask.kind, Boolean(True)) for key in keys]
    return across_lanes(fold(values, cute.arch.fmax), cute.arch.fmax, 32)


def _highest_from(mask: Mask, start: Int64, key: Int32, last: Int32) -> Float32:
    own = key + cute.arch.lane_idx()
    return _highest(mask, start, [cutlass.min(own + 32 * index, last) for index in range(LOADS_AT_ONCE)])


@cute.jit
def find_shift(
    mask: Mask, summary: Summary, visibility: Visibility, limit: Float32, sequence: Int32, head: Int32, query: Int32
) -> None:
    """A warp takes the row. No shift is larger in size than `limit`."""
    lane, start = cute.arch.lane_idx(), mask.values.at(sequence, head, query)
    key, last = cutlass.max(visibility.first_key(query), 0), visibility.key_count(query) - 1
    highest = Float32(-math.inf)
    if key <= last:
        # Most rows have an anchor on the diagonal, or among a few keys that are spread over all.
        diagonal = cutlass.max(cutlass.min(query + visibility.keys - visibility.queries, last), key)
        spread = cutlass.min(key + lane * ((last - key + 30) >> 5), last)
        highest = _highest(mask, start, [diagonal, spread])
    while (key <= last) & ~(highest > ANCHOR_VALUE):
        highest = cute.arch.fmax(highest, _highest_from(mask, start, key, last))
        key += 32 * LOADS_AT_ONCE
    unanchored = (highest <= ANCHOR_VALUE) & (highest != -math.inf)
    shift = select(unanchored & (-highest < limit), highest, Float32(0.0))
    store("global", mask.shifts.at(sequence, head) + 4 * Int64(query), [shift], lane == 0)
    if unanchored & (lane == 0):
        store("global", summary.unanchored.at(sequence, head, query >> CELL_SHIFT), [Int32(1)])
        summary.raise_to(HAS_UNANCHORED_ROWS, Int32(1), Boolean(True))
