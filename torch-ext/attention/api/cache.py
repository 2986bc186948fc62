"""What FlashAttention 2's and 3's functions do alike with a cache and what is appended to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch.autocast import autocast_dtype, autocast_inputs
from ..exact.checks import DTYPES
from ..runtime.torch_private import check_when_run
from .arguments import optional_tensor, require_flag, require_integer, require_tensor


def cache_fields(
    q: Any, k_cache: Any, v_cache: Any, new: Sequence[Any], lengths: Any, offsets: Any = None, packed: bool = False
) -> dict[str, Any]:
    """Return fields of a `Call`. `offsets` are those of the queries, and `packed` says that the new keys have some."""
    q, k_cache, v_cache = require_tensor("q", q), require_tensor("k_cache", k_cache), require_tensor("v_cache", v_cache)
    k, v, cos, sin, interleaved = new
    if k is not None or v is not None:
        if require_tensor("k", k).dim() != (3 if packed else 4):
            raise ValueError(f"k has shape {tuple(k.shape)}; it must be ({'total' if packed else 'B, new'}, H, D)")
        q, k, v = _appended_inputs(q, k, require_tensor("v", v), k_cache.dtype)
    elif cos is not None or sin is not None:
        raise ValueError("rotary_cos and rotary_sin were given without k and v; they apply only when appending")
    else:
        q, k_cache, v_cache = autocast_inputs(q, k_cache, v_cache)
    return {
        "q": q,
        "k": k_cache,
        "v": v_cache,
        "cache_seqlens": _lengths(lengths, q, optional_tensor("cu_seqlens_q", offsets)),
        "new_k": k,
        "new_v": v,
        "rotary_cos": optional_tensor("rotary_cos", cos),
        "rotary_sin": optional_tensor("rotary_sin", sin),
        "rotary_interleaved": require_flag("rotary_interleaved", interleaved),
        "cached": True,
        "appended": 0 if k is None else k.shape[-3],
    }


def _appended_inputs(q: Tensor, k: Tensor, v: Tensor, cache_dtype: torch.dtype) -> tuple[Tensor, ...]:
    """A cache that is written keeps its dtype, so under autocast the others take that if they can."""
    if autocast_dtype(q) is None or cache_dtype not in DTYPES:
        return autocast_inputs(q, k, v)
    return tuple(x.to(cache_dtype) if x.dtype in DTYPES else x for x in (q, k, v))


def _lengths(cache_seqlens: Any, q: Tensor, offsets: Tensor | None) -> Tensor | None:
    if cache_seqlens is None or isinstance(cache_seqlens, Tensor):
        return optional_tensor("cache_seqlens", cache_seqlens)
    cache_seqlens = require_integer("cache_seqlens", cache_seqlens)
    if torch.compiler.is_compiling():
        # It may come from `item()`, and then only the running graph can compare it.
        check_when_run((cache_seqlens >= -1) & (cache_seqlens < 2**31))
    elif not -1 <= cache_seqlens < 2**31:
        raise ValueError(f"cache_seqlens is {cache_seqlens}; it must be -1, or 0 to the cache's capacity")
    shape = q.shape[:1] if offsets is None else (max(offsets.numel() - 1, 0),)
    return q.new_full(shape, cache_seqlens, dtype=torch.int32)
