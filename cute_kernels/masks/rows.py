"""Finds each row's shift: what the kernels subtract from a floating mask's values before they add them to the scores.

A row that is wholly at -1e9 has the softmax of its scores in float64, but float32 would round them away. So a row that
is not anchored (`summary.py`) is shifted by its highest value. Where float64 would lose the scores too, it is not.
"""

import math
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common.access import store
from ..common.elements import load_float
from ..common.fragments import across_lanes, fold, select
from ..common.visibility import Visibility
from ..instances import ANCHOR_VALUE
from .arguments import CELL_SHIFT, Mask
from .summary import Summary

LOADS_AT_ONCE = 8


def _highest_of(mask: Mask, start: Int64, keys: list[Int32], present: Boolean) -> Float32:
    values = [load_float(start + Int64(key) * mask.values.key_stride, mask.kind, present) for key in keys]
    return fold(values, cute.arch.fmax)


def _highest_from(mask: Mask, start: Int64, key: Int32, last: Int32) -> Float32:
    keys = [cutlass.min(key + cute.arch.lane_idx() + 32 * index, last) for index in range(LOADS_AT_ONCE)]
    return across_lanes(_highest_of(mask, start, keys, Boolean(True)), cute.arch.fmax, 32)


class Row(NamedTuple):
    sequence: Int32
    head: Int32
    query: Int32

    def probe(self, mask: Mask, visibility: Visibility, present: Boolean) -> Boolean:
        """Look for an anchor at both ends and on the diagonal, where most rows have one. Say if that settles it."""
        first, last = self._keys(visibility)
        diagonal = cutlass.max(cutlass.min(self.query + visibility.keys - visibility.queries, last), first)
        highest = _highest_of(mask, mask.values.at(*self), [first, diagonal, last], present & (first <= last))
        settled = highest > ANCHOR_VALUE
        self._store_shift(mask, Float32(0.0), present & settled)
        return settled

    @cute.jit
    def scan(self, mask: Mask, summary: Summary, visibility: Visibility, limit: Float32) -> Boolean:
        """A whole warp reads the row, and says whether it is unanchored. No shift is larger in size than `limit`."""
        key, last = self._keys(visibility)
        highest, first_lane = Float32(-math.inf), cute.arch.lane_idx() == 0
        while (key <= last) & ~(highest > ANCHOR_VALUE):
            highest = cute.arch.fmax(highest, _highest_from(mask, mask.values.at(*self), key, last))
            key += 32 * LOADS_AT_ONCE
        unanchored = (highest <= ANCHOR_VALUE) & (highest != -math.inf)
        self._store_shift(mask, select(unanchored & (-highest < limit), highest, Float32(0.0)), first_lane)
        flag = summary.unanchored.at(self.sequence, self.head, self.query >> CELL_SHIFT)
        store("global", flag, [Int32(1)], unanchored & first_lane & (summary.words != 0))
        return unanchored

    def _keys(self, visibility: Visibility) -> tuple[Int32, Int32]:
        """Return the first and the last that it sees."""
        return cutlass.max(visibility.first_key(self.query), 0), visibility.key_count(self.query) - 1

    def _store_shift(self, mask: Mask, shift: Float32, when: Boolean) -> None:
        store("global", mask.shifts.at(self.sequence, self.head) + 4 * Int64(self.query), [shift], when)
