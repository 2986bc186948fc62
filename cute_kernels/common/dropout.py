"""Which weights dropout keeps. torch-ext/attention/exact/dropout.py has the same hash.

Each query and each key is hashed to an odd word, and a weight is kept if the product of its two words is high enough.
That costs one multiplication for each weight, and any tiling, transposed or packed, finds the same. Within a row or a
column the choices are independent, since an odd factor permutes the words.

A key is named by its distance from the key that the first query is aligned with, which stays the same when earlier
keys are skipped.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from .access import load_if
from .fragments import first_row, select

STRIDE = 0x9E3779B9
# A shuffle with this operand keeps the low two bits of its own lane's number.
SAME_COLUMNS = 3 << 8 | 31

# A row and a column of a thread's fragment, and whether that weight is kept.
Choices = Iterator[tuple[int, int, Boolean]]


def _mix(state: Uint32, number: Int32 | int) -> Uint32:
    state += Uint32(number) * Uint32(STRIDE)
    state = (state ^ (state >> 16)) * Uint32(0x7FEB352D)
    return (state ^ (state >> 15)) * Uint32(0x846CA68B)


def _query_word(seeds: Sequence[Uint32], head: Int32, query: Int32) -> Uint32:
    low, high = (_mix(x, head) for x in seeds)
    return (_mix(low, query) + high) | 1


def _key_word(seeds: Sequence[Uint32], distance: Int32) -> Uint32:
    return _mix(_mix(~seeds[1], 1), distance) | 1


class Dropout(NamedTuple):
    seed: Int64  # the address of 64 bits, or 0 for no dropout
    threshold: Int64  # the least product that is kept
    keep_scale_bits: Int64  # of a float32: 1 / (1 - p)

    @property
    def keep_scale(self) -> Float32:
        return Int32(self.keep_scale_bits).bitcast(Float32)

    def by_queries(
        self, sequence: Int32, heads: Sequence[Int32], queries: Sequence[Int32], distance: Int32, count: int
    ) -> Choices:
        """A thread has `count` columns of a tile whose first key lies at `distance`. A whole warp must call this."""
        seeds = self._seeds(sequence)
        rows = [_query_word(seeds, *place) for place in zip(heads, queries, strict=True)]
        return self._choose(rows, partial(_key_word, seeds), distance, count)

    def by_keys(self, sequence: Int32, head: Int32, distances: Sequence[Int32], query: Int32, count: int) -> Choices:
        """Do the same for a tile whose rows are keys, and whose first column is `query`."""
        seeds = self._seeds(sequence)
        return self._choose([_key_word(seeds, x) for x in distances], partial(_query_word, seeds, head), query, count)

    def _seeds(self, sequence: Int32) -> list[Uint32]:
        return [_mix(Uint32(x), sequence) for x in load_if(self.seed != 0, self.seed, Int32(0), 2)]

    def _choose(self, rows: list[Uint32], word_of: Callable[[Int32], Uint32], first: Int32, count: int) -> Choices:
        """Eight lanes have the same columns, so each hashes an eighth of them."""
        for column in range(count):
            block, half = divmod(column, 2)
            if column % 16 == 0:
                own = [word_of(first + 2 * cute.arch.lane_idx() + (8 * block + x)) for x in range(2)]
            word = cute.arch.shuffle_sync(own[half], 4 * (block % 8), mask_and_clamp=SAME_COLUMNS)
            for row, other in enumerate(rows):
                yield row, column, word * other >= Uint32(self.threshold)


def as_bits(choices: Choices) -> list[Int32]:
    """The bits are in the order of a fragment that is viewed `by_rows`."""
    words: list[Int32] = []
    for index, (_, _, kept) in enumerate(choices):
        word = words.pop() if index % 32 else Int32(0)
        words.append(select(kept, word | _bit(index), word))
    return words


def is_set(words: list[Int32], index: int) -> Boolean:
    return words[index // 32] & _bit(index) != 0


def _bit(index: int) -> int:
    return -(2**31) if index % 32 == 31 else 1 << index % 32


def own_distances(warp_row: Int32, middle: Int32) -> list[Int32]:
    """Return the distances of a thread's two rows, where those are keys."""
    return [warp_row + first_row() + done - middle for done in (0, 8)]


class OwnRows(NamedTuple):
    """A thread's two rows in a forward kernel."""

    sequence: Int32
    heads: tuple[Int32, ...]
    queries: tuple[Int32, ...]
    middle: Int32

    def drop_floats(self, dropout: Dropout, weights: cute.Tensor, first_key: Int32) -> None:
        """The weights that are kept are scaled up here too."""
        for row, column, kept in self.choices(dropout, first_key, cute.size(weights, [1])):
            weights[row, column] = select(kept, weights[row, column] * dropout.keep_scale, Float32(0.0))

    def drop(self, dropout: Dropout, weights: cute.Tensor, first_key: Int32) -> None:
        """The weights are packed in pairs."""
        for row, column, kept in self.choices(dropout, first_key, 2 * cute.size(weights, [1])):
            pair = weights[row, column // 2]
            weights[row, column // 2] = select(kept, pair, pair & (2**16 - 1 if column % 2 else -(2**16)))

    def choices(self, dropout: Dropout, first_key: Int32, count: int) -> Choices:
        # Seeming to depend on the key, no part of the hash is kept in a register between steps.
        zero = first_key >> 31
        heads, queries = ([x | zero for x in own] for own in (self.heads, self.queries))
        return dropout.by_queries(self.sequence | zero, heads, queries, first_key - (self.middle | zero), count)
