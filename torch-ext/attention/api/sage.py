"""The public functions of quantized attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Union, cast

from torch import Tensor
from torch.fx import Proxy

from ..dispatch.autocast import autocast_inputs
from ..dispatch.route import repeat
from ..dispatch.sage import attend
from ..dispatch.subclasses import plain_mask
from ..exact.masks.prepared import Mask
from ..runtime.checks import require_choice
from ..sage.call import FP8_FUNCTION, FP16_FUNCTION, SM90_FUNCTION, VARLEN_FUNCTION, Call
from ..sage.tensors import rows_of
from .arguments import fx_node, length_hint, optional_number, require_flag, require_string, require_tensor
from .masks import is_prepared, mask_fields

Result = Union[Tensor, tuple[Tensor, ...]]


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | Mask | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    enable_gqa: bool = True,
    smooth_k: bool = True,
    return_quantized: bool = False,
) -> Result:
    """INT8/FP8 attention, which is exact for shapes where that would not pay and for heads where it would err.

    Args:
        q: (B, Hq, Sq, D) in float16 or bfloat16, with any strides.
        k: (B, Hkv, Sk, D), where Hkv divides Hq.
        v: (B, Hkv, Sk, Dv). Head sizes above 128, up to 1280, are never quantized.
        tensor_layout: "HND" as above, or "NHD" for (B, S, H, D).
        is_causal: query i sees keys up to i.
        sm_scale: any finite number; 1/sqrt(D) by default.
        return_lse: also return the natural log of each row's denominator, (B, Hq, Sq) in float32.
        attn_mask: broadcasts to (B, Hq, Sq, Sk); bool (True attends), or added to the scores; or a prepared `Mask`
            or torch's `BlockMask`. Those two and padding, (B, Hq, 1, Sk), can be quantized; other masks are exact.
        scale: another name for `sm_scale`.
        dropout_p: must be 0.
        enable_gqa: if False, Hkv must be Hq.
        smooth_k: subtract K's mean before quantizing it, which leaves the softmax as it is.
        return_quantized: also return which heads were quantized, (B, Hq) in bool.

    Returns:
        The output, contiguous in q's layout, or a tuple of it and what else was asked for, in the order above.
    """
    if isinstance(q, Proxy):
        return fx_node(sageattn, locals())
    keywords = (attn_mask, scale, dropout_p, enable_gqa, smooth_k, return_quantized)
    origin = (sageattn, q, k, v, tensor_layout, is_causal, sm_scale, return_lse, keywords)
    if known := repeat(origin):
        return _asked(known, return_lse, return_quantized)
    if optional_number("dropout_p", dropout_p):
        raise NotImplementedError(f"dropout_p is {dropout_p}, but sageattn has no dropout; pass 0")
    if scale is not None:
        if sm_scale is not None:
            raise ValueError("scale and sm_scale are both set; they mean the same, so pass one")
        sm_scale = optional_number("scale", scale)
    (q, k, v), layout = _inputs(q, k, v), is_heads_first(tensor_layout)
    causal, mask = require_flag("is_causal", is_causal), cast(Any, attn_mask)
    prepared: dict[str, Any] = {}
    if mask is not None and is_prepared(mask):
        mask, prepared = mask_fields("attn_mask", mask, *rows_of("q", q, layout).shape[:3:2])
    if mask is not None:
        lengths = rows_of("q", q, layout).shape[1], rows_of("k", k, layout).shape[1]
        mask, causal = plain_mask("attn_mask", mask, causal, True, lengths, q.device)
    if not require_flag("enable_gqa", enable_gqa):
        heads, kv_heads = rows_of("q", q, layout).shape[2], rows_of("k", k, layout).shape[2]
        if heads != kv_heads:
            raise ValueError(f"enable_gqa is False, but k has {kv_heads} heads and q has {heads}; pass True")
    call = Call(
        q,
        k,
        v,
        None if mask is None else require_tensor("attn_mask", mask),
        heads_first=layout,
        is_causal=causal,
        sm_scale=optional_number("sm_scale", sm_scale),
        smooth_k=require_flag("smooth_k", smooth_k),
        return_lse=require_flag("return_lse", return_lse),
        return_quantized=require_flag("return_quantized", return_quantized),
        **prepared,
    )
    return _asked(attend(call, origin), call.return_lse, call.return_quantized)


def sageattn_qk_int8_pv_fp16_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    *,
    attn_mask: None = None,
) -> Result:
    """INT8 Q·Kᵀ and float16 P·V, always and without a guard, for compute capability 8.0 and later.

    `qk_quant_gran` is "per_thread" or "per_warp", and `pv_accum_dtype` is "fp32", "fp16" or "fp16+fp32". `smooth_v`
    subtracts V's mean, and adds it to the output. The other arguments are `sageattn`'s, but head sizes are at most 128
    and there is no mask.
    """
    if isinstance(q, Proxy):
        return fx_node(sageattn_qk_int8_pv_fp16_cuda, locals())
    arithmetic = (qk_quant_gran, pv_accum_dtype, smooth_k, smooth_v)
    return _run_named(FP16_FUNCTION, q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask, *arithmetic)


def sageattn_qk_int8_pv_fp8_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp16",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    *,
    attn_mask: None = None,
) -> Result:
    """INT8 Q·Kᵀ and FP8 P·V, for compute capability 8.9 and later.

    `pv_accum_dtype` is "fp32", "fp32+fp32" or "fp32+fp16". The rest is as in `sageattn_qk_int8_pv_fp16_cuda`.
    """
    if isinstance(q, Proxy):
        return fx_node(sageattn_qk_int8_pv_fp8_cuda, locals())
    arithmetic = (qk_quant_gran, pv_accum_dtype, smooth_k, smooth_v)
    return _run_named(FP8_FUNCTION, q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask, *arithmetic)


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    *,
    attn_mask: None = None,
) -> Result:
    """`sageattn_qk_int8_pv_fp8_cuda` with the defaults for compute capability 9.0. It smooths V where that helps."""
    if isinstance(q, Proxy):
        return fx_node(sageattn_qk_int8_pv_fp8_cuda_sm90, locals())
    arithmetic = (qk_quant_gran, pv_accum_dtype, smooth_k, False)
    return _run_named(SM90_FUNCTION, q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask, *arithmetic)


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    *,
    attn_mask: None = None,
    return_quantized: bool = False,
) -> Result:
    """`sageattn` over sequences that lie end to end, as (total, H, D).

    Sequence b has rows `cu_seqlens[b]:cu_seqlens[b + 1]`, and its own means, scales and verdicts. The maximum lengths
    only guide the choice of kernel, and are not read if they are tensors. The other arguments are `sageattn`'s.
    """
    if isinstance(q, Proxy):
        return fx_node(sageattn_varlen, locals())
    options = (max_seqlen_q, max_seqlen_k, is_causal, sm_scale, smooth_k, attn_mask, return_quantized)
    origin = (sageattn_varlen, q, k, v, cu_seqlens_q, cu_seqlens_k, options)
    if known := repeat(origin):
        return _asked(known, False, return_quantized)
    _refuse_mask(VARLEN_FUNCTION, attn_mask)
    call = Call(
        *_inputs(q, k, v),
        cu_seqlens_q=require_tensor("cu_seqlens_q", cu_seqlens_q),
        cu_seqlens_k=require_tensor("cu_seqlens_k", cu_seqlens_k),
        function=VARLEN_FUNCTION,
        is_causal=require_flag("is_causal", is_causal),
        sm_scale=optional_number("sm_scale", sm_scale),
        smooth_k=require_flag("smooth_k", smooth_k),
        return_quantized=require_flag("return_quantized", return_quantized),
        max_seqlen_q=length_hint("max_seqlen_q", max_seqlen_q),
        max_seqlen_k=length_hint("max_seqlen_k", max_seqlen_k),
    )
    return _asked(attend(call, origin), call.return_lse, call.return_quantized)


def is_heads_first(layout: str) -> bool:
    require_choice("tensor_layout", layout, ("HND", "NHD"))
    return layout == "HND"


def _inputs(q: Any, k: Any, v: Any) -> tuple[Tensor, Tensor, Tensor]:
    return autocast_inputs(require_tensor("q", q), require_tensor("k", k), require_tensor("v", v))  # type: ignore[return-value]


def _run_named(function: str, q: Any, k: Any, v: Any, *options: Any) -> Result:
    layout, is_causal, sm_scale, return_lse, attn_mask, qk_quant_gran, pv_accum_dtype, smooth_k, smooth_v = options
    origin = (sageattn, function, q, k, v, options)
    if known := repeat(origin):
        return _asked(known, return_lse, False)
    _refuse_mask(function, attn_mask)
    call = Call(
        *_inputs(q, k, v),
        function=function,
        heads_first=is_heads_first(layout),
        is_causal=require_flag("is_causal", is_causal),
        sm_scale=optional_number("sm_scale", sm_scale),
        smooth_k=require_flag("smooth_k", smooth_k),
        return_lse=require_flag("return_lse", return_lse),
        qk_quant_gran=require_string("qk_quant_gran", qk_quant_gran),
        pv_accum_dtype=require_string("pv_accum_dtype", pv_accum_dtype),
        smooth_v=require_flag("smooth_v", smooth_v),
    )
    return _asked(attend(call, origin), call.return_lse, call.return_quantized)


def _refuse_mask(function: str, attn_mask: object) -> None:
    if attn_mask is not None:
        raise NotImplementedError(f"attn_mask is set, but {function} has no mask; pass None, or call sageattn")


def _asked(results: Sequence[Any], return_lse: bool, return_quantized: bool) -> Result:
    out, lse, quantized = results
    if return_quantized:
        return (out, lse, quantized) if return_lse else (out, quantized)
    return (out, lse) if return_lse else out
