"""Which weights dropout keeps. torch-ext/attention/exact/dropout.py has the same hash.

Each weight has its own hash, so that any tiling, transposed or packed, finds the same. A key is named by its distance
from the key that the first query is aligned with, which stays the same when earlier keys are skipped.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from .access import load_if
from .fragments import column_offset, first_column, select

STRIDE = 0x9E3779B9


def _mix(state: Uint32, number: Int32) -> Uint32:
    state += Uint32(number) * Uint32(STRIDE)
    state = (state ^ (state >> 16)) * Uint32(0x7FEB352D)
    return (state ^ (state >> 15)) * Uint32(0x846CA68B)


class Dropout(NamedTuple):
    seed: Int64  # the address of 64 bits, or 0 for no dropout
    threshold: Int64  # the least hash that is kept
    keep_scale_bits: Int64  # of a float32: 1 / (1 - p)

    @property
    def keep_scale(self) -> Float32:
        return Int32(self.keep_scale_bits).bitcast(Float32)

    def states(self, sequence: Int32, head: Int32, queries: Sequence[Int32]) -> list[Uint32]:
        low, high = (_mix(_mix(Uint32(x), sequence), head) for x in load_if(self.seed != 0, self.seed, Int32(0), 2))
        return [_mix(low, query) + high for query in queries]

    def keeps(self, state: Uint32, distance: Int32) -> Boolean:
        return _mix(state, distance) >= Uint32(self.threshold)


class OwnRows(NamedTuple):
    """A thread's two rows in a forward kernel."""

    sequence: Int32
    heads: tuple[Int32, ...]
    queries: tuple[Int32, ...]
    middle: Int32

    def drop_floats(self, dropout: Dropout, weights: cute.Tensor, first_key: Int32) -> None:
        """The weights that are kept are scaled up here too."""
        # Seeming to depend on the key, no part of the hash is kept in a register between steps.
        zero = first_key >> 31
        distance = first_key + first_column() - (self.middle | zero)
        for row, (head, query) in enumerate(zip(self.heads, self.queries, strict=True)):
            (state,) = dropout.states(self.sequence | zero, head | zero, [query | zero])
            for column in range(cute.size(weights, [1])):
                kept = dropout.keeps(state, distance + column_offset(column))
                weights[row, column] = select(kept, weights[row, column] * dropout.keep_scale, Float32(0.0))

    def drop(self, dropout: Dropout, weights: cute.Tensor, first_key: Int32) -> None:
        """The weights are packed in pairs."""
        distance = first_key + first_column() - self.middle
        for row, (head, query) in enumerate(zip(self.heads, self.queries, strict=True)):
            (state,) = dropout.states(self.sequence, head, [query])
            for block in range(cute.size(weights, [1])):
                for half, others in enumerate((-(2**16), 2**16 - 1)):
                    pair = weights[row, block]
                    weights[row, block] = select(dropout.keeps(state, distance + 8 * block + half), pair, pair & others)
