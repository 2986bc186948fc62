"""FlashAttention 3's functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Union

import torch
from torch import Tensor
from torch.fx import Proxy

from ..dispatch.exact import attend
from ..dispatch.merge import combine_op
from ..dispatch.route import repeat
from ..exact.call import E4M3, UNKNOWN
from ..runtime.checks import check_tensor
from .arguments import fx_node, require_integer, require_tensor
from .flash3_call import checked
from .flash_packed import unstack
from .latent import attend_with_qv

Result = Union[Tensor, tuple[Tensor, Tensor]]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
) -> Result:
    """Exact attention, with FlashAttention 3's arguments. Those not listed here are `lib.flash_attn_func`'s.

    Args:
        qv: like the output. A score is then softmax_scale * (q·k + qv·v), and the scale 1/sqrt(D + Dv) by default.
        q_descale: float32, broadcast to (B, Hkv). It multiplies `q` if that is in float8_e4m3fn, and is ignored if not.
        k_descale: likewise.
        v_descale: likewise.
        attention_chunk: with c > 0, query i sees key j only if j // c equals (i + Sk - Sq) // c.
        num_splits: of the keys; 1 or less has it chosen.
        pack_gqa: is ignored, since the plan chooses that.
        sm_margin: SMs that the persistent kernels leave free.
        return_attn_probs: return (output, lse).
    """
    if isinstance(q, Proxy):
        return fx_node(flash_attn_func, locals())
    options = (softmax_scale, causal, window_size, attention_chunk, softcap, _or_chosen(num_splits), sm_margin, s_aux)
    others = (("deterministic", deterministic), ("return_lse", return_attn_probs))
    out, lse = run(flash_attn_func, q, k, v, qv, (q_descale, k_descale, v_descale), options, others)
    return (out, lse) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
) -> Result:
    """`flash_attn_func` on sequences of different lengths. A side whose offsets are None is (B, S, H, D).

    Args:
        seqused_q: (B,) in int32: only the first so many queries of each sequence count. The others give 0.
        seqused_k: the same for the keys.
    """
    if isinstance(q, Proxy):
        return fx_node(flash_attn_varlen_func, locals())
    options = (softmax_scale, causal, window_size, attention_chunk, softcap, _or_chosen(num_splits), sm_margin, s_aux)
    others = (
        ("cu_seqlens_q", cu_seqlens_q),
        ("cu_seqlens_k", cu_seqlens_k),
        ("max_seqlen_q", hint(max_seqlen_q)),
        ("max_seqlen_k", hint(max_seqlen_k)),
        ("seqused_q", seqused_q),
        ("seqused_k", seqused_k),
        ("deterministic", deterministic),
        ("return_lse", return_attn_probs),
    )
    out, lse = run(flash_attn_varlen_func, q, k, v, qv, (q_descale, k_descale, v_descale), options, others)
    return (out, lse) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
) -> Result:
    """`flash_attn_func` with `qkv` of (B, S, 3, H, D), or with `num_heads_q` of (B, S, Hq + 2 * Hkv, D)."""
    if isinstance(qkv, Proxy):
        return fx_node(flash_attn_qkvpacked_func, locals())
    if num_heads_q is None or require_tensor("qkv", qkv).dim() != 4:
        q, k, v = unstack("qkv", qkv, ("B", "S"))
    else:
        others = qkv.shape[2] - require_integer("num_heads_q", num_heads_q)
        if num_heads_q < 0 or others <= 0 or others % 2:
            raise ValueError(f"num_heads_q is {num_heads_q}; it must leave K and V equal parts of {qkv.shape[2]} heads")
        q, k, v = qkv.split([num_heads_q, others // 2, others // 2], 2)
    options = (window_size, attention_chunk, softcap, 1, None, deterministic, sm_margin, return_attn_probs, s_aux)
    return flash_attn_func(q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, *options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    s_aux: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor, Tensor]:
    """`flash_attn_func` over a cache, after writing `k` and `v` into it, like `lib.flash_attn_with_kvcache`.

    Args:
        page_table: that function's `block_table`.
        cu_seqlens_q: (B + 1,), if `q` is (total, Hq, D).
        cu_seqlens_k_new: (B + 1,), if `k` and `v` are (total, Hkv, D).
        rotary_seqlens: (B,): each sequence's first rotary position, in place of `cache_seqlens`.
        scheduler_metadata: is ignored, since the kernels make their own schedule.
        num_splits: of the keys; 0 or less has it chosen. Any other makes a sequence's result independent of its batch.
        return_softmax_lse: return the output, the lse, and two empty tensors in place of the splits' own results.
    """
    if isinstance(q, Proxy):
        return fx_node(flash_attn_with_kvcache, locals())
    options = (softmax_scale, causal, window_size, attention_chunk, softcap, num_splits, sm_margin, s_aux)
    others = (
        ("cached", True),
        ("new_k", k),
        ("new_v", v),
        ("rotary_cos", rotary_cos),
        ("rotary_sin", rotary_sin),
        ("rotary_interleaved", rotary_interleaved),
        ("rotary_seqlens", None if rotary_cos is None else rotary_seqlens),
        ("cache_seqlens", cache_seqlens),
        ("cache_batch_idx", cache_batch_idx),
        ("cache_leftpad", cache_leftpad),
        ("block_table", page_table),
        ("cu_seqlens_q", cu_seqlens_q),
        ("cu_seqlens_k_new", None if k is None else cu_seqlens_k_new),
        ("max_seqlen_q", hint(max_seqlen_q)),
        ("return_lse", return_softmax_lse),
    )
    out, lse = run(flash_attn_with_kvcache, q, k_cache, v_cache, qv, (q_descale, k_descale, v_descale), options, others)
    return (out, lse, lse.new_empty(0), lse.new_empty(0)) if return_softmax_lse else out


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """`merge_attention_states` for parts that are stacked: (N, B, S, H, D) and (N, B, S, H), in float32.

    Returns:
        The output (B, S, H, D), in float32 by default, and the lse (B, S, H), which is a view of (B, H, S).
    """
    if isinstance(out_partial, Proxy):
        return fx_node(flash_attn_combine, locals())
    parts, lses = require_tensor("out_partial", out_partial), require_tensor("lse_partial", lse_partial)
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype is a {type(out_dtype).__name__}; it must be a torch.dtype or None")
    if out is not None:
        check_tensor("out", require_tensor("out", out), (out_dtype or out.dtype,), parts, parts.shape[1:])
    merged, lse = combine_op(parts, lses, (out_dtype or torch.float32) if out is None else out.dtype)
    return merged if out is None else out.copy_(merged), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """Return an empty int32 tensor, since each call makes its own schedule on the GPU."""
    return require_tensor("cache_seqlens", cache_seqlens).new_empty(0, dtype=torch.int32)


def run(
    function: Callable[..., Any], q: Any, k: Any, v: Any, qv: Any, descales: Any, options: Any, others: Any
) -> Sequence[Any]:
    """The last three are as `checked` takes them. Return the output, and the lse if the call asks for it."""
    if getattr(q, "dtype", None) is not E4M3:
        descales = (None, *descales[1:]) if getattr(k, "dtype", None) is E4M3 else (None,) * 3
    if qv is not None:
        return attend_with_qv(checked(q, k, v, descales, options, others), require_tensor("qv", qv))
    origin = (function, q, k, v, descales, options, others)
    return repeat(origin) or attend(checked(*origin[1:]), origin)


def hint(length: Any) -> Any:
    """A tensor is not read."""
    return UNKNOWN if length is None or isinstance(length, Tensor) else length


def _or_chosen(num_splits: Any) -> Any:
    """FlashAttention 3's default of 1 says nothing about what the caller wants."""
    return 0 if isinstance(num_splits, int) and num_splits == 1 else num_splits
