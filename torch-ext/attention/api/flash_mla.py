"""FlashMLA's functions. Their lse leaves the sink out, and is +inf for a row without a key."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Proxy

from ..dispatch.autocast import autocast_inputs
from ..dispatch.route import Origin, repeat
from ..dispatch.topk import DENSE_DECODE, SPARSE_DECODE, SPARSE_PREFILL, WRITE_CACHE
from ..mla import dense_decode, records
from ..mla.call import LATENT
from ..topk import sparse
from .arguments import (
    fx_node,
    optional_number,
    optional_tensor,
    require_flag,
    require_integer,
    require_string,
    require_tensor,
)


class FlashMLASchedMeta:
    """Stands for FlashMLA's plan. It is empty, since each call makes its own on the GPU."""


def get_mla_metadata(*arguments: Any, **keywords: Any) -> tuple[FlashMLASchedMeta, None]:
    """Ignore all arguments, as FlashMLA does."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object = None,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    *,
    strategy: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Decode over a paged latent cache: over all of a sequence's keys, or over those in `indices`.

    Args:
        q: (B, Sq, Hq, D), with D 576 or 512. A key's first 512 channels are its value.
        k_cache: (pages, page_size, Hk, D) in q's dtype; with `indices`, as `write_fp8_cache` fills it.
        block_table: (B, pages of a sequence) in int32; unused with `indices`.
        cache_seqlens: (B,) in int32; likewise.
        head_dim_v: 512.
        tile_scheduler_metadata: is ignored.
        num_splits: is ignored.
        softmax_scale: 1/sqrt(D) by default.
        causal: aligned bottom-right; not with `indices`.
        is_fp8_kvcache: True with `indices`, and only then. All that follows needs them too.
        indices: (B, Sq, topk): rows of the cache, as page * page_size + offset. Any other number is no key.
        attn_sink: (Hq,): multiplies the output by sigmoid(lse - attn_sink).
        extra_k_cache: a second cache of the same format, under the same softmax.
        extra_indices_in_kvcache: its `indices`.
        topk_length: (B,) in int32: only the first so many of `indices` count.
        extra_topk_length: the same for the second cache.
        strategy: "auto", "sm90", "sm80" or "reference".

    Returns:
        The output (B, Sq, Hq, 512), and the lse (B, Hq, Sq) in float32.
    """
    if isinstance(q, Proxy):
        return fx_node(flash_mla_with_kvcache, locals() | {"tile_scheduler_metadata": None})
    selection = (indices, attn_sink, extra_k_cache, extra_indices_in_kvcache, topk_length, extra_topk_length)
    pages = (block_table, cache_seqlens) if indices is None else ()
    options = (head_dim_v, softmax_scale, causal, is_fp8_kvcache, strategy)
    origin = (flash_mla_with_kvcache, q, k_cache, pages, selection, options)
    out, lse = repeat(origin) or _decode(origin)
    return out, lse


def _decode(origin: Origin) -> Sequence[Any]:
    _, q, k_cache, pages, selection, (head_dim_v, scale, causal, is_fp8, strategy) = origin
    _check_value_dim("head_dim_v", head_dim_v)
    inputs = (
        autocast_inputs(require_tensor("q", q), require_tensor("k_cache", k_cache))
        if pages
        else (require_tensor("q", q), require_tensor("k_cache", k_cache))
    )
    scale, strategy = optional_number("softmax_scale", scale), require_string("strategy", strategy)
    causal, is_fp8 = require_flag("causal", causal), require_flag("is_fp8_kvcache", is_fp8)
    named = dict(zip(sparse.DecodeCall._fields[2:], selection))
    if not pages:
        if causal or not is_fp8:
            raise ValueError("indices were given; they need is_fp8_kvcache=True and causal=False")
        tensors = (optional_tensor(*x) for x in named.items())
        return SPARSE_DECODE.run(sparse.DecodeCall._make((*inputs, *tensors, scale, strategy)), origin)
    for name, value in (named | {"is_fp8_kvcache": is_fp8 or None}).items():
        if value is not None:
            raise ValueError(f"{name} was given without indices; only a sparse decode takes it")
    table, lengths = require_tensor("block_table", pages[0]), require_tensor("cache_seqlens", pages[1])
    return DENSE_DECODE.run(dense_decode.DecodeCall._make((*inputs, table, lengths, scale, causal, strategy)), origin)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    strategy: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Prefill over each query's top-k keys.

    Args:
        q: (Sq, Hq, D), with D 576 or 512.
        kv: (Sk, 1, D). A key's first 512 channels are its value.
        indices: (Sq, 1, topk). An entry below 0 or from Sk on is no key.
        sm_scale: any finite number.
        d_v: 512.
        attn_sink: (Hq,): multiplies the output by sigmoid(lse - attn_sink).
        topk_length: (Sq,) in int32: only the first so many of a query's `indices` count.
        strategy: "auto", "sm90", "sm80" or "reference".

    Returns:
        The output (Sq, Hq, 512), and each row's largest scaled score and its lse, both (Sq, Hq) in float32.
    """
    if isinstance(q, Proxy):
        return fx_node(flash_mla_sparse_fwd, locals())
    origin = (flash_mla_sparse_fwd, q, kv, indices, sm_scale, d_v, attn_sink, topk_length, strategy)
    if (found := repeat(origin)) is None:
        _check_value_dim("d_v", d_v)
        inputs = *autocast_inputs(require_tensor("q", q), require_tensor("kv", kv)), require_tensor("indices", indices)
        optional = optional_tensor("attn_sink", attn_sink), optional_tensor("topk_length", topk_length)
        if (scale := optional_number("sm_scale", sm_scale)) is None:
            raise TypeError("sm_scale is None; it must be a number")
        found = SPARSE_PREFILL.run(
            sparse.PrefillCall._make((*inputs, *optional, scale, require_string("strategy", strategy))), origin
        )
    return found[0], found[1], found[2]


def write_fp8_cache(k_cache: Tensor, latents: Tensor, slots: Tensor) -> None:
    """Quantize latents into the cache of a sparse decode.

    Args:
        k_cache: (pages, page_size, 1, 656 or 584) in float8_e4m3fn, uint8 or int8.
        latents: (T, 576 or 512) in bfloat16 or float16, with the rotary channels last.
        slots: (T,) in int32 or int64: each one's row, as page * page_size + offset. A negative one is skipped.
    """
    if isinstance(k_cache, Proxy):
        fx_node(write_fp8_cache, locals())
        return
    origin = (write_fp8_cache, k_cache, latents, slots)
    if repeat(origin) is None:
        WRITE_CACHE.run(records.WriteCall._make(map(require_tensor, records.WriteCall._fields, origin[1:])), origin)


def _check_value_dim(name: str, value: object) -> None:
    if require_integer(name, value) != LATENT:
        raise ValueError(f"{name} is {value}; it must be {LATENT}")
