"""`torch.nn.functional.multi_head_attention_forward`, around another attention function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from ...runtime.checks import check_tensor


def multi_head_attention(
    attend: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, None]:
    """The inputs are (S, B, E), or (S, E). True in a mask hides a key."""
    _refuse_weights(need_weights)
    if (
        not query.dim() == key.dim() == value.dim()
        or query.dim() not in (2, 3)
        or query.shape[-1] != embed_dim_to_check
    ):
        shapes = ", ".join(str(tuple(x.shape)) for x in (query, key, value))
        raise ValueError(f"query, key and value have shapes {shapes}; query must be (L, [N,] {embed_dim_to_check})")
    if is_causal and attn_mask is None:
        raise ValueError("is_causal is True, but attn_mask is None; it is a hint that attn_mask is causal")
    if in_proj_weight is not None and not use_separate_proj_weight and query is key and key is value:
        q, k, v = linear(query, in_proj_weight, in_proj_bias).chunk(3, -1)
    else:
        separate = use_separate_proj_weight or in_proj_weight is None
        weights = (q_proj_weight, k_proj_weight, v_proj_weight) if separate else in_proj_weight.chunk(3)  # type: ignore[union-attr]
        biases = (None,) * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
        q, k, v = map(linear, (query, key, value), weights, biases)  # type: ignore[arg-type]
    if query.dim() == 2:
        q, k, v = q[:, None], k[:, None], v[:, None]
        key_padding_mask = None if key_padding_mask is None else key_padding_mask[None]

    q, k, v = (x.unflatten(2, (num_heads, -1)).permute(1, 2, 0, 3) for x in (q, k, v))
    k, v = (x if static is None else static.unflatten(0, q.shape[:2]) for x, static in ((k, static_k), (v, static_v)))
    # As in torch, the hint stands for the mask unless there is padding.
    causal = is_causal and key_padding_mask is None
    mask = _bias(None if causal else attn_mask, key_padding_mask, q, k.shape[2])
    keys = k.shape[2]
    k, v = _with_more_keys(k, bias_k, add_zero_attn), _with_more_keys(v, bias_v, add_zero_attn)
    if mask is not None and k.shape[2] != keys:
        mask = pad(mask, (0, k.shape[2] - keys))
    out = attend(q, k, v, mask, dropout_p if training else 0.0, causal).permute(2, 0, 1, 3).flatten(2)
    return linear(out.contiguous().view(*query.shape[:-1], out.shape[2]), out_proj_weight, out_proj_bias), None


def self_attention(attend: Callable[..., Tensor], x: Tensor, *arguments: Any) -> tuple[Tensor, None]:
    """Stands for the module's fast path, which only the compiler takes under a mode. `x` is (B, S, E)."""
    _, _, _, heads, in_weight, in_bias, out_weight, out_bias, mask, need_weights, _, _ = arguments
    _refuse_weights(need_weights)
    q, k, v = linear(x, in_weight, in_bias).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    out = attend(q, k, v, mask[:, None, None] if mask is not None and mask.dim() == 2 else mask)
    return linear(out.transpose(1, 2).flatten(2), out_weight, out_bias), None


def _refuse_weights(need_weights: bool) -> None:
    if need_weights:
        raise NotImplementedError(
            "need_weights is True, which is MultiheadAttention's default, but org/attention returns no attention "
            "weights; pass need_weights=False"
        )


def _with_more_keys(x: Tensor, learned: Tensor | None, zeros: bool) -> Tensor:
    if learned is not None:
        x = torch.cat([x, learned.view(1, x.shape[1], 1, -1).expand(x.shape[0], -1, -1, -1)], 2)
    return pad(x, (0, 0, 0, 1)) if zeros else x


def _bias(pairs: Tensor | None, padding: Tensor | None, q: Tensor, keys: int) -> Tensor | None:
    """Join both masks into one to add. Padding alone stays one row for each sequence."""
    batch, heads, queries, _ = q.shape
    if pairs is not None:
        shape = (queries, keys) if pairs.dim() == 2 else (batch * heads, queries, keys)
        pairs = _additive("attn_mask", pairs, q, shape)
        pairs = pairs if pairs.dim() == 2 else pairs.unflatten(0, (batch, heads))
    if padding is None:
        return pairs
    padding = _additive("key_padding_mask", padding, q, (batch, keys))[:, None, None]
    return padding if pairs is None else pairs + padding


def _additive(name: str, mask: Tensor, q: Tensor, shape: tuple[int, ...]) -> Tensor:
    check_tensor(name, mask, (mask.dtype if mask.is_floating_point() else torch.bool,), q, shape)
    return mask if mask.is_floating_point() else torch.zeros_like(mask, dtype=q.dtype).masked_fill_(mask, -torch.inf)
