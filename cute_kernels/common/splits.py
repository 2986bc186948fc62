"""Merging the splits of the keys, in a fixed order.

A thread takes four columns of a row, and a few splits; lanes that differ in their high bits take the other splits.
Each split brings its output, its largest score and its total weight relative to that. An lse in their place would round
the weights.
"""

import math

import cutlass.cute as cute
from cutlass import Float32, Int32

from .fragments import Reduction, add, fold, select
from .softmax import Closed, exp, origin_for

LOADS_AT_ONCE = 4

Split = tuple[Float32, Float32, list[Float32]]


def make_state() -> cute.Tensor:
    """Four columns' sums, their total weight, and the row's largest score."""
    state = cute.make_rmem_tensor(6, Float32)
    state.fill(0.0)
    state[5] = Float32(-math.inf)
    return state


def _across_splits(value: Float32, combine: Reduction, column_lanes: Int32) -> Float32:
    for distance in (1, 2, 4, 8, 16):
        value = select(column_lanes <= distance, combine(value, cute.arch.shuffle_sync_bfly(value, distance)), value)
    return value


def merge(state: cute.Tensor, splits: list[Split], column_lanes: Int32) -> None:
    row_max = _across_splits(
        fold([state[5], *(row_max for row_max, _, _ in splits)], cute.arch.fmax), cute.arch.fmax, column_lanes
    )
    origin = origin_for(row_max)
    decay = exp(state[5] - origin)
    weights = [row_sum * exp(own - origin) for own, row_sum, _ in splits]
    for column in range(4):
        terms = [weight * values[column] for weight, (_, _, values) in zip(weights, splits, strict=True)]
        state[column] = state[column] * decay + fold(terms, add)
    state[4], state[5] = state[4] * decay + fold(weights, add), row_max


def finish(state: cute.Tensor, column_lanes: Int32) -> tuple[list[Float32], Float32]:
    *sums, row_sum = (_across_splits(state[index], add, column_lanes) for index in range(5))
    closed = Closed.of(state[5], row_sum, Float32(-math.inf))
    return [value * closed.factor for value in sums], closed.lse()
