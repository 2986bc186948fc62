"""A short way for the layers that most models have. In eager inference, the general one costs more than the launch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...dispatch.exact import attend
from ...dispatch.route import repeat
from ...exact.call import Call
from ...runtime.torch_private import is_any_autocast_enabled, is_observed
from .arguments import HARMLESS
from .mask import LazyMask, MaskSource
from .pattern import Pattern

# Beside a mask of ours, these change nothing that its pattern does not say.
_PLAIN_KEYWORDS = HARMLESS | {"position_ids", "sliding_window", "is_causal"}


def attend_plainly(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, scaling: Any, keywords: dict[str, Any]
) -> Tensor | None:
    """Return (B, S, H, Dv), or None if the call needs more than a causal flag and a window. It has no dropout."""
    # A checkpoint's two passes must save the same tensors, and the general way saves them transposed.
    if is_observed() or torch.is_grad_enabled() or is_any_autocast_enabled():
        return None
    if type(mask) is not LazyMask or type(scaling) is not float:
        return None
    if not type(query) is type(key) is type(value) is Tensor or not query.ndim == key.ndim == 4:
        return None
    (batch, _, queries, _), (key_batch, _, keys, _), source = query.shape, key.shape, mask.source
    if source.values is not None or source.shape != (batch, 1, queries, keys) or not keywords.keys() <= _PLAIN_KEYWORDS:
        return None
    pattern = source.pattern if queries == 1 else _pattern_after_restarts(source, keywords.get("position_ids"))
    if pattern is None or pattern.keys != keys or not pattern.kept is pattern.sequence_ids is pattern.dense is None:
        return None
    # The result is laid out like the query, and models expect its heads side by side.
    if key_batch != batch or not query.dtype is key.dtype is value.dtype or (queries > 1 and query.is_contiguous()):
        return None
    origin = (attend_plainly, query, key, value, scaling, pattern.causal, pattern.window)
    out: Tensor = (repeat(origin) or attend(_call(query, key, value, scaling, pattern), origin))[0]
    return out.transpose(1, 2)


def _pattern_after_restarts(source: MaskSource, position_ids: Tensor | None) -> Pattern | None:
    """The first layer of a pass takes the general way, which looks for packed sequences."""
    if position_ids is None:
        return source.pattern
    return source.restarts[1] if source.restarts is not None and source.restarts[0] is position_ids else None


def _call(query: Tensor, key: Tensor, value: Tensor, scaling: float, pattern: Pattern) -> Call:
    left, right = pattern.window
    return Call(
        query, key, value, scale=scaling, causal=pattern.causal, window_left=left, window_right=right, heads_first=True
    )
