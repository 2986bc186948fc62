"""The attention functions. They take (B, H, S, D), and return (B, S, H, Dv) and no weights."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ...api.arguments import optional_number
from ...api.flash import flash_attn_func, flash_attn_with_kvcache
from ...api.sage import sageattn
from ...dispatch import exact
from ...dispatch.autocast import autocast_inputs
from ...dispatch.autograd import needs_gradients
from ...dispatch.dropout import draw_seed
from ...exact.call import Call
from .arguments import read_options
from .layer import Layer, layer_pattern, score_mask
from .paged import attend_paged
from .pattern import NO_WINDOW, Pattern
from .plain import attend_plainly
from .selected import attend_selected
from .sequence_ops import attend_sequences

Result = tuple[Tensor, None]


def _attention_function(flash_name: bool, quantized: bool) -> Any:
    def forward(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        dropout: float = 0.0,
        scaling: float | None = None,
        **keywords: Any,
    ) -> Result:
        if not (flash_name or quantized or dropout):
            out = attend_plainly(query, key, value, attention_mask, scaling, keywords)
            if out is not None:
                return out, None
        if keywords.get("output_attentions"):
            warnings.warn('org/attention returns no attention weights; use attn_implementation="eager"', stacklevel=2)
        options = read_options(module, {**keywords, "dropout": dropout, "scaling": scaling})
        layer = Layer(module, *_inputs(query, key, value), options)
        if options.write_index is not None:
            return attend_paged(layer), None
        return _attend(layer, layer_pattern(layer, attention_mask, flash_name), quantized), None

    return forward


attend = _attention_function(flash_name=False, quantized=False)
attend_quantized = _attention_function(flash_name=False, quantized=True)
# Some models leave their window out of the mask if the implementation's name has "flash" in it.
attend_like_flash = _attention_function(flash_name=True, quantized=False)


def _inputs(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = autocast_inputs(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
    # Norms and rotary tables in float32 widen Q and K alone.
    if q.dtype != v.dtype or k.dtype != v.dtype:
        q, k = q.to(v.dtype), k.to(v.dtype)
    # Learned queries have no batch.
    if q.shape[0] != k.shape[0] and 1 in (q.shape[0], k.shape[0]):
        batch = max(q.shape[0], k.shape[0])
        q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))
    return q, k, v


def _attend(layer: Layer, pattern: Pattern, quantized: bool) -> Tensor:
    module, q, k, v, options = layer
    if pattern.keys != k.shape[1]:
        k, v = k[:, : pattern.keys], v[:, : pattern.keys]
    if layer.changes_scores:
        own = Layer(module, q, k, v, options)
        selected = attend_selected(own, pattern)
        return _attend_masked(own, score_mask(layer, pattern), pattern) if selected is None else selected
    keywords = layer.keywords(pattern.causal, pattern.window)
    trains = bool(options.dropout) or needs_gradients(q, k, v, layer.sinks)
    training: dict[str, Any] = {"dropout_p": options.dropout, "deterministic": bool(options.deterministic)}

    out: Any
    if layer.has_offsets(pattern):
        return torch.unflatten(layer.attend_by_offsets(k, v, **keywords, **training), 0, q.shape[:2])
    if pattern.sequences is not None:
        out = attend_sequences(_call(Layer(module, q, k, v, options), pattern), *pattern.sequences, pattern.kept)
    elif pattern.spans is not None and not trains:
        starts, stops = pattern.spans
        out = flash_attn_with_kvcache(q, k, v, cache_seqlens=stops, cache_leftpad=starts, **keywords)
    elif (mask := pattern.mask()) is not None:
        out = _attend_masked(Layer(module, q, k, v, options), mask, pattern)
    elif quantized and not (trains or getattr(module, "training", False)) and _sageattn_takes(layer, pattern):
        out = sageattn(q, k, v, "NHD", pattern.causal and q.shape[1] > 1, options.scaling)
    else:
        out = flash_attn_func(q, k, v, **keywords, **training)
    return out


def _sageattn_takes(layer: Layer, pattern: Pattern) -> bool:
    """Its causal mask is aligned to the first key."""
    aligned = not pattern.causal or layer.q.shape[1] in (1, pattern.keys)
    plain = pattern.window == NO_WINDOW and layer.options.softcap is None and layer.sinks is None
    return aligned and plain and layer.q.dtype != torch.float32


def _call(layer: Layer, pattern: Pattern, mask: Tensor | None = None, sinks_by_query: bool = False) -> Call:
    options = layer.options
    share = optional_number("dropout", options.dropout) or 0.0
    return Call(
        *layer[1:4],
        mask,
        None if sinks_by_query else layer.sinks,
        seed=draw_seed(layer.q) if share else None,
        scale=optional_number("scaling", options.scaling),
        causal=pattern.causal,
        window_left=pattern.window[0],
        window_right=pattern.window[1],
        softcap=optional_number("softcap", options.softcap) or None,
        dropout_p=share,
        return_lse=sinks_by_query,
        # With a mask, the deterministic kernels are the only ones.
        deterministic=bool(options.deterministic) and mask is None,
    )


def _attend_masked(layer: Layer, mask: Tensor | None, pattern: Pattern) -> Tensor:
    sinks = layer.sinks
    by_query = sinks is not None and sinks.dim() > 1
    out, lse = exact.attend(_call(layer, pattern, mask, by_query))
    if by_query:
        # A sink leaves the keys this share of the weight.
        out = (out * (lse[..., None] - sinks).sigmoid().transpose(1, 2)).to(out.dtype).contiguous()
    return out
