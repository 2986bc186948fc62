"""FlashAttention 2's functions."""

from __future__ import annotations

from typing import Any, Union

from torch import Tensor
from torch.fx import Proxy

from ..dispatch.autocast import autocast_inputs
from ..dispatch.dropout import draw_seed
from ..dispatch.exact import attend
from ..dispatch.route import repeat
from ..exact.call import Call
from .arguments import (
    descale_fields,
    fx_node,
    integer_pair,
    length_hint,
    optional_number,
    optional_tensor,
    require_flag,
    require_integer,
    require_string,
    require_tensor,
)
from .cache import cache_fields

Result = Union[Tensor, tuple[Tensor, Tensor, None]]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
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
    num_splits: int = 0,
    strategy: str = "auto",
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Result:
    """Exact attention, with FlashAttention 2's arguments. A row that sees no key gives 0.

    Args:
        q: (B, Sq, Hq, D) in float16, bfloat16 or float32, with any strides.
        k: (B, Sk, Hkv, D), where Hkv divides Hq.
        v: (B, Sk, Hkv, Dv). D and Dv are each 1 to 1280.
        dropout_p: the share of the weights that is set to 0, by torch's generator.
        softmax_scale: any finite number; 1/sqrt(D) by default.
        causal: query i sees keys up to i + Sk - Sq.
        window_size: (left, right) keys around i + Sk - Sq, inclusive; -1 for no bound.
        softcap: c turns a score into c*tanh(score/c); 0 for none.
        alibi_slopes: (Hq,) or (B, Hq); takes slope * |i + Sk - Sq - j| from a score, after the softcap.
        deterministic: makes the gradients repeat bit for bit. The result always does.
        return_attn_probs: return (output, lse, None). The lse is a natural log, (B, Hq, Sq) in float32.
        s_aux: (Hq,) sinks: one more logit for each head, in the denominator only.
        num_splits: of the keys; 0 has it chosen. Any other makes a sequence's result independent of its batch.
        strategy: "auto", "sm90", "sm80" or "reference".
        q_descale: float32, broadcast to (B, Hkv); multiplies `q`. `k` and `v` must be in float8_e4m3fn, and `q` may be.
        k_descale: likewise. 16-bit keys that are appended to a cache are divided by it.
        v_descale: likewise.

    Returns:
        The output (B, Sq, Hq, Dv).
    """
    if isinstance(q, Proxy):
        return fx_node(flash_attn_func, locals())
    descales = (q_descale, k_descale, v_descale)
    options = (softmax_scale, causal, window_size, softcap, alibi_slopes, s_aux, num_splits, strategy, descales)
    training = (dropout_p, deterministic, return_attn_probs)
    origin = (flash_attn_func, q, k, v, options, training)
    out, lse = repeat(origin) or attend(_call(*_inputs(q, k, v), options, **_training(q, *training)), origin)
    return (out, lse, None) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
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
    block_table: Tensor | None = None,
    s_aux: Tensor | None = None,
    *,
    num_splits: int = 0,
    strategy: str = "auto",
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Result:
    """`flash_attn_func` on sequences of different lengths, laid end to end.

    Args:
        q: (total_q, Hq, D). Rows outside the offsets give 0.
        k: (total_k, Hkv, D); with `block_table`, (pages, page_size, Hkv, D).
        v: like `k`, with Dv.
        cu_seqlens_q: (B + 1,) in int32; sequence b has rows `cu_seqlens_q[b]:cu_seqlens_q[b + 1]`.
        cu_seqlens_k: the same for the keys. With `block_table`, it gives only their numbers.
        max_seqlen_q: guides the choice of kernels, and cannot make the result wrong. A tensor is not read.
        max_seqlen_k: likewise.
        block_table: (B, pages of a sequence) in int32.

    Returns:
        The output (total_q, Hq, Dv). The lse is (Hq, total_q).
    """
    if isinstance(q, Proxy):
        return fx_node(flash_attn_varlen_func, locals())
    descales = (q_descale, k_descale, v_descale)
    options = (softmax_scale, causal, window_size, softcap, alibi_slopes, s_aux, num_splits, strategy, descales)
    training = (dropout_p, deterministic, return_attn_probs)
    sequences = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table)
    origin = (flash_attn_varlen_func, q, k, v, options, training, sequences)
    out, lse = repeat(origin) or attend(
        _call(*_inputs(q, k, v), options, **(_sequences(*sequences) | _training(q, *training))), origin
    )
    return (out, lse, None) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    s_aux: Tensor | None = None,
    *,
    strategy: str = "auto",
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`flash_attn_func` over a cache, after writing `k` and `v` into it. Index tensors are int32.

    Args:
        q: (B, Sq, Hq, D).
        k_cache: (slots, capacity, Hkv, D); with `block_table`, (pages, page_size, Hkv, D).
        v_cache: like `k_cache`, with Dv.
        k: (B, new, Hkv, D), written in place from `cache_seqlens` on.
        v: (B, new, Hkv, Dv), likewise.
        rotary_cos: (positions, pairs). Rotates the first 2*pairs columns of `k` and `q`, from position `cache_seqlens`
            on. Without `causal` or a window, all queries get the first position.
        rotary_sin: likewise.
        cache_seqlens: (B,), or one int: where each sequence ends, before the append. -1 marks an empty slot, which
            gives 0. By default the cache is full.
        cache_batch_idx: (B,): each sequence's slot.
        cache_leftpad: (B,): where each sequence starts.
        block_table: (B, pages of a sequence). Entries past a sequence's end may hold anything.
        rotary_interleaved: pair columns 0 and 1, or else 0 and `pairs`.
        return_softmax_lse: return (output, lse).

    Returns:
        The output (B, Sq, Hq, Dv).
    """
    if isinstance(q, Proxy):
        return fx_node(flash_attn_with_kvcache, locals())
    descales = (q_descale, k_descale, v_descale)
    options = (softmax_scale, causal, window_size, softcap, alibi_slopes, s_aux, num_splits, strategy, descales)
    indices = (cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    new = (k, v, rotary_cos, rotary_sin, rotary_interleaved)
    origin = (flash_attn_with_kvcache, q, k_cache, v_cache, options, indices, new, return_softmax_lse)
    out, lse = repeat(origin) or attend(_cached_call(*origin[1:]), origin)
    return (out, lse) if return_softmax_lse else out


def _call(q: Tensor, k: Tensor, v: Tensor, options: tuple[Any, ...], **fields: Any) -> Call:
    """`options` are the arguments that all functions have, and `fields` are already checked."""
    scale, causal, window_size, softcap, alibi_slopes, s_aux, num_splits, strategy, descales = options
    left, right = integer_pair("window_size", window_size, "(left, right)")
    return Call(
        q,
        k,
        v,
        sinks=optional_tensor("s_aux", s_aux),
        alibi_slopes=optional_tensor("alibi_slopes", alibi_slopes),
        scale=optional_number("softmax_scale", scale),
        causal=require_flag("causal", causal),
        window_left=left,
        window_right=right,
        softcap=optional_number("softcap", softcap) or None,
        strategy=require_string("strategy", strategy),
        num_splits=require_integer("num_splits", num_splits),
        **descale_fields(descales),
        **fields,
    )


def _inputs(q: Any, k: Any, v: Any) -> tuple[Any, Any, Any]:
    q, k, v = autocast_inputs(require_tensor("q", q), require_tensor("k", k), require_tensor("v", v))
    return q, k, v


def _training(q: Tensor, dropout_p: Any, deterministic: Any, return_attn_probs: Any) -> dict[str, Any]:
    share = optional_number("dropout_p", dropout_p) or 0.0
    return {
        "deterministic": require_flag("deterministic", deterministic),
        "return_lse": require_flag("return_attn_probs", return_attn_probs),
        "dropout_p": share,
        "seed": draw_seed(q) if share else None,
        "caller": "flash",
    }


def _sequences(offsets: Any, key_offsets: Any, longest: Any, longest_keys: Any, block_table: Any) -> dict[str, Any]:
    return {
        "cu_seqlens_q": require_tensor("cu_seqlens_q", offsets),
        "cu_seqlens_k": require_tensor("cu_seqlens_k", key_offsets),
        "max_seqlen_q": length_hint("max_seqlen_q", longest),
        "max_seqlen_k": length_hint("max_seqlen_k", longest_keys),
        "block_table": optional_tensor("block_table", block_table),
    }


def _cached_call(q: Any, k_cache: Any, v_cache: Any, options: Any, indices: Any, new: Any, return_lse: Any) -> Call:
    lengths, slots, left_pads, block_table = indices
    return _call(
        options=options,
        **cache_fields(q, k_cache, v_cache, new, lengths),
        cache_leftpad=optional_tensor("cache_leftpad", left_pads),
        cache_batch_idx=optional_tensor("cache_batch_idx", slots),
        block_table=optional_tensor("block_table", block_table),
        dropout_p=0.0,
        return_lse=require_flag("return_softmax_lse", return_lse),
        caller="kvcache",
    )
