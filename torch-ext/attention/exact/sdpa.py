"""torch's `scaled_dot_product_attention`, on the exact kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from .._arguments import optional_number, require_flag, require_tensor
from .._checks import check_mask, check_shapes, check_tensor
from .._library import autocast_inputs
from .._no_gradients import refuse_tangents
from .._operand import describe_fake
from .._subclasses import call_as_torch_s_sdpa, is_causal_bias, is_lower_right, overrides_functions, plain_mask
from .dispatch import dispatch
from .dropout import draw_seed
from .prepared import TORCH, TORCH_GROUPED
from .problem import DTYPES, MAX_HEAD_DIM, Call
from .shortcut import attend_plainly

NAMES = ("query", "key", "value")


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention`.

    Args:
        query: (..., Hq, L, E) in float16, bfloat16 or float32. All dimensions before L are optional, and broadcast.
        key: (..., H, S, E).
        value: (..., H, S, Ev). E and Ev are each 1 to 256.
        attn_mask: broadcasts to (..., Hq, L, S); bool (True attends), or floating and added to the scores; or torch's
            `CausalBias`.
        dropout_p: the share of the weights that is set to 0, by torch's generator.
        is_causal: query i sees keys up to i. It combines with a mask.
        scale: any finite number; 1/sqrt(E) by default.
        enable_gqa: lets H be any divisor of Hq.

    Returns:
        (..., Hq, L, Ev), with the heads side by side in memory. A row that sees no key gives 0.
    """
    if attn_mask is None and type(dropout_p) is float and type(enable_gqa) is bool and not dropout_p:
        done = attend_plainly(query, key, value, scale, is_causal, "auto", TORCH_GROUPED if enable_gqa else TORCH)
        if done is not None:
            return done
    given = (query, key, value, None if is_causal_bias(attn_mask) else attn_mask)
    if any(overrides_functions(x) and not is_causal_bias(x) for x in given):
        if is_causal_bias(attn_mask):
            lengths = (query.shape[-2], key.shape[-2])
            attn_mask, is_causal = plain_mask("attn_mask", attn_mask, is_causal, True, lengths, query.device)
        options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
        return call_as_torch_s_sdpa(scaled_dot_product_attention, (query, key, value, attn_mask), **options)
    for name, tensor in zip(NAMES, (query, key, value)):
        if require_tensor(name, tensor).dim() < 2:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must have at least 2 dimensions")
    causal, scale = require_flag("is_causal", is_causal), optional_number("scale", scale)
    q, k, v = autocast_inputs(query, key, value)
    for name, tensor in zip(NAMES, (q, k, v)):
        check_tensor(name, tensor, DTYPES if tensor is q else (q.dtype,), q)

    dims = max(q.dim(), k.dim(), v.dim())
    q, k, v = (_with_dims(x, max(dims, 4)) for x in (q, k, v))
    q, k, v = _broadcast(q, k, v, require_flag("enable_gqa", enable_gqa))
    top_left = causal or not is_lower_right(attn_mask)
    mask, causal = plain_mask("attn_mask", attn_mask, causal, top_left, (q.shape[-2], k.shape[-2]), q.device)
    if mask is not None:
        check_mask("attn_mask", require_tensor("attn_mask", mask), q, (*q.shape[:-1], k.shape[-2])[-dims:])
        mask = _with_dims(mask, q.dim())
    refuse_tangents("scaled_dot_product_attention", q, k, v, mask)
    return _attend(q, k, v, mask, causal, top_left, scale, dropout_p)[(0,) * (4 - dims)]


def _with_dims(tensor: Tensor, dims: int) -> Tensor:
    return tensor if tensor.dim() == dims else tensor[(None,) * (dims - tensor.dim())]


def _broadcast(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Views with the same leading dimensions, and as many heads in K as in V."""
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
    causal: bool,
    top_left: bool,
    scale: float | None,
    dropout_p: float,
) -> Tensor:
    if q.dim() == 4:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        check_shapes(describe_fake(q), describe_fake(k), describe_fake(v), MAX_HEAD_DIM, NAMES)
        share, seed = draw_seed(dropout_p, q)
        call = Call(q, k, v, scale, causal, mask, top_left=top_left, dropout_p=share, seed=seed)
        return dispatch(call)[0].transpose(1, 2)
    outer, inner = q.shape[:2]
    if mask is not None and (mask.shape[0] != 1 or mask.shape[1] != 1):
        mask = mask.expand(outer, inner, *mask.shape[2:])
        # Merging its first two dimensions would expand the mask in memory.
        if outer > 1 and inner > 1 and mask.stride(0) != inner * mask.stride(1):
            return torch.stack(
                [_attend(q[i], k[i], v[i], mask[i], causal, top_left, scale, dropout_p) for i in range(outer)]
            )
    merged = _attend(
        q.flatten(0, 1),
        k.flatten(0, 1),
        v.flatten(0, 1),
        None if mask is None else mask.flatten(0, 1),
        causal,
        top_left,
        scale,
        dropout_p,
    )
    return torch.unflatten(merged, 0, (outer, inner))
