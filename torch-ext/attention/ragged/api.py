"""FlashAttention 2's functions."""

from __future__ import annotations

from typing import Any, Union

import torch
from torch import Tensor

from .._arguments import (
    integer_pair,
    optional_number,
    require_flag,
    require_integer,
    require_string,
    require_tensor,
)
from .._library import autocast_dtype, autocast_inputs
from ..exact.dropout import draw_seed
from ..exact.prepared import OURS
from ..exact.problem import DTYPES
from ..exact.shortcut import attend_plainly
from .dispatch import dispatch
from .problem import INDICES, UNKNOWN, Append, Call

Result = Union[Tensor, tuple[Tensor, Tensor, None]]
_NO_WINDOW = (-1, -1)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
    *,
    num_splits: int = 0,
    strategy: str = "auto",
) -> Result:
    """Exact attention, with FlashAttention 2's arguments. A row that sees no key gives 0.

    Args:
        q: (B, Sq, Hq, D) in float16, bfloat16 or float32, with any strides.
        k: (B, Sk, Hkv, D), where Hkv divides Hq.
        v: (B, Sk, Hkv, Dv). D and Dv are each 1 to 256.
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

    Returns:
        The output (B, Sq, Hq, Dv).
    """
    if window_size is _NO_WINDOW and alibi_slopes is None and s_aux is None and not torch.compiler.is_compiling():
        plain = _are_plain(dropout_p, softcap, deterministic, return_attn_probs, num_splits, strategy)
        if plain and (done := attend_plainly(q, k, v, softmax_scale, causal, strategy, OURS)) is not None:
            return done
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes, s_aux, num_splits, strategy)
    return _run(Call(q, k, v, **options, **_training(q, dropout_p, deterministic, return_attn_probs)))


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
    call = Call(
        q,
        k,
        v,
        require_tensor("cu_seqlens_q", cu_seqlens_q),
        require_tensor("cu_seqlens_k", cu_seqlens_k),
        block_table=block_table,
        max_seqlen_q=_hint("max_seqlen_q", max_seqlen_q),
        max_seqlen_k=_hint("max_seqlen_k", max_seqlen_k),
        **_training(q, dropout_p, deterministic, return_attn_probs),
        **_options(softmax_scale, causal, window_size, softcap, alibi_slopes, s_aux, num_splits, strategy),
    )
    return _run(call)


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
) -> Tensor | tuple[Tensor, Tensor]:
    """`flash_attn_func` over a cache, after writing `k` and `v` into it. Index tensors are int32.

    Args:
        q: (B, Sq, Hq, D).
        k_cache: (slots, capacity, Hkv, D); with `block_table`, (pages, page_size, Hkv, D).
        v_cache: like `k_cache`, with Dv.
        k: (B, new, Hkv, D), written in place from `cache_seqlens` on.
        v: (B, new, Hkv, Dv), likewise.
        rotary_cos: (positions, pairs). Turns the first 2*pairs columns of `k` and `q`, from position `cache_seqlens`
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
    require_tensor("q", q)
    new, appended = None, 0
    if k is not None or v is not None:
        q, new = _gather_new(q, require_tensor("k_cache", k_cache), k, v, rotary_cos, rotary_sin, rotary_interleaved)
        appended = new.k.shape[1]
        if cache_seqlens is None:
            raise ValueError("cache_seqlens is None; it must say where k and v go in the cache")
    elif rotary_cos is not None or rotary_sin is not None:
        raise ValueError("rotary_cos and rotary_sin were given without k and v; they apply only when appending")

    call = Call(
        q,
        k_cache,
        v_cache,
        cache_seqlens=_lengths(cache_seqlens, q),
        cache_leftpad=cache_leftpad,
        cache_batch_idx=cache_batch_idx,
        block_table=block_table,
        cached=True,
        appended=appended,
        return_lse=require_flag("return_softmax_lse", return_softmax_lse),
        **_options(softmax_scale, causal, window_size, softcap, alibi_slopes, s_aux, num_splits, strategy),
    )
    out, lse = dispatch(_checked(call, casts=new is None), new)
    return (out, lse) if call.return_lse else out  # type: ignore[return-value]


def _are_plain(*options: Any) -> bool:
    """The types come first, since a tensor cannot be compared."""
    types = (float, float, bool, bool, int, str)
    return tuple(map(type, options)) == types and options == (0.0, 0.0, False, False, 0, "auto")


def _gather_new(
    q: Tensor, cache: Tensor, k: Any, v: Any, cos: Any, sin: Any, interleaved: Any
) -> tuple[Tensor, Append]:
    """A cache that is written keeps its dtype, so under autocast the others take that."""
    if require_tensor("k", k).dim() != 4:
        raise ValueError(f"k has shape {tuple(k.shape)}; it must be (B, new, H, D)")
    require_tensor("v", v)
    for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
        if table is not None:
            require_tensor(name, table)
    if autocast_dtype(q) is not None and cache.dtype in DTYPES:
        q, k, v = (x.to(cache.dtype) if x.dtype in DTYPES else x for x in (q, k, v))
    return q, Append(k, v, cos, sin, require_flag("rotary_interleaved", interleaved))


def _lengths(cache_seqlens: Any, q: Tensor) -> Tensor | None:
    if cache_seqlens is None or isinstance(cache_seqlens, Tensor):
        return cache_seqlens
    cache_seqlens = require_integer("cache_seqlens", cache_seqlens)
    if torch.compiler.is_compiling():
        # It may come from `item()`, and then only the running graph can compare it.
        torch._check((cache_seqlens >= -1) & (cache_seqlens < 2**31))
    elif not -1 <= cache_seqlens < 2**31:
        raise ValueError(f"cache_seqlens is {cache_seqlens}; it must be -1, or 0 to the cache's capacity")
    return q.new_full(q.shape[:1], cache_seqlens, dtype=torch.int32)


def _training(q: Any, dropout_p: Any, deterministic: Any, return_attn_probs: Any) -> dict[str, Any]:
    """The fields of a `Call` that the functions without a cache give."""
    ordered, lse = require_flag("deterministic", deterministic), require_flag("return_attn_probs", return_attn_probs)
    share, seed = draw_seed(dropout_p, require_tensor("q", q))
    return {"dropout_p": share, "seed": seed, "deterministic": ordered, "return_lse": lse}


def _options(
    scale: Any, causal: Any, window_size: Any, softcap: Any, slopes: Any, sinks: Any, num_splits: Any, strategy: Any
) -> dict[str, Any]:
    """The fields of a `Call` that all functions give."""
    left, right = integer_pair("window_size", window_size, "(left, right)")
    require_string("strategy", strategy)
    return {
        "softmax_scale": optional_number("softmax_scale", scale),
        "causal": require_flag("causal", causal),
        "window_left": left,
        "window_right": right,
        "softcap": 0.0 if softcap is None else optional_number("softcap", softcap),
        "alibi_slopes": slopes,
        "s_aux": sinks,
        "num_splits": require_integer("num_splits", num_splits),
        "strategy": strategy,
    }


def _hint(name: str, value: Any) -> int:
    return UNKNOWN if isinstance(value, Tensor) else require_integer(name, value)


def _checked(call: Call, casts: bool = True) -> Call:
    for name, value in zip(("q", "k_cache", "v_cache") if call.cached else "qkv", call[:3]):
        require_tensor(name, value)
    for name, optional in zip((*INDICES, "alibi_slopes", "s_aux"), call.tensors[3:]):
        if optional is not None:
            require_tensor(name, optional)
    if casts and autocast_dtype(call.q) is not None:
        q, k, v = autocast_inputs(*call[:3])
        return Call(q, k, v, *call[3:])
    return call


def _run(call: Call) -> Result:
    out, lse = dispatch(_checked(call))
    return (out, lse, None) if call.return_lse else out  # type: ignore[return-value]
