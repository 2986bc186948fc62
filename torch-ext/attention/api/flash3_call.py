"""From FlashAttention 3's arguments to a `Call`."""

from __future__ import annotations

from typing import Any

from ..dispatch.autocast import autocast_inputs
from ..exact.call import INDICES, UNBOUNDED, Call
from .arguments import (
    descale_fields,
    integer_pair,
    optional_number,
    optional_tensor,
    require_flag,
    require_integer,
    require_tensor,
)
from .cache import cache_fields

# The caller's names for these fields.
_NAMES = {"block_table": "page_table", "return_lse": "return_attn_probs"}
_APPENDED = ("new_k", "new_v", "rotary_cos", "rotary_sin", "rotary_interleaved")


def checked(q: Any, k: Any, v: Any, descales: tuple[Any, ...], options: tuple[Any, ...], others: Any) -> Call:
    """`options` are the arguments that all functions have, and `others` pairs of a field's name and its value."""
    scale, causal, window_size, chunk, softcap, num_splits, sm_margin, s_aux = options
    given = dict(others)
    fields: dict[str, Any] = {"caller": "flash3"}
    if given.pop("cached", False):
        new, lengths = [given.pop(name) for name in _APPENDED], given.pop("cache_seqlens")
        fields = cache_fields(q, k, v, new, lengths, given["cu_seqlens_q"], given["cu_seqlens_k_new"] is not None)
        fields |= {"caller": "kvcache3", "return_lse": require_flag("return_softmax_lse", given.pop("return_lse"))}
    else:
        fields |= dict(zip("qkv", autocast_inputs(*(require_tensor(name, x) for name, x in zip("qkv", (q, k, v))))))
        # Packed queries on padded keys are a call on a cache.
        if given.get("cu_seqlens_q") is not None and given["cu_seqlens_k"] is None:
            fields |= {"cached": True, "cache_seqlens": optional_tensor("seqused_k", given.pop("seqused_k"))}
    for name, value in given.items():
        check = optional_tensor if name in INDICES else require_integer if name.startswith("max_") else require_flag
        fields[name] = check(_NAMES.get(name, name), value)
    left, right = integer_pair("window_size", window_size, "(left, right)")
    return Call(
        sinks=optional_tensor("s_aux", s_aux),
        scale=optional_number("softmax_scale", scale),
        causal=require_flag("causal", causal),
        window_left=max(left, UNBOUNDED),
        window_right=max(right, UNBOUNDED),
        softcap=optional_number("softcap", softcap) or None,
        dropout_p=0.0,
        num_splits=max(require_integer("num_splits", num_splits), 0),
        attention_chunk=require_integer("attention_chunk", chunk),
        sm_margin=require_integer("sm_margin", sm_margin),
        **descale_fields(descales),
        **fields,
    )
