"""Attention under continuous batching, where all requests lie in one row and the cache has pages."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from ...api.flash import flash_attn_with_kvcache
from ...exact.call import UNBOUNDED
from .layer import Layer
from .pattern import NO_WINDOW


def attend_paged(layer: Layer) -> Tensor:
    """Returns (1, tokens, H, Dv)."""
    if layer.changes_scores:
        raise NotImplementedError(
            "the model passes a position bias, selected keys or a sink for each query, which org/attention cannot "
            "take under continuous batching; use generate()"
        )
    value_dim = layer.v.shape[3]
    # transformers 5.17 hands over the cache. In later versions the model has already been through it.
    if hasattr(layer.options.cache, "sliding_windows"):
        layer = _through_cache(layer)
    _, q, k, v, options = layer
    left = layer.window()[0]
    keywords = layer.keywords(True, NO_WINDOW if left == UNBOUNDED else (left, 0))

    out: Any
    if options.block_table is None:
        out = layer.attend_by_offsets(k, v, **keywords)
    else:
        # Each request has one query, whose key is not in the cache yet.
        lengths = layer.offsets()[1][: q.shape[1] + 1].diff() - 1
        assert options.k_cache is not None
        assert options.v_cache is not None
        keywords = {**keywords, "cache_seqlens": lengths, "block_table": options.block_table}
        new_k, new_v = k.transpose(0, 1), v.transpose(0, 1)
        out = flash_attn_with_kvcache(q.transpose(0, 1), options.k_cache, options.v_cache, new_k, new_v, **keywords)
    return out.view(*q.shape[:3], -1)[..., :value_dim]


def _through_cache(layer: Layer) -> Layer:
    """Do for this layer what the model itself does in later versions. The cache knows the window, or 1 for none."""
    module, q, k, v, options = layer
    cache, index = options.cache, module.layer_idx
    window = cache.sliding_windows[index]
    kind = "full_attention" if window == 1 else "sliding_attention"
    offsets, longest = (x[kind] if isinstance(x, dict) else x for x in (options.cu_seq_lens_k, options.max_length_k))
    options = options._replace(
        cu_seq_lens_k=offsets, max_length_k=longest, sliding_window=None if window == 1 else window
    )
    if v.shape[3] != k.shape[3]:
        v = pad(v, (0, k.shape[3] - v.shape[3]))
    if options.block_table is None:
        k, v = cache.update(k.transpose(1, 2), v.transpose(1, 2), index, options.read_index, options.write_index)
        return Layer(module, q, k[None], v[None], options)
    group, place = cache.layer_index_to_group_indices[index]
    k_cache, v_cache = (x[place].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache))
    return Layer(
        module, q, k, v, options._replace(k_cache=k_cache, v_cache=v_cache, block_table=options.block_table[group])
    )
