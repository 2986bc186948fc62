"""The softcap's tanh, to float32's precision. The hardware's own keeps only 11 bits.

A model's scores mostly lie well below its cap, where a short polynomial will do. Both ways give the same bits there, so
no result depends on which the other scores of its tile chose.
"""

from collections.abc import Callable
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Float32

from .fragments import fold, select
from .softmax import LOG2_E

POLYNOMIAL_REACH = 0.75
# Of x³, x⁵ and so on. Up to the reach, the relative error is 3.3e-8.
COEFFICIENTS = (-0.33333069, 0.13326521, -0.053390227, 0.019664839, -0.0047694291)


def _near_zero(x: Float32) -> Float32:
    square, series = x * x, Float32(COEFFICIENTS[-1])
    for coefficient in COEFFICIENTS[-2::-1]:
        series = cute.math.fma(series, square, Float32(coefficient))
    return x * cute.math.fma(series, square, Float32(1.0))


def _tanh(x: Float32) -> Float32:
    growth = cute.math.exp2(cute.math.abs(x) * (2 * LOG2_E), fastmath=True)
    far = cute.math.fma(cute.arch.rcp_approx(growth + 1.0), Float32(-2.0), Float32(1.0))
    return select(cute.math.abs(x) < POLYNOMIAL_REACH, _near_zero(x), cute.math.copysign(far, x))


def _divide(scores: cute.Tensor, scale: Float32, cap: Float32) -> Float32:
    """Return the largest size. The reciprocal of a cap near float32's largest is subnormal, so take a quarter of it."""
    inverse = cute.arch.rcp_approx(select(cap > 1.0, cap * 0.25, cap)) * select(cap > 1.0, Float32(0.25), Float32(1.0))
    for index in range(cute.size(scores)):
        scores[index] = scores[index] * scale * inverse
    return fold([cute.math.abs(scores[index]) for index in range(cute.size(scores))], cute.arch.fmax)


def _apply(function: Callable[[Float32], Float32], scores: cute.Tensor) -> None:
    for index in range(cute.size(scores)):
        scores[index] = function(scores[index])


def bend_roughly(scores: cute.Tensor, scale: Float32, cap: Float32) -> None:
    """The same with the hardware's tanh, which is enough beside weights in e4m3."""
    _divide(scores, scale, cap)
    _apply(partial(cute.math.tanh, fastmath=True), scores)


@cute.jit
def bend(scores: cute.Tensor, scale: Float32, cap: Float32, on_wgmma: cutlass.Constexpr[bool]) -> None:
    """Turn products into tanh(scale * product / cap). In mma.sync kernels, ptxas would run both sides of a branch."""
    largest = _divide(scores, scale, cap)
    if cutlass.const_expr(not on_wgmma):
        _apply(cute.math.tanh, scores)
    elif cute.arch.vote_any_sync(largest >= POLYNOMIAL_REACH):
        _apply(_tanh, scores)
    else:
        _apply(_near_zero, scores)
