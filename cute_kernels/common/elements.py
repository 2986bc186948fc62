"""Single values of a dtype that is known only at run time."""

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..instances import FLOATS
from .fragments import select

_TYPES = {"bfloat16": "bf16", "float16": "f16"}


def size_of(kind: Int64) -> Int64:
    """`kind` is an index into FLOATS."""
    return select(kind == FLOATS.index("float32"), Int64(4), Int64(2))


def _by_kind(half: str, full: str) -> str:
    """PTX that runs if $r0, in the form for the kind $r1. In `half`, TYPE stands for the 16-bit type."""
    lines = [".reg .pred on, fits; .reg .b16 h; .reg .b32 x; setp.ne.b32 on, {$r0}, 0;"]
    for index, name in enumerate(FLOATS):
        steps = half.replace("TYPE", _TYPES[name]) if name in _TYPES else full
        lines.append(f"setp.eq.and.b32 fits, {{$r1}}, {index}, on;")
        lines += [f"@fits {step.strip()};" for step in steps.split(";")]
    return " ".join(lines)


def load_float(address: Int64, kind: Int64, present: Boolean) -> Float32:
    """An element that is not present reads as 0."""
    bits = cute.arch.inline_ptx(
        f"{{ mov.b32 {{$w0}}, 0; {_by_kind('ld.global.u16 {$w0}, [{$r2}]', 'ld.global.u32 {$w0}, [{$r2}]')} }}",
        write_only_types=[Int32],
        read_only_args=[Int32(present), Int32(kind), address],
    )
    half = cute.arch.inline_ptx(
        "{ .reg .b16 low, high; mov.b32 {low, high}, {$r0}; cvt.f32.f16 {$w0}, low; }",
        write_only_types=[Float32],
        read_only_args=[bits],
        has_side_effects=False,
    )
    others = select(kind == FLOATS.index("bfloat16"), bits << 16, bits).bitcast(Float32)
    return select(kind == FLOATS.index("float16"), half, others)


def store_float(address: Int64, kind: Int64, value: Float32, when: Boolean) -> None:
    steps = _by_kind("cvt.rn.TYPE.f32 h, {$r3}; st.global.b16 [{$r2}], h", "st.global.f32 [{$r2}], {$r3}")
    cute.arch.inline_ptx(f"{{ {steps} }}", read_only_args=[Int32(when), Int32(kind), address, value])
