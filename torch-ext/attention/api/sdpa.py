"""torch's `scaled_dot_product_attention`, on the exact kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from ..dispatch.autocast import autocast_inputs
from ..dispatch.dropout import draw_seed
from ..dispatch.exact import attend
from ..dispatch.route import Origin, repeat
from ..dispatch.subclasses import call_as_torch_s_sdpa, is_causal_bias, is_lower_right, overrides_functions, plain_mask
from ..exact.call import NAMES, Call
from ..exact.masks.prepared import Mask
from ..runtime.checks import check_mask
from .arguments import fx_node, optional_number, require_flag, require_tensor
from .masks import is_prepared, mask_fields


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | Mask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention`.

    Args:
        query: (..., Hq, L, E) in float16, bfloat16 or float32. All dimensions before L are optional, and broadcast.
        key: (..., H, S, E).
        value: (..., H, S, Ev). E and Ev are each 1 to 1280.
        attn_mask: broadcasts to (..., Hq, L, S); bool (True attends), or floating and added to the scores; or torch's
            `CausalBias`. With at most four dimensions, it may be a prepared `Mask` or torch's `BlockMask`.
        dropout_p: the share of the weights that is set to 0, by torch's generator.
        is_causal: query i sees keys up to i. It combines with a mask.
        scale: any finite number; 1/sqrt(E) by default.
        enable_gqa: lets H be any divisor of Hq.

    Returns:
        (..., Hq, L, Ev). It is contiguous if the query is, and otherwise has its heads side by side in memory. A row
        that sees no key gives 0.
    """
    if isinstance(query, Proxy):
        return fx_node(scaled_dot_product_attention, locals())
    origin: Origin = (
        scaled_dot_product_attention,
        query,
        key,
        value,
        attn_mask,
        dropout_p,
        is_causal,
        scale,
        enable_gqa,
    )
    # Only with its seed can a call with dropout be known.
    drawn = [draw_seed(query)] if type(dropout_p) is float and dropout_p and type(query) is Tensor else []
    if known := repeat(origin := (*origin, *drawn)):
        return known[0]
    if any(overrides_functions(x) and not is_causal_bias(x) for x in (query, key, value, attn_mask)):
        if is_causal_bias(attn_mask):
            lengths = (query.shape[-2], key.shape[-2])
            attn_mask, is_causal = plain_mask("attn_mask", attn_mask, is_causal, True, lengths, query.device)
        options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
        return call_as_torch_s_sdpa(scaled_dot_product_attention, (query, key, value, attn_mask), **options)
    q, k, v = autocast_inputs(
        require_tensor("query", query), require_tensor("key", key), require_tensor("value", value)
    )
    causal, grouped = require_flag("is_causal", is_causal), require_flag("enable_gqa", enable_gqa)
    scale, share = optional_number("scale", scale), optional_number("dropout_p", dropout_p) or 0.0

    dims, as_given = 4, need_no_broadcast(q.shape, k.shape, v.shape, grouped)
    if not as_given:
        dims = max(q.dim(), k.dim(), v.dim())
        q, k, v = _broadcast(*_with_like_dims(q, k, v, max(dims, 4)), grouped)
    mask: Any = attn_mask
    prepared: dict[str, Any] = {}
    top_left = True
    if mask is not None and is_prepared(mask):
        if dims > 4:
            raise ValueError(f"query has {dims} dimensions; with a {type(mask).__name__} it must have at most 4")
        mask, prepared = mask_fields("attn_mask", mask, q.shape[0], q.shape[1])
    if mask is not None:
        top_left = causal or not is_lower_right(mask)
        mask, causal = plain_mask("attn_mask", mask, causal, top_left, (q.shape[-2], k.shape[-2]), q.device)
    if mask is not None:
        require_tensor("attn_mask", mask)
    options = {"scale": scale, "causal": causal, "top_left": top_left, "dropout_p": share, **prepared}
    if as_given:
        return _attend(q, k, v, mask, options, drawn, origin if drawn or not share else ())

    if mask is not None and not prepared:
        check_mask("attn_mask", mask, q, (*q.shape[:-1], k.shape[-2])[-dims:])
        mask = _with_dims(mask, q.dim())
    out = _attend(q, k, v, mask, options, drawn)[(0,) * (4 - dims)]
    return out.contiguous() if query.is_contiguous() else out


def need_no_broadcast(q: torch.Size, k: torch.Size, v: torch.Size, grouped: bool) -> bool:
    return len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1] and (grouped or q[1] == k[1])


def _with_like_dims(q: Tensor, k: Tensor, v: Tensor, dims: int) -> tuple[Tensor, Tensor, Tensor]:
    for name, tensor in zip(NAMES["sdpa"], (q, k, v)):
        if tensor.dim() < 2:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must have at least 2 dimensions")
    return _with_dims(q, dims), _with_dims(k, dims), _with_dims(v, dims)


def _with_dims(tensor: Tensor, dims: int) -> Tensor:
    return tensor if tensor.dim() == dims else tensor[(None,) * (dims - tensor.dim())]


def _broadcast(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return views with the same leading dimensions, and as many heads in K as in V."""
    leading: list[int] = []
    for sizes in zip(q.shape[:-2], k.shape[:-2], v.shape[:-2]):
        others = [size for size in sizes if size != 1]
        if grouped and len(leading) == q.dim() - 3:
            others = [sizes[0]]
        if any(size != others[0] for size in others):
            shapes = ", ".join(str(tuple(x.shape[:-2])) for x in (q, k, v))
            raise ValueError(
                f"query, key and value have leading dimensions {shapes}; they must broadcast, "
                "apart from the heads if enable_gqa is True"
            )
        leading.append(others[0] if others else 1)
    *batch, heads = leading
    if k.shape[-3] != v.shape[-3] and k.shape[-3] != 1 and v.shape[-3] != 1:
        if 0 in (k.shape[-3], v.shape[-3]) or heads % k.shape[-3] != 0 or heads % v.shape[-3] != 0:
            raise ValueError(
                f"key and value have {k.shape[-3]} and {v.shape[-3]} heads; each must divide query's {heads}"
            )
        k, v = (x.repeat_interleave(heads // x.shape[-3], -3) for x in (k, v))
    kv_heads = v.shape[-3] if k.shape[-3] == 1 else k.shape[-3]
    return _expanded(q, *batch, heads), _expanded(k, *batch, kv_heads), _expanded(v, *batch, kv_heads)


def _expanded(tensor: Tensor, *leading: int) -> Tensor:
    return tensor if tensor.shape[:-2] == leading else tensor.expand(*leading, -1, -1)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: dict[str, Any],
    drawn: list[Tensor],
    origin: Origin = (),
) -> Tensor:
    """The first call with dropout takes the seed that is already `drawn`."""
    if q.dim() == 4:
        seed = drawn.pop() if drawn else draw_seed(q) if options["dropout_p"] else None
        return attend(Call(q, k, v, mask, seed=seed, caller="sdpa", heads_first=True, **options), origin)[0]
    outer, inner = q.shape[:2]
    if mask is not None and (mask.shape[0] != 1 or mask.shape[1] != 1):
        mask = mask.expand(outer, inner, *mask.shape[2:])
        # Merging its first two dimensions would expand the mask in memory.
        if outer > 1 and inner > 1 and mask.stride(0) != inner * mask.stride(1):
            return torch.stack([_attend(q[i], k[i], v[i], mask[i], options, drawn) for i in range(outer)])
    q, k, v, mask = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), None if mask is None else mask.flatten(0, 1)
    return torch.unflatten(_attend(q, k, v, mask, options, drawn), 0, (outer, inner))
