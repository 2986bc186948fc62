"""The public functions of quantized attention."""

from __future__ import annotations

from typing import Union

from torch import Tensor

from .._arguments import optional_number, require_flag, require_integer, require_string, require_tensor
from .._library import may_skip_dispatcher
from .._no_gradients import refuse_tangents
from .._subclasses import plain_mask
from .function_ops import Call, compute, sageattn_op, varlen_op
from .plan import AUTOMATIC, FP8_FUNCTION, FP16_FUNCTION, SM90_FUNCTION, VARLEN_FUNCTION
from .tensors import heads_first, inputs_of

Result = Union[Tensor, tuple[Tensor, Tensor]]


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    enable_gqa: bool = True,
    smooth_k: bool = True,
) -> Result:
    """Attention by the fastest kernel for the GPU and the shape: INT8/FP8, or exact where quantizing would not pay.

    Args:
        q: (B, Hq, Sq, D) in float16 or bfloat16, with any strides.
        k: (B, Hkv, Sk, D), where Hkv divides Hq.
        v: (B, Hkv, Sk, Dv). Head sizes above 128, up to 256, are never quantized.
        tensor_layout: "HND" as above, or "NHD" for (B, S, H, D).
        is_causal: query i sees keys up to i.
        sm_scale: any finite number; 1/sqrt(D) by default.
        return_lse: also return the natural log of each row's denominator, (B, Hq, Sq) in float32.
        attn_mask: broadcasts to (B, Hq, Sq, Sk); bool (True attends), or added to the scores. It makes the call exact.
        scale: another name for `sm_scale`.
        dropout_p: must be 0.
        enable_gqa: if False, Hkv must be Hq.
        smooth_k: subtract K's mean before quantizing it, which leaves the softmax as it is.

    Returns:
        The output, contiguous in q's layout, or (output, lse).
    """
    if optional_number("dropout_p", dropout_p):
        raise NotImplementedError(f"dropout_p is {dropout_p}, but sageattn has no dropout; pass 0")
    if scale is not None:
        if sm_scale is not None:
            raise ValueError("scale and sm_scale are both set; they mean the same, so pass one")
        sm_scale = optional_number("scale", scale)
    call = _gather(AUTOMATIC, q, k, v, tensor_layout, is_causal, sm_scale, return_lse, smooth_k)
    if attn_mask is not None:
        queries, keys, _ = (rows.shape[1] for rows in call.rows())
        mask, causal = plain_mask("attn_mask", attn_mask, call.is_causal, True, (queries, keys), call.q.device)
        refuse_tangents(AUTOMATIC, mask if mask is None else require_tensor("attn_mask", mask))
        call = Call(*call[:7], causal, *call[8:-1], mask)
    if not require_flag("enable_gqa", enable_gqa):
        heads, kv_heads, _ = (rows.shape[2] for rows in call.rows())
        if heads != kv_heads:
            raise ValueError(f"enable_gqa is False, but k has {kv_heads} heads and q has {heads}; pass True")
    return _run(call)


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
) -> Result:
    """INT8 Q·Kᵀ and float16 P·V, for compute capability 8.0 and later. Head sizes are at most 128.

    `qk_quant_gran` is "per_thread" or "per_warp", and `pv_accum_dtype` is "fp32", "fp16" or "fp16+fp32". `smooth_v`
    subtracts V's mean, and adds it to the output. The other arguments are `sageattn`'s.
    """
    call = _gather(FP16_FUNCTION, q, k, v, tensor_layout, is_causal, sm_scale, return_lse, smooth_k)
    return _run(_with_arithmetic(call, qk_quant_gran, pv_accum_dtype, smooth_v))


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
) -> Result:
    """INT8 Q·Kᵀ and FP8 P·V, for compute capability 8.9 and later.

    `pv_accum_dtype` is "fp32", "fp32+fp32" or "fp32+fp16". The rest is as in `sageattn_qk_int8_pv_fp16_cuda`.
    """
    call = _gather(FP8_FUNCTION, q, k, v, tensor_layout, is_causal, sm_scale, return_lse, smooth_k)
    return _run(_with_arithmetic(call, qk_quant_gran, pv_accum_dtype, smooth_v))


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
) -> Result:
    """`sageattn_qk_int8_pv_fp8_cuda` with the defaults for compute capability 9.0. It smooths V where that helps."""
    call = _gather(SM90_FUNCTION, q, k, v, tensor_layout, is_causal, sm_scale, return_lse, smooth_k)
    return _run(_with_arithmetic(call, qk_quant_gran, pv_accum_dtype, False))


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
) -> Tensor:
    """INT8 Q·Kᵀ and float16 P·V over sequences that lie end to end, as (total, H, D).

    Sequence b has rows `cu_seqlens[b]:cu_seqlens[b + 1]`, and its own means and scales. The offsets alone decide the
    work, so the maximum lengths are not read. The other arguments are `sageattn`'s.
    """
    q, k, v = inputs_of(VARLEN_FUNCTION, q=q, k=k, v=v)
    require_tensor("cu_seqlens_q", cu_seqlens_q)
    require_tensor("cu_seqlens_k", cu_seqlens_k)
    for name, length in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
        if not isinstance(length, Tensor):
            require_integer(name, length)
    causal, scale = require_flag("is_causal", is_causal), optional_number("sm_scale", sm_scale)
    out: Tensor = varlen_op(q, k, v, cu_seqlens_q, cu_seqlens_k, causal, scale, require_flag("smooth_k", smooth_k))
    return out


def _gather(
    function: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str,
    is_causal: bool,
    sm_scale: float | None,
    return_lse: bool,
    smooth_k: bool,
) -> Call:
    q, k, v = inputs_of(function, q=q, k=k, v=v)
    return Call(
        q,
        k,
        v,
        heads_first(tensor_layout),
        optional_number("sm_scale", sm_scale),
        require_flag("return_lse", return_lse),
        function,
        require_flag("is_causal", is_causal),
        "per_thread",
        "",
        require_flag("smooth_k", smooth_k),
        False,
    )


def _with_arithmetic(call: Call, granularity: str, accumulator: str, smooth_v: bool) -> Call:
    require_string("qk_quant_gran", granularity)
    require_string("pv_accum_dtype", accumulator)
    return Call(*call[:8], granularity, accumulator, call.smooth_k, require_flag("smooth_v", smooth_v))


def _run(call: Call) -> Result:
    masks = () if call.attn_mask is None else (call.attn_mask,)
    direct = call.q.is_cuda and may_skip_dispatcher(call.q, call.k, call.v, *masks)
    out, lse = compute(call) if direct else sageattn_op(*call)
    if not call.return_lse:
        return out
    assert lse is not None
    return out, lse
