"""A layer's `indices`, on the top-k kernels wherever those beat a dense mask."""

from __future__ import annotations

import torch
from torch import Tensor

from ...api.topk import topk_attention
from ...dispatch.autograd import needs_gradients
from ...runtime.tiling import ceil_div
from .layer import Layer
from .pattern import NO_WINDOW, Pattern, can_read

# A dense kernel takes as long to read a key as to multiply it with so many rows.
ROWS_FOR_EACH_READ = 150
# The top-k kernels read a query's keys once for each so many heads of a group. A gathered key costs as much as two.
GATHERED_HEADS, GATHER_COST = 64, 2
# Preparing the indices takes about as long as reading this much.
MIN_SAVED_BYTES = 2**29


def attend_selected(layer: Layer, pattern: Pattern) -> Tensor | None:
    """Return None if the layer needs the dense kernels, or is faster on them."""
    _, q, k, v, options = layer
    if options.indices is None or not (_takes(layer, pattern) and _pays(q, k, v, options.indices.shape[-1])):
        return None
    # A mask counts a repeated index once.
    indices = options.indices.expand(*q.shape[:2], -1).sort().values.long()
    valid = (indices.diff(prepend=indices[..., :1] - 1) != 0) & (indices >= 0) & (indices < pattern.keys)
    if pattern.causal:
        valid &= indices <= torch.arange(pattern.keys - q.shape[1], pattern.keys, device=q.device)[:, None]
    if (mask := pattern.mask()) is not None:
        values = mask.expand(q.shape[0], 1, q.shape[1], pattern.keys)[:, 0].gather(2, indices * valid)
        if values.dtype == torch.bool:
            valid &= values
        elif not can_read(values) or bool(values.where(valid, 0).any()):
            # Models make their floating mask from the indices, but this one may be a bias.
            return None
    out = topk_attention(q, k, v, indices.where(valid, -1), options.scaling, sinks=layer.sinks)
    assert isinstance(out, Tensor)
    return out


def _takes(layer: Layer, pattern: Pattern) -> bool:
    options, sinks, dense = layer.options, layer.sinks, pattern.dense
    assert options.indices is not None
    by_head = options.indices.dim() != 3 or (dense is not None and dense.dim() > 2 and dense.shape[-3] != 1)
    has_others = options.position_bias is not None or options.block_indices is not None or layer.has_offsets(pattern)
    changes_weights = options.softcap or options.dropout or (sinks is not None and sinks.dim() > 1)
    trains = needs_gradients(layer.q, layer.k, layer.v, sinks, dense)
    return pattern.window == NO_WINDOW and not (by_head or has_others or changes_weights or trains)


def _pays(q: Tensor, k: Tensor, v: Tensor, count: int) -> bool:
    queries, group = q.shape[1], q.shape[2] // k.shape[2]
    gathered = GATHER_COST * queries * count * ceil_div(group, GATHERED_HEADS)
    read = k.shape[1] * max(ROWS_FOR_EACH_READ, queries * group) // ROWS_FOR_EACH_READ
    key_bytes = k.shape[0] * k.shape[2] * (k.shape[3] + v.shape[3]) * k.dtype.itemsize
    return count > 0 and (read - gathered) * key_bytes >= MIN_SAVED_BYTES
