"""Online softmax for float32: the maximum is exact, and each tile's P·V is summed apart from the output.

The tensor cores truncate their sums, which is harmless only over a few terms.
"""

import math
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32

from ..common.fragments import ROWS, across_lanes, add, fold
from ..common.softmax import Closed, exp, origin_for
from .pairs import TOP_EXPONENT, Scaling, split


@dataclass(frozen=True)
class ExactSoftmax:
    """A thread's running state for its two rows. Tensors are indexed (row, column)."""

    maximum: cute.Tensor
    row_sum: cute.Tensor  # this thread's part of the row sum
    output: cute.Tensor

    @staticmethod
    def create(output: cute.Tensor) -> "ExactSoftmax":
        maximum, row_sum = (cute.make_rmem_tensor(ROWS, Float32) for _ in range(2))
        softmax = ExactSoftmax(maximum, row_sum, output)
        softmax.clear()
        return softmax

    def clear(self) -> None:
        self.maximum.fill(-math.inf)
        self.row_sum.fill(0.0)
        self.output.fill(0.0)

    def softmax_step(self, scores: cute.Tensor) -> list[Float32]:
        """Turn scores into weights, in place. Returns what each row of the output must shrink by."""
        decays = []
        for row in range(ROWS):
            values = [scores[row, column] for column in range(cute.size(scores, [1]))]
            maximum = across_lanes(fold([self.maximum[row], *values], cute.arch.fmax), cute.arch.fmax)
            origin = origin_for(maximum)
            weights = [exp(value - origin) for value in values]
            for column, weight in enumerate(weights):
                scores[row, column] = weight
            decays.append(exp(self.maximum[row] - origin))
            self.maximum[row] = maximum
            self.row_sum[row] = self.row_sum[row] * decays[row] + fold(weights, add)
        return decays

    def shrink(self, decays: list[Float32]) -> None:
        for row, decay in enumerate(decays):
            for column in range(cute.size(self.output, [1])):
                self.output[row, column] *= decay

    def accumulate(self, decays: list[Float32], sums: cute.Tensor, units: list[Float32]) -> None:
        for row in range(ROWS):
            for column in range(cute.size(sums, [1])):
                self.output[row, column] = cute.math.fma(
                    sums[row, column], units[row], self.output[row, column] * decays[row]
                )

    def close(self, sinks: list[Float32]) -> list[Closed]:
        return [Closed.of(self.maximum[row], across_lanes(self.row_sum[row], add), sinks[row]) for row in range(ROWS)]


def split_weights(weights: cute.Tensor, sizes: list[Float32], high: cute.Tensor, low: cute.Tensor) -> list[Float32]:
    """Fold the sizes of V's rows into the weights, and split those. Returns the unit of each row of their product."""
    units = []
    for row in range(ROWS):
        values = [weights[row, column] * cute.math.abs(size) for column, size in enumerate(sizes)]
        scaling = Scaling.of(across_lanes(fold(values, cute.arch.fmax), cute.arch.fmax))
        for block in range(len(values) // 2):
            high[row, block], low[row, block] = split(*(x * scaling.factor for x in values[2 * block : 2 * block + 2]))
        units.append(scaling.size * 2.0 ** (-2 * TOP_EXPONENT))
    return units
