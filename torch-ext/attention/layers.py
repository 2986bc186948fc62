"""Layers for `kernels.kernelize`. Each replaces a module whose `forward` has the arguments of torch's SDPA."""

from __future__ import annotations

from torch import Tensor, nn

from .api.sage import sageattn
from .api.sdpa import scaled_dot_product_attention

__all__ = ["SageAttention", "ScaledDotProductAttention"]


class ScaledDotProductAttention(nn.Module):
    """Computes exact attention."""

    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        return scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


class SageAttention(nn.Module):
    """`sageattn`, on (B, H, S, D) tensors in float16 or bfloat16."""

    has_backward = False
    can_torch_compile = True

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        out = sageattn(
            query, key, value, "HND", is_causal, scale, attn_mask=attn_mask, dropout_p=dropout_p, enable_gqa=enable_gqa
        )
        assert isinstance(out, Tensor)
        return out
