"""Conversions from and to e4m3. Capability 8.0 has no instruction for them."""

import math

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common import elements
from ..common.fragments import select
from ..instances import E4M3_KIND

LARGEST, SMALLEST_NORMAL, NAN = 448.0, 2.0**-6, 0x7F
# Of float32's exponent over e4m3's, and likewise of the mantissa's bits.
EXTRA_BIAS, EXTRA_BITS = 120, 20


def permute(first: Int32, second: Int32, selector: Int32 | int) -> Int32:
    """Each hexadecimal digit of the selector names one of the two words' eight bytes."""
    return cute.arch.inline_ptx(
        "prmt.b32 {$w0}, {$r0}, {$r1}, {$r2};",
        write_only_types=[Int32],
        read_only_args=[first, second, Int32(selector)],
        has_side_effects=False,
    )


def widened_unit(arch: str) -> float:
    """What `widen` leaves to its caller to multiply by."""
    return 256.0 if arch == "8.0" else 1.0


def widen(word: Int32, arch: str, crossed: bool = False) -> list[Int32]:
    """Make two pairs of float16: the first two values and the last two, or if `crossed` the even and the odd ones."""
    if arch == "8.0":
        word = word if crossed else permute(word, word, 0x3120)
        return [_shifted_pair(word << 8), _shifted_pair(word)]
    pairs = cute.arch.inline_ptx(
        "{ .reg .b16 a, b; mov.b32 {a, b}, {$r0}; cvt.rn.f16x2.e4m3x2 {$w0}, a; cvt.rn.f16x2.e4m3x2 {$w1}, b; }",
        write_only_types=[Int32] * 2,
        read_only_args=[permute(word, word, 0x3120) if crossed else word],
        has_side_effects=False,
    )
    return list(pairs)


def _shifted_pair(word: Int32) -> Int32:
    """Read the high byte of each half as float16. Only a NaN carries into the exponent's spare bit."""
    signs, sizes = Int32(0x80008000 - 2**32), word & 0x7F007F00
    sizes |= (sizes + 0x01000100) & signs
    return (word & signs) | Int32(cutlass.Uint32(sizes) >> 1)


def size_of(kind: Int64) -> Int64:
    """Here and below, `kind` may also be one that `common/elements.py` takes."""
    return select(kind == E4M3_KIND, Int64(1), elements.size_of(kind))


def load_float(address: Int64, kind: Int64, present: Boolean) -> Float32:
    code = cute.arch.inline_ptx(
        "{ .reg .pred on; setp.ne.b32 on, {$r0}, 0; mov.b32 {$w0}, 0; @on ld.global.u8 {$w0}, [{$r1}]; }",
        write_only_types=[Int32],
        read_only_args=[Int32(present & (kind == E4M3_KIND)), address],
    )
    value = (((code & 0x80) << 24) | ((code & NAN) << EXTRA_BITS)).bitcast(Float32) * 2.0**EXTRA_BIAS
    value = select((code & NAN) == NAN, Float32(math.nan), value)
    return select(kind == E4M3_KIND, value, elements.load_float(address, kind, present))


def store_float(address: Int64, kind: Int64, value: Float32, when: Boolean) -> None:
    """e4m3 rounds to the nearest even value, and saturates."""
    elements.store_float(address, kind, value, when)
    size = select(cute.math.abs(value) > LARGEST, Float32(LARGEST), cute.math.abs(value))
    bits = size.bitcast(Int32)
    normal = ((bits + (2 ** (EXTRA_BITS - 1) - 1) + (bits >> EXTRA_BITS & 1)) >> EXTRA_BITS) - (EXTRA_BIAS << 3)
    # The last bit of 2^14 is worth as much as that of a subnormal.
    code = select(size < SMALLEST_NORMAL, (size + 2.0**14).bitcast(Int32) & 15, normal)
    code = select(size <= LARGEST, code, Int32(NAN)) | (value.bitcast(Int32) >> 24 & 0x80)
    cute.arch.inline_ptx(
        "st.global.u8 [{$r0}], {$r1};", read_only_args=[address, code], predicate=when & (kind == E4M3_KIND)
    )
