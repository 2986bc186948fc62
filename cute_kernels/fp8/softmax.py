"""Online softmax for weights in e4m3, whose range is far too small for a whole row.

Each tile's weights are scaled on their own, so that a row's largest there is 256. Keys far below the row's maximum then
count as fully as any others. The output and the row sum are kept in the latest tile's scale.
"""

import math
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from ..common.fragments import ROWS, across_lanes, add, fold, select
from ..common.softmax import Closed, exp2
from .numbers import pack_four

LOG2_TOP = 8.0
# How far a tile's scale may lie below the row's highest, in powers of two. It keeps the sums finite.
MAX_DESCENT = 40.0
LOWEST = -(2 - 2**-23) * 2.0**127


@dataclass(frozen=True)
class TileSoftmax:
    """A thread's running state for its two rows. Scores are indexed (row, column)."""

    origin: cute.Tensor  # a weight is exp2(score * factor - origin)
    highest: cute.Tensor  # of the origins so far
    row_sum: cute.Tensor  # this thread's part

    @staticmethod
    def create() -> "TileSoftmax":
        softmax = TileSoftmax(*(cute.make_rmem_tensor(ROWS, Float32) for _ in range(3)))
        softmax.origin.fill(LOWEST)
        softmax.highest.fill(LOWEST)
        softmax.row_sum.fill(0.0)
        return softmax

    def softmax_step(self, scores: cute.Tensor, factor: Float32, weights: cute.Tensor) -> list[Float32]:
        """`factor` is positive. Return what each row of the output must be multiplied by."""
        decays = []
        for row, largest in enumerate(_maxima(scores)):
            own = _fma_upward(largest, factor, Float32(-LOG2_TOP))
            self.highest[row] = cute.arch.fmax(self.highest[row], own)
            origin = cute.arch.fmax(own, self.highest[row] - MAX_DESCENT)
            decays.append(exp2(self.origin[row] - origin))
            self.origin[row] = origin
        for row, decay in enumerate(decays):
            columns = range(cute.size(scores, [1]))
            values = [exp2(cute.math.fma(scores[row, column], factor, -self.origin[row])) for column in columns]
            for first in columns[::4]:
                weights[row, first // 4] = pack_four(values[first : first + 4])
            self.row_sum[row] = cute.math.fma(self.row_sum[row], decay, fold(values, add))
        return decays

    def close(self, sink: Float32) -> list[Closed]:
        sums = (across_lanes(self.row_sum[row], add) for row in range(ROWS))
        return [Closed.of(self.origin[row] * math.log(2), row_sum, sink) for row, row_sum in enumerate(sums)]


def _fma_upward(a: Float32, b: Float32, c: Float32) -> Float32:
    """So no weight passes the top, even where scores dwarf it."""
    instruction = "fma.rp.f32 {$w0}, {$r0}, {$r1}, {$r2};"
    return cute.arch.inline_ptx(
        instruction, write_only_types=[Float32], read_only_args=[a, b, c], has_side_effects=False
    )


@cute.jit
def _maxima(scores: cute.Tensor) -> list[Float32]:
    """Hopper compares three integers at a time. Positive floats order like those, and negative ones the other way."""
    upper, lower = _extreme(scores, 0, Int32), _extreme(scores, 1, Int32)
    if cute.arch.vote_any_sync((upper | lower) < 0):
        upper = select(upper < 0, _extreme(scores, 0, Uint32), upper)
        lower = select(lower < 0, _extreme(scores, 1, Uint32), lower)
    return [upper.bitcast(Float32), lower.bitcast(Float32)]


def _extreme(scores: cute.Tensor, row: int, kind: type[Int32 | Uint32]) -> Int32:
    """Find the bits of a row that are the largest as signed numbers, or the smallest as unsigned ones."""
    operation = "max.s32" if kind is Int32 else "min.u32"

    def best(*words: Int32) -> Int32:
        steps = "".join(f"{operation} x, x, {{$r{index}}}; " for index in range(2, len(words)))
        instruction = f"{{ .reg .b32 x; {operation} x, {{$r0}}, {{$r1}}; {steps}mov.b32 {{$w0}}, x; }}"
        return cute.arch.inline_ptx(
            instruction, write_only_types=[Int32], read_only_args=list(words), has_side_effects=False
        )

    words = [scores[row, column].bitcast(Int32) for column in range(cute.size(scores, [1]))]
    while len(words) > 1:
        words = [*words[3:], best(*words[:3])]
    return across_lanes(words[0], best)
