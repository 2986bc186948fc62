"""The helpers that prepare tensors for the low-level attention ops."""

from __future__ import annotations

from torch import Tensor

from ..dispatch.autocast import autocast_inputs
from ..dispatch.sage_helper_ops import check_span, per_channel_fp8_op, quantize_qk_op, sub_mean_op
from ..sage.formats import Groups, key_groups, query_groups
from .arguments import optional_number, optional_tensor, require_flag, require_integer, require_tensor
from .sage import is_heads_first

Quantized = tuple[Tensor, Tensor, Tensor, Tensor]


def per_block_int8(
    q: Tensor,
    k: Tensor,
    km: Tensor | None = None,
    BLKQ: int = 128,
    BLKK: int = 64,
    sm_scale: float | None = None,
    tensor_layout: str = "HND",
) -> Quantized:
    """Return (q_int8, q_scale, k_int8, k_scale), with a scale for each block of rows.

    sm_scale*log2(e) is folded into q.
    `km`, K's mean with a sequence axis of length 1, is subtracted from k. `sm_scale` is 1/sqrt(D) by default.
    """
    q_format = (BLKQ, *Groups(_checked_span("BLKQ", BLKQ, "BLKQ", BLKQ)))
    k_format = (BLKK, *Groups(_checked_span("BLKK", BLKK, "BLKK", BLKK)))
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
    """Return (q_int8, q_scale, k_int8, k_scale) for `qk_quant_gran=2`: a scale for WARPQ queries, and for BLKK keys."""
    q_format = (BLKQ, *Groups(_checked_span("WARPQ", WARPQ, "BLKQ", BLKQ)))
    k_format = (BLKK, *Groups(_checked_span("BLKK", BLKK, "BLKK", BLKK)))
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
    """Return (q_int8, q_scale, k_int8, k_scale) for `qk_quant_gran=3`: 8 scales for WARPQ rows, 4 for WARPK."""
    if sm_scale is not None:
        raise ValueError("sm_scale is set, but this format does not hold it; pass it to the attention op instead")
    q_format = (BLKQ, *query_groups(_checked_span("WARPQ", WARPQ, "BLKQ", BLKQ), per_thread=True))
    k_format = (BLKK, *key_groups(_checked_span("WARPK", WARPK, "BLKK", BLKK), per_thread=True))
    return _quantize_qk(q, k, km, q_format, k_format, tensor_layout)


def sub_mean(v: Tensor, tensor_layout: str = "HND") -> tuple[Tensor, Tensor]:
    """Return (v - mean in float16, mean). The mean is over tokens, (B, H, D) in v's dtype."""
    centred, mean = sub_mean_op(*autocast_inputs(require_tensor("v", v)), is_heads_first(tensor_layout))
    return centred, mean


def per_channel_fp8(
    v: Tensor, tensor_layout: str = "HND", scale_max: float = 448.0, smooth_v: bool = True
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return (transposed V in e4m3, its scales, its means or None). Scales and means are float32 (B, H, D)."""
    smooth_v, limit = require_flag("smooth_v", smooth_v), optional_number("scale_max", scale_max)
    if limit is None:
        raise TypeError("scale_max is None; it must be a number such as 448 or 2.25")
    out, scale, mean = per_channel_fp8_op(
        *autocast_inputs(require_tensor("v", v)), is_heads_first(tensor_layout), limit, smooth_v
    )
    return out, scale, mean if smooth_v else None


def _checked_span(name: str, span: int, block_name: str, block: int) -> int:
    check_span(name, require_integer(name, span), block_name, require_integer(block_name, block))
    return span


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
    q, k = autocast_inputs(require_tensor("q", q), require_tensor("k", k))
    km = optional_tensor("km", km)
    result: Quantized = quantize_qk_op(q, k, km, q_format, k_format, is_heads_first(tensor_layout), fold, sm_scale)
    return result
