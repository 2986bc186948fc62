"""Online softmax that looks for a row's maximum only when it has to.

Weights are taken relative to a reference, which is one of the row's scores. Any such reference gives the same result
while no weight overflows, and the row sum, which is needed anyway, shows when one is about to. So most tiles cost a
multiply-add, an exp2, an add and half a conversion for each score. A tile that fails the check is done again from its
scores, which are still in registers, with the maximum as the new reference.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32

from ..instances import PLAIN, ForwardInstance, Sm90Forward
from .fragments import ROWS, Dtype, across_lanes, add, element_type, fold, pack, select

# float16 weights must stay in range. bfloat16 ones need only leave the float32 output room for large values.
MAX_TILE_SUM = {cutlass.Float16: 2.0**15, cutlass.BFloat16: 2.0**24}
# Past this, the rounding of reference*scale would show beside the weights' own, so the subtraction must come first.
MAX_FUSED_SHIFT = {cutlass.Float16: 2.0**10, cutlass.BFloat16: 2.0**13}
# Kernels for e4m3 compute in float16 under bfloat16 queries too, whose users count on far smaller weights.
FP8_LIFT = 8
SAMPLED_COLUMNS = 8  # for each of a row's four lanes
LOG2_E = math.log2(math.e)


def exp2(exponent: Float32) -> Float32:
    return cute.math.exp2(exponent, fastmath=True)


def exp(exponent: Float32) -> Float32:
    return exp2(exponent * LOG2_E)


def origin_for(row_max: Float32) -> Float32:
    """What to subtract from a row's scores. Before its first key the top is -inf, which cannot be taken from itself."""
    return select(row_max == -math.inf, Float32(0.0), row_max)


class Closed(NamedTuple):
    """A finished row, with its sink."""

    factor: Float32  # normalises the output; 0 if the row saw no key
    row_max: Float32
    row_sum: Float32  # of exp(score - top)

    @staticmethod
    def of(reference: Float32, row_sum: Float32, sink: Float32) -> "Closed":
        row_max = cute.arch.fmax(reference, sink)
        share = exp(reference - origin_for(row_max))
        whole = row_sum * share + exp(sink - origin_for(row_max))
        return Closed(select(whole == 0.0, Float32(0.0), share / whole), row_max, whole)

    def lse(self) -> Float32:
        return self.row_max + cute.math.log2(self.row_sum, fastmath=True) * math.log(2)


@dataclass(frozen=True)
class Softmax:
    """A thread's running state for its two rows. Scores are unscaled, and indexed (row, column)."""

    dtype: Dtype
    scale_log2: Float32  # scale * log2(e), never zero
    reference: cute.Tensor  # times the sign of the scale
    shift: cute.Tensor  # -reference * |scale_log2|, or infinity to fail the next check
    row_sum: cute.Tensor  # this thread's part of the row sum
    lift: int  # the reference weighs 2^lift
    spares_a_row: bool  # whether a row keeps its weights if only the other fails; that takes more registers

    @staticmethod
    def create(config: ForwardInstance, scale_log2: Float32) -> "Softmax":
        reference, shift, row_sum = (cute.make_rmem_tensor(ROWS, Float32) for _ in range(3))
        in_shared = isinstance(config, Sm90Forward) and not config.q_in_registers
        has_room = in_shared and config.scope == PLAIN and config.head_dim % 64 == 0
        state = (reference, shift, row_sum)
        return Softmax(element_type(config.dtype), scale_log2, *state, FP8_LIFT * config.fp8, has_room)

    def hidden_score(self) -> Float32:
        """The score that gets weight 0."""
        return self._sign() * Float32(-math.inf)

    def start(self, scores: cute.Tensor, from_end: bool = False) -> None:
        """Begin new rows, with a reference from a few of their scores: the first, or the last, which a window shows."""
        columns = range(cute.size(scores, [1]))
        sampled = columns[-SAMPLED_COLUMNS:] if from_end else columns[:SAMPLED_COLUMNS]
        for row in range(ROWS):
            self._set_reference(row, self._maximum(scores, row, sampled))
            self.row_sum[row] = Float32(0.0)

    @cute.jit
    def softmax_step(self, scores: cute.Tensor, weights: cute.Tensor, output: cute.Tensor | None) -> None:
        """Turn a tile of scores into weights, and keep `output` on the same footing as them."""
        upper, lower = self._exp_fused(scores, weights, 0), self._exp_fused(scores, weights, 1)
        # NaN fails the comparison too.
        if cute.arch.vote_all_sync(upper + lower <= MAX_TILE_SUM[self.dtype]):
            self._keep_reference(0, upper)
            self._keep_reference(1, lower)
        else:
            self._check_row(0, upper, scores, weights, output)
            self._check_row(1, lower, scores, weights, output)

    def finish(self, scale: Float32) -> tuple[list[Float32], list[Float32]]:
        """Each row's normalising factor and natural-log lse: 0 and -inf if it saw no key."""
        factors, lses = [], []
        for row in range(ROWS):
            row_sum = across_lanes(self.row_sum[row], add)
            unseen = row_sum == 0.0
            factors.append(select(unseen, Float32(0.0), cute.arch.rcp_approx(row_sum)))
            lse = self.reference[row] * self._sign() * scale + cute.math.log2(
                self._unlifted(row_sum), fastmath=True
            ) * math.log(2)
            lses.append(select(unseen, Float32(-math.inf), lse))
        return factors, lses

    def close(self, sinks: Sequence[Float32], scale: Float32) -> list[Closed]:
        """Finish the rows, with one more logit in each one's denominator."""
        maxima = [select(x == -math.inf, x, x * cute.math.abs(scale)) for x in (self.reference[0], self.reference[1])]
        sums = (self._unlifted(across_lanes(self.row_sum[row], add)) for row in range(ROWS))
        closed = [Closed.of(*row) for row in zip(maxima, sums, sinks, strict=True)]
        return [row._replace(factor=self._unlifted(row.factor)) for row in closed]

    def finish_beside(self, sink: Float32, scale: Float32) -> tuple[list[Float32], list[Float32]]:
        rows = self.close([sink] * ROWS, scale)
        return [row.factor for row in rows], [row.lse() for row in rows]

    def _lifted(self, exponent: Float32) -> Float32:
        return exponent + float(self.lift) if self.lift else exponent

    def _unlifted(self, value: Float32) -> Float32:
        return value * 2.0**-self.lift if self.lift else value

    def _sign(self) -> Float32:
        return select(self.scale_log2 < 0.0, Float32(-1.0), Float32(1.0))

    def _maximum(self, scores: cute.Tensor, row: int, columns: range) -> Float32:
        sign = self._sign()
        signed = [scores[row, column] * sign for column in columns]
        return across_lanes(fold(signed, cute.arch.fmax), cute.arch.fmax)

    def _set_reference(self, row: int, reference: Float32) -> None:
        shift = -reference * cute.math.abs(self.scale_log2)
        self.reference[row] = reference
        self.shift[row] = select(
            cute.math.abs(shift) <= MAX_FUSED_SHIFT[self.dtype], self._lifted(shift), Float32(math.inf)
        )

    def _exp_fused(self, scores: cute.Tensor, weights: cute.Tensor, row: int) -> Float32:
        values = [
            exp2(cute.math.fma(scores[row, column], self.scale_log2, self.shift[row]))
            for column in range(cute.size(scores, [1]))
        ]
        return self._round_and_sum(values, weights, row)

    def _round_and_sum(self, values: list[Float32], weights: cute.Tensor, row: int) -> Float32:
        for block in range(len(values) // 2):
            weights[row, block] = pack(values[2 * block], values[2 * block + 1], self.dtype)
        return fold(values, add)

    def _keep_reference(self, row: int, tile_sum: Float32) -> None:
        self.row_sum[row] += tile_sum

    @cute.jit
    def _check_row(
        self,
        row: cutlass.Constexpr[int],
        tile_sum: Float32,
        scores: cute.Tensor,
        weights: cute.Tensor,
        output: cute.Tensor | None,
    ) -> None:
        if cutlass.const_expr(not self.spares_a_row):
            self._move_reference(row, scores, weights, output)
        elif cute.arch.vote_all_sync(tile_sum <= MAX_TILE_SUM[self.dtype] / ROWS):
            self._keep_reference(row, tile_sum)
        else:
            self._move_reference(row, scores, weights, output)

    def _move_reference(self, row: int, scores: cute.Tensor, weights: cute.Tensor, output: cute.Tensor | None) -> None:
        columns, previous = cute.size(scores, [1]), self.reference[row]
        sign, magnitude = self._sign(), cute.math.abs(self.scale_log2)
        reference = cute.arch.fmax(previous, self._maximum(scores, row, range(columns)))
        self._set_reference(row, reference)
        origin = select(reference == -math.inf, Float32(0.0), -reference)
        exponents = (cute.math.fma(scores[row, column], sign, origin) * magnitude for column in range(columns))
        values = [exp2(self._lifted(exponent)) for exponent in exponents]
        factor = exp2((previous + origin) * magnitude)
        self.row_sum[row] = self.row_sum[row] * factor + self._round_and_sum(values, weights, row)
        if output is not None:
            for column in range(cute.size(output, [1])):
                output[row, column] *= factor
