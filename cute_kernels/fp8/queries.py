"""How kernels that compute in float16 take queries in bfloat16. A register holds a pair of those."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from ..common.fragments import across_lanes, fold, pack, unpack
from ..float32.pairs import TOP_EXPONENT, Scaling


def largest_finite(words: list[Int32]) -> Float32:
    """An infinity becomes NaN, which the maximum passes over."""
    values = [x for word in words for x in unpack(word, cutlass.BFloat16)]
    return fold([cute.math.abs(cute.math.fma(x, Float32(0.0), x)) for x in values], cute.arch.fmax)


def into_range(largest: Float32, lanes: int) -> tuple[Float32, Float32]:
    """Return the power of two that brings the values of so many lanes to the top of float16, and its inverse."""
    size, factor = Scaling.of(across_lanes(largest, cute.arch.fmax, lanes))
    return factor, size * 2.0**-TOP_EXPONENT


def scaled_to_float16(word: Int32, factor: Float32) -> Int32:
    low, high = unpack(word, cutlass.BFloat16)
    return pack(low * factor, high * factor, cutlass.Float16)
