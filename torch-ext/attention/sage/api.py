"""The public functions of quantized attention."""

from __future__ import annotations

from typing import Any, Union

from torch import Tensor

from .._arguments import optional_number, require_flag, require_integer, require_string, require_tensor
from .._library import may_skip_dispatcher
from .._no_gradients import refuse_tangents
from .._operand import describe_fake
from .._subclasses import plain_mask
from ..distributed.sharding import is_sharded, run_sharded
from ..ragged.problem import UNKNOWN
from .function_ops import Call, compute, sageattn_op
from .plan import AUTOMATIC, FP8_FUNCTION, FP16_FUNCTION, SM90_FUNCTION, VARLEN_FUNCTION
from .tensors import heads_first, inputs_of
from .varlen_op import varlen_op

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
    attn_mask: Tensor | None = None,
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
        return_quantized: also return which heads were quantized, (B, Hq) in bool.

    Returns:
        The output, contiguous in q's layout, or a tuple of it and what else was asked for, in the order above.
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
        call = Call(*call[:7], causal, *call[8:12], mask)
    if require_flag("return_quantized", return_quantized):
        call = Call(*call[:-1], True)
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
    *,
    attn_mask: None = None,
) -> Result:
    """INT8 Q·Kᵀ and float16 P·V, always and without a guard, for compute capability 8.0 and later.

    `qk_quant_gran` is "per_thread" or "per_warp", and `pv_accum_dtype` is "fp32", "fp16" or "fp16+fp32". `smooth_v`
    subtracts V's mean, and adds it to the output. The other arguments are `sageattn`'s, but head sizes are at most 128
    and there is no mask.
    """
    _refuse_mask(FP16_FUNCTION, attn_mask)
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
    *,
    attn_mask: None = None,
) -> Result:
    """INT8 Q·Kᵀ and FP8 P·V, for compute capability 8.9 and later.

    `pv_accum_dtype` is "fp32", "fp32+fp32" or "fp32+fp16". The rest is as in `sageattn_qk_int8_pv_fp16_cuda`.
    """
    _refuse_mask(FP8_FUNCTION, attn_mask)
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
    *,
    attn_mask: None = None,
) -> Result:
    """`sageattn_qk_int8_pv_fp8_cuda` with the defaults for compute capability 9.0. It smooths V where that helps."""
    _refuse_mask(SM90_FUNCTION, attn_mask)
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
    *,
    attn_mask: None = None,
    return_quantized: bool = False,
) -> Result:
    """`sageattn` over sequences that lie end to end, as (total, H, D).

    Sequence b has rows `cu_seqlens[b]:cu_seqlens[b + 1]`, and its own means, scales and verdicts. The maximum lengths
    only guide the choice of kernel, and are not read if they are tensors. The other arguments are `sageattn`'s.
    """
    _refuse_mask(VARLEN_FUNCTION, attn_mask)
    q, k, v = inputs_of(VARLEN_FUNCTION, q=q, k=k, v=v)
    offsets = require_tensor("cu_seqlens_q", cu_seqlens_q), require_tensor("cu_seqlens_k", cu_seqlens_k)
    hints = _hint("max_seqlen_q", max_seqlen_q), _hint("max_seqlen_k", max_seqlen_k)
    causal, scale = require_flag("is_causal", is_causal), optional_number("sm_scale", sm_scale)
    flags = require_flag("smooth_k", smooth_k), require_flag("return_quantized", return_quantized)
    results: tuple[Tensor, Tensor] = varlen_op(q, k, v, *offsets, *hints, causal, scale, *flags)
    return results if return_quantized else results[0]


def _hint(name: str, length: int | Tensor) -> int:
    return UNKNOWN if isinstance(length, Tensor) else require_integer(name, length)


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


def _refuse_mask(function: str, attn_mask: object) -> None:
    if attn_mask is not None:
        raise NotImplementedError(f"attn_mask is set, but {function} has no mask; pass None, or call sageattn")


def _run(call: Call) -> Result:
    out, lse, quantized = _dispatch(call)
    asked: list[Tensor] = [out] + [lse] * call.return_lse + [quantized] * call.return_quantized
    return asked[0] if len(asked) == 1 else tuple(asked)


def _dispatch(call: Call) -> tuple[Any, ...]:
    masks = () if call.attn_mask is None else (call.attn_mask,)
    if call.q.is_cuda and may_skip_dispatcher(call.q, call.k, call.v, *masks):
        return compute(call)
    if not is_sharded(call.q):
        return tuple(sageattn_op(*call))
    rows = call.rows()
    by_rows = call._replace(q=rows[0], k=rows[1], v=rows[2], heads_first=False)
    out, *others = run_sharded(_dispatch, by_rows, call.problem(rows, describe_fake))
    return out.transpose(1, 2).contiguous() if call.heads_first else out, *others
