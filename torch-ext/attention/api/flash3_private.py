"""The two private functions of FlashAttention 3 that diffusers calls."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..dispatch.backward import differentiate
from ..exact.backward.call import BackwardCall
from ..runtime.checks import check_tensor
from .arguments import require_tensor
from .flash3 import flash_attn_varlen_func, flash_attn_with_kvcache, hint
from .flash3_call import checked


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the output, the lse and two empty tensors."""
    descales, window = (q_descale, k_descale, v_descale), (window_size_left, window_size_right)
    options: dict[str, Any] = {"num_splits": num_splits, "sm_margin": sm_margin, "window_size": window}
    options |= {"attention_chunk": attention_chunk, "softcap": softcap}
    if all(x is None for x in (k_new, v_new, page_table, kv_batch_idx, leftpad_k, rotary_cos, rotary_sin)):
        lengths = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k)
        options["return_attn_probs"] = True
        out, lse = flash_attn_varlen_func(q, k, v, *lengths, softmax_scale, causal, qv, *descales, **options)
    elif cu_seqlens_k is not None or seqused_q is not None:
        raise ValueError(f"{'seqused_q' if cu_seqlens_k is None else 'cu_seqlens_k'} was given; a cache takes None")
    else:
        cache = (k_new, v_new, qv, rotary_cos, rotary_sin, seqused_k, kv_batch_idx, leftpad_k, page_table)
        packing = (cu_seqlens_q, cu_seqlens_k_new, max_seqlen_q, seqlens_rotary)
        options |= {"rotary_interleaved": rotary_interleaved, "return_softmax_lse": True}
        out, lse, *_ = flash_attn_with_kvcache(q, k, v, *cache, *packing, *descales, softmax_scale, causal, **options)
    return _into("out_", out_, out), lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Fill `dq`, `dk` and `dv`, and return an empty tensor. As in a ring, `out` and the lse may cover further keys."""
    options = (softmax_scale, is_causal, (window_size_left, window_size_right), 0, softcap, 0, sm_margin, None)
    others = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "seqused_q": sequed_q, "seqused_k": sequed_k}
    hints = {"max_seqlen_q": hint(max_seqlen_q), "max_seqlen_k": hint(max_seqlen_k)}
    call = checked(q, k, v, (None,) * 3, options, {**others, **hints, "deterministic": deterministic})
    grad_out, result, lse = (require_tensor(*x) for x in (("dout", dout), ("out", out), ("softmax_lse", softmax_lse)))
    with torch.no_grad():
        gradients = differentiate(BackwardCall(grad_out, None, result, lse, False, True, call))
        for name, target, gradient in zip(("dq", "dk", "dv"), (dq, dk, dv), gradients):
            _into(name, target, gradient)
    return lse.new_empty(0)


def _into(name: str, target: Tensor | None, result: Tensor) -> Tensor:
    if target is None:
        return result
    check_tensor(name, require_tensor(name, target), (result.dtype,), result, result.shape)
    return target.copy_(result)
