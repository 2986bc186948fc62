"""Online softmax for weights in e4m3.

Their range is far too small for a whole row. So each tile's weights are scaled on their own, with a row's largest at
448, and keys far below the row's maximum count as fully as any others. The sums are kept in the latest tile's scale.

Most tiles need no exponential: a weight's bits are eight times its logarithm, rounded. That errs by 3.2%, where
rounding the true weight would by 2.7%, and it shortens the softmax by a third. It cannot make subnormal weights, so a
tile in which a few keys dwarf the others, as an attention sink does, takes the true ones. The output is divided by the
sum of the weights that were used.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from ..common.fragments import ROWS, across_lanes, add, fold, select
from ..common.softmax import Closed, exp2, origin_for
from .numbers import LARGEST, permute

# The bits of 448, over eight. Its error as a logarithm happens to be the mean of all values' errors.
TOP = 126 / 8
# Eight times the last bit of a subnormal float16, to which a conversion rounds.
BITS_UNIT = 2.0**-21
# How far a tile's scale may lie below the row's highest, in powers of two. It keeps the sums finite.
MAX_DESCENT = 40.0
# A tile takes the true weights if some lane's largest lies so many powers of two below the top.
DWARFED = 11.0
LOWEST = -(2 - 2**-23) * 2.0**127

# For each row: its largest score, and a bound below this lane's largest.
Maxima = list[tuple[Float32, Float32]]


@dataclass(frozen=True)
class TileSoftmax:
    """A thread's running state for its two rows. Scores are indexed (row, column)."""

    origin: cute.Tensor  # a weight is 448 * exp2(score * factor - origin - TOP)
    highest: cute.Tensor  # of the origins so far
    row_sum: cute.Tensor  # of the weights in e4m3
    exact_sum: cute.Tensor  # this thread's part of the true weights' sum, which only the lse needs

    @staticmethod
    def create() -> "TileSoftmax":
        softmax = TileSoftmax(*(cute.make_rmem_tensor(ROWS, Float32) for _ in range(4)))
        for state, start in zip(vars(softmax).values(), (LOWEST, LOWEST, 0.0, 0.0), strict=True):
            state.fill(start)
        return softmax

    @cute.jit
    def softmax_step(
        self, scores: cute.Tensor, factor: Float32, taken: cute.Tensor, weights: cute.Tensor, wants_lse: Boolean
    ) -> cute.Tensor:
        """Return what each row's sums must be multiplied by. `factor` is positive, and the scores lack `taken`."""
        decays, maxima = cute.make_rmem_tensor(ROWS, Float32), _positive_maxima(scores)
        # The usual tile needs no other branch, and each would hold up the warp.
        if cute.arch.vote_any_sync(_any_negative(maxima) | _any_dwarfed(maxima, factor) | wants_lse):
            self._any_step(scores, factor, taken, weights, decays, _corrected(scores, maxima), wants_lse)
        else:
            _weigh_by_logarithms(scores, factor, self._move_origins(maxima, factor, taken, decays), weights)
        return decays

    def close(self, sink: Float32) -> tuple[list[Float32], list[Float32]]:
        """Return each row's normalising factor, and its lse."""
        factors, lses = [], []
        for row in range(ROWS):
            origin, exact_sum = self.origin[row] * math.log(2), across_lanes(self.exact_sum[row], add)
            unit = 2**TOP / LARGEST
            factors.append(Closed.of(origin, self.row_sum[row] * unit, sink).factor * unit)
            lses.append(Closed.of(origin, exact_sum, sink).lse())
        return factors, lses

    def _move_origins(self, maxima: Maxima, factor: Float32, taken: cute.Tensor, decays: cute.Tensor) -> list[Float32]:
        """Return what must be added to each row's scaled scores."""
        offsets = []
        for row, (largest, _) in enumerate(maxima):
            # It rounds up, so that no weight passes the top.
            lowered = _pure("fma.rp.f32 {$w0}, {$r0}, {$r1}, {$r2};", Float32, largest, factor, Float32(-TOP))
            lowered = cute.arch.fmax(lowered, Float32(LOWEST))
            own = taken[row] + lowered
            self.highest[row] = cute.arch.fmax(self.highest[row], own)
            origin = cute.arch.fmax(own, self.highest[row] - MAX_DESCENT)
            decays[row], self.origin[row] = exp2(self.origin[row] - origin), origin
            offsets.append((own - origin) - lowered)
        return offsets

    @cute.jit
    def _any_step(
        self,
        scores: cute.Tensor,
        factor: Float32,
        taken: cute.Tensor,
        weights: cute.Tensor,
        decays: cute.Tensor,
        maxima: Maxima,
        wants_lse: Boolean,
    ) -> None:
        offsets = self._move_origins(maxima, factor, taken, decays)
        if wants_lse:
            for row in cutlass.range_constexpr(ROWS):
                added = _sum_of_weights(scores, row, factor, offsets[row])
                self.exact_sum[row] = self.exact_sum[row] * decays[row] + added
        if cute.arch.vote_any_sync(_any_dwarfed(maxima, factor)):
            _pack_each(_true_weights, scores, factor, [x + (math.log2(LARGEST) - TOP) for x in offsets], weights)
        else:
            _weigh_by_logarithms(scores, factor, offsets, weights)


def take_maxima(scores: cute.Tensor, taken: cute.Tensor) -> None:
    """Large scores have no bits left for TOP, so they must first come near zero."""
    for row, (largest, _) in enumerate(_corrected(scores, _positive_maxima(scores))):
        taken[row] = origin_for(largest)
        for column in range(cute.size(scores, [1])):
            scores[row, column] -= taken[row]


def _any_dwarfed(maxima: Maxima, factor: Float32) -> Boolean:
    upper, lower = ((largest - own) * factor > DWARFED for largest, own in maxima)
    return upper | lower


def _sum_of_weights(scores: cute.Tensor, row: int, factor: Float32, offset: Float32) -> Float32:
    return fold([exp2(cute.math.fma(scores[row, x], factor, offset)) for x in range(cute.size(scores, [1]))], add)


def _weigh_by_logarithms(scores: cute.Tensor, factor: Float32, offsets: list[Float32], weights: cute.Tensor) -> None:
    _pack_each(_logarithms, scores, factor * BITS_UNIT, [offset * BITS_UNIT for offset in offsets], weights)


def _pack_each(
    pack: Callable[[list[Float32]], Int32],
    scores: cute.Tensor,
    factor: Float32,
    offsets: list[Float32],
    weights: cute.Tensor,
) -> None:
    for first in range(0, cute.size(scores, [1]), 4):
        for row, offset in enumerate(offsets):
            weights[row, first // 4] = pack([cute.math.fma(scores[row, first + x], factor, offset) for x in range(4)])


def _true_weights(exponents: list[Float32]) -> Int32:
    steps = "cvt.rn.satfinite.e4m3x2.f32 a, {$r1}, {$r0}; cvt.rn.satfinite.e4m3x2.f32 b, {$r3}, {$r2};"
    return _pure(f"{{ .reg .b16 a, b; {steps} mov.b32 {{$w0}}, {{a, b}}; }}", Int32, *map(exp2, exponents))


def _logarithms(exponents: list[Float32]) -> Int32:
    """One that is too small becomes 0, and NaN stays NaN."""
    low, high = (_pure("cvt.rn.relu.f16x2.f32 {$w0}, {$r1}, {$r0};", Int32, *exponents[x : x + 2]) for x in (0, 2))
    return permute(low, high, 0x6420)


def _pure(instruction: str, result: type[cutlass.Numeric], *operands: cutlass.Numeric) -> cutlass.Numeric:
    return cute.arch.inline_ptx(
        instruction, write_only_types=[result], read_only_args=list(operands), has_side_effects=False
    )


def _positive_maxima(scores: cute.Tensor) -> Maxima:
    """Hopper compares three integers at a time. Positive floats order like those, and negative ones the other way."""
    return [_extremes(scores, row, "max.s32") for row in range(ROWS)]


def _any_negative(maxima: Maxima) -> Boolean:
    return (maxima[0][0].bitcast(Int32) | maxima[1][0].bitcast(Int32)) < 0


@cute.jit
def _corrected(scores: cute.Tensor, maxima: Maxima) -> Maxima:
    if cute.arch.vote_any_sync(_any_negative(maxima)):
        maxima = [_if_negative(scores, 0, *maxima[0]), _if_negative(scores, 1, *maxima[1])]
    return maxima


def _if_negative(scores: cute.Tensor, row: int, *found: Float32) -> tuple[Float32, Float32]:
    pairs = zip(found, _extremes(scores, row, "min.u32"), strict=True)
    largest, own = (select(x.bitcast(Int32) < 0, nearest, x) for x, nearest in pairs)
    return largest, own


def _extremes(scores: cute.Tensor, row: int, operation: str) -> tuple[Float32, Float32]:
    """Reduce the bits of a row, and those of this lane's part."""

    def best(*words: Int32) -> Int32:
        steps = "".join(f"{operation} x, x, {{$r{index}}}; " for index in range(2, len(words)))
        return _pure(f"{{ .reg .b32 x; {operation} x, {{$r0}}, {{$r1}}; {steps}mov.b32 {{$w0}}, x; }}", Int32, *words)

    words = [scores[row, column].bitcast(Int32) for column in range(cute.size(scores, [1]))]
    while len(words) > 1:
        words = [*words[3:], best(*words[:3])]
    return across_lanes(words[0], best).bitcast(Float32), words[0].bitcast(Float32)
