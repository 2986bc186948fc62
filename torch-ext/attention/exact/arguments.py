"""The structs that several CuTe DSL kernels take."""

from __future__ import annotations

import math
import struct

from ..runtime.checks import FLOAT32
from ..runtime.instances import E4M3_KIND, FLOATS
from ..runtime.operand import ALIGNMENT, Operand, dtype_name
from ..runtime.program import Arguments
from ..runtime.tiling import MAX_COUNT
from .call import E4M3, UNBOUNDED, Call
from .dropout import drop_threshold, keep_scale

SMALLEST_FLOAT32 = 2.0**-149
LOG2_E = math.log2(math.e)
# The bits are those of 1.0.
NO_DROPOUT = {"seed": None, "threshold": 0, "keep_scale_bits": 0x3F800000}


def row_strides(operand: Operand) -> tuple[int, int, int]:
    """Return the strides of sequences, rows and heads. That of a dimension of size 1 is free, but TMA checks it."""
    vector, shape, strides = ALIGNMENT // operand.dtype.itemsize, operand.shape, operand.strides
    return (
        0 if len(shape) == 3 else strides[0] if shape[0] > 1 else vector,
        strides[-3] if shape[-3] > 1 else vector,
        strides[-2] if shape[-2] > 1 else vector,
    )


def view(operand: Operand) -> Arguments:
    sequence, row, head = row_strides(operand)
    columns = operand.shape[-1]
    return {"address": operand, "sequence_stride": sequence, "row_stride": row, "head_stride": head, "columns": columns}


def strided(operand: Operand | None) -> Arguments:
    """Packed sequences have no stride of their own."""
    strides = (0,) * 4 if operand is None else (0, *(x * operand.dtype.itemsize for x in operand.strides))[-4:]
    return {"address": operand, **dict(zip(("sequence_stride", "row_stride", "head_stride", "column_stride"), strides))}


def float_kind(operand: Operand) -> int:
    return E4M3_KIND if operand.dtype == E4M3 else FLOATS.index(dtype_name(operand.dtype))


def descale(operand: Operand | None) -> Arguments | None:
    if operand is None:
        return None
    sequence, head = (0, 0, *operand.byte_strides())[-2:]
    return {"address": operand, "sequence_stride": sequence, "head_stride": head}


def lse_view(lse: Operand | None, call: Call) -> Arguments:
    """The lse is contiguous."""
    queries, heads, _ = call.q.shape[-3:]
    sequence = heads * queries if call.cu_seqlens_q is None else 0
    return {"address": lse, "sequence_stride": sequence, "row_stride": 1, "head_stride": queries, "columns": 1}


def divisor(value: int | None) -> Arguments:
    """None stands for a divisor that is larger than any number."""
    if value is None:
        return {"value": 0, "multiplier": 0, "shift": 0}
    shift = 30 + (value - 1).bit_length()
    return {"value": value, "multiplier": -(-(1 << shift) // value), "shift": shift}


def dropout(call: Call) -> Arguments:
    if call.seed is None:
        return NO_DROPOUT
    (bits,) = struct.unpack("i", struct.pack("f", keep_scale(call.dropout_p)))
    return {"seed": call.seed, "threshold": drop_threshold(call.dropout_p), "keep_scale_bits": bits}


def window(call: Call) -> Arguments:
    left, right = call.window_left, 0 if call.causal else call.window_right
    return {
        "left": MAX_COUNT if left == UNBOUNDED else min(left, MAX_COUNT),
        "right": MAX_COUNT if right == UNBOUNDED else min(right, MAX_COUNT),
    }


def slope_stride(call: Call) -> int:
    return call.heads if call.alibi_slopes is not None and len(call.alibi_slopes.shape) == 2 else 0


def score_factors(call: Call) -> Arguments:
    """Hidden scores are infinite, so `scale_log2` must be neither zero nor infinite."""
    scale = call.resolved_scale()
    scale_log2 = math.copysign(min(max(abs(scale) * LOG2_E, SMALLEST_FLOAT32), FLOAT32.max), scale)
    return {"scale": scale, "scale_log2": scale_log2, "softcap": call.softcap or 0.0}


def check_count(name: str, count: int) -> None:
    if count > MAX_COUNT:
        raise ValueError(f"the call has {count} {name}; the kernels take at most {MAX_COUNT}")
