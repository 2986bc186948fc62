"""The helpers that prepare tensors for the low-level attention ops."""

from __future__ import annotations

from torch import Tensor

from .._arguments import optional_number, require_flag, require_tensor
from .._no_gradients import refuse_tangents
from .formats import Groups, key_groups, query_groups
from .helper_ops import Quantized, checked_span, per_channel_fp8_op, quantize_qk_op, sub_mean_op
from .tensors import heads_first, inputs_of


def per_block_int8(
    q: Tensor,
    k: Tensor,
    km: Tensor | None = None,
    BLKQ: int = 128,
    BLKK: int = 64,
    sm_scale: float | None = None,
    tensor_layout: str = "HND",
) -> Quantized:
    """(q_int8, q_scale, k_int8, k_scale), with a scale for each block of rows, and sm_scale*log2(e) folded into q.

    `km`, K's mean with a sequence axis of length 1, is subtracted from k. `sm_scale` is 1/sqrt(D) by default.
    """
    q_format = (BLKQ, *Groups(checked_span("BLKQ", BLKQ, "BLKQ", BLKQ)))
    k_format = (BLKK, *Groups(checked_span("BLKK", BLKK, "BLKK", BLKK)))
    return _quantize_qk(q, k, km, q_format, k_format, tensor_layout, True, optional_number("sm_scale", sm_scale))


def per_warp_int8(
    q: Tensor,
    k: Tensor,
    km: Tensor | None = None,
    BLKQ: int = 128,
    WARPQ: int = 32,
    BLKK: int = 64,
    tensor_layout: str = "HND",
) -> Quantized:
    """(q_int8, q_scale, k_int8, k_scale) for `qk_quant_gran=2`: a scale for WARPQ queries, and for BLKK keys."""
    q_format = (BLKQ, *Groups(checked_span("WARPQ", WARPQ, "BLKQ", BLKQ)))
    k_format = (BLKK, *Groups(checked_span("BLKK", BLKK, "BLKK", BLKK)))
    return _quantize_qk(q, k, km, q_format, k_format, tensor_layout)


def per_thread_int8(
    q: Tensor,
    k: Tensor,
    km: Tensor | None = None,
    BLKQ: int = 128,
    WARPQ: int = 32,
    BLKK: int = 64,
    WARPK: int = 64,
    sm_scale: float | None = None,
    tensor_layout: str = "HND",
) -> Quantized:
    """(q_int8, q_scale, k_int8, k_scale) for `qk_quant_gran=3`: 8 scales for WARPQ queries, and 4 for WARPK keys."""
    if sm_scale is not None:
        raise ValueError("sm_scale is set, but this format does not hold it; pass it to the attention op instead")
    q_format = (BLKQ, *query_groups(checked_span("WARPQ", WARPQ, "BLKQ", BLKQ), per_thread=True))
    k_format = (BLKK, *key_groups(checked_span("WARPK", WARPK, "BLKK", BLKK), per_thread=True))
    return _quantize_qk(q, k, km, q_format, k_format, tensor_layout)


def sub_mean(v: Tensor, tensor_layout: str = "HND") -> tuple[Tensor, Tensor]:
    """(v - mean in float16, mean). The mean is over tokens, (B, H, D) in v's dtype."""
    centred, mean = sub_mean_op(*inputs_of("sub_mean", v=v), heads_first(tensor_layout))
    return centred, mean


def per_channel_fp8(
    v: Tensor, tensor_layout: str = "HND", scale_max: float = 448.0, smooth_v: bool = True
) -> tuple[Tensor, Tensor, Tensor | None]:
    """(transposed V in e4m3, its scales, its means or None). Scales and means are float32 (B, H, D)."""
    smooth_v, limit = require_flag("smooth_v", smooth_v), optional_number("scale_max", scale_max)
    if limit is None:
        raise TypeError("scale_max is None; it must be a number such as 448 or 2.25")
    out, scale, mean = per_channel_fp8_op(
        *inputs_of("per_channel_fp8", v=v), heads_first(tensor_layout), limit, smooth_v
    )
    return out, scale, mean if smooth_v else None


def _quantize_qk(
    q: Tensor,
    k: Tensor,
    km: Tensor | None,
    q_format: tuple[int, int, int],
    k_format: tuple[int, int, int],
    tensor_layout: str,
    fold: bool = False,
    sm_scale: float | None = None,
) -> Quantized:
    q, k = inputs_of("quantize_qk", q=q, k=k)
    if km is not None:
        require_tensor("km", km)
        refuse_tangents("quantize_qk", km)
    result: Quantized = quantize_qk_op(q, k, km, q_format, k_format, heads_first(tensor_layout), fold, sm_scale)
    return result
