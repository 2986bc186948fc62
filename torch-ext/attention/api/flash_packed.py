"""FlashAttention 2's functions for Q, K and V that are stacked in one tensor. They are read in place."""

from __future__ import annotations

from torch import Tensor
from torch.fx import Proxy

from .arguments import require_tensor
from .flash import Result, flash_attn_func, flash_attn_varlen_func


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
    *,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Result:
    """`flash_attn_func` with `qkv` of (B, S, 3, H, D)."""
    q, k, v = unstack("qkv", qkv, ("B", "S"))
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(
        q, k, v, *options, s_aux=s_aux, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale
    )


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
    *,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Result:
    """`flash_attn_func` with `kv` of (B, Sk, 2, Hkv, D)."""
    k, v = unstack("kv", kv, ("B", "S"))
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(
        q, k, v, *options, s_aux=s_aux, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
    *,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Result:
    """`flash_attn_varlen_func` with `qkv` of (total, 3, H, D)."""
    q, k, v = unstack("qkv", qkv, ("total",))
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens,
        cu_seqlens,
        max_seqlen,
        max_seqlen,
        *options,
        s_aux=s_aux,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
    *,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Result:
    """`flash_attn_varlen_func` with `kv` of (total_k, 2, Hkv, D)."""
    k, v = unstack("kv", kv, ("total",))
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        *options,
        s_aux=s_aux,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
    )


def unstack(name: str, stacked: Tensor, leading: tuple[str, ...]) -> tuple[Tensor, ...]:
    """`name` has a letter for each part."""
    if isinstance(stacked, Proxy):
        return tuple(stacked.select(-3, index) for index in range(len(name)))
    if require_tensor(name, stacked).dim() != len(leading) + 3 or stacked.shape[-3] != len(name):
        raise ValueError(
            f"{name} has shape {tuple(stacked.shape)}; it must be ({', '.join(leading)}, {len(name)}, H, D)"
        )
    return stacked.unbind(-3)
