"""The plain cases of diffusers' two stock processors, without a mode.

UNets and SD3 are limited by the host, so a mode would cost them more than the kernels gain.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

_SOURCE = "diffusers.models.attention_processor"
# All that those processors and their module refer to in diffusers 0.43. A version that uses more may do more.
_KNOWN_NAMES = frozenset(
    """
    F __call__ __class__ __name__ add_k_proj add_q_proj add_v_proj cat context_pre_only deprecate dtype get group_norm
    heads inspect items keys len logger ndim norm_added_k norm_added_q norm_cross norm_encoder_hidden_states norm_k
    norm_q parameters prepare_attention_mask processor rescale_output_factor reshape residual_connection
    scaled_dot_product_attention set shape signature spatial_norm to to_add_out to_k to_out to_q to_v torch transpose
    view warning
    """.split()  # noqa: SIM905
)


def is_stock_attention(module: object) -> bool:
    kind: Any = type(module)
    return _stock_name(kind.forward) == "Attention.forward"


def attend_directly(
    module: Any,
    attend: Callable[..., Tensor],
    /,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    **others: Any,
) -> Any:
    """Return what the module's `forward` would, or None if this is not a plain case."""
    x, context = hidden_states, encoder_hidden_states
    if others or attention_mask is not None or x.dim() != 3:
        return None
    if context is not None and (context.dim() != 3 or context.shape[0] != x.shape[0]):
        return None
    processor = _stock_name(type(module.processor).__call__)
    if processor == "AttnProcessor2_0.__call__" and _only_attends(module):
        source = x if context is None else context
        return _project(
            module, _attend(attend, *_heads(module, module.to_q(x), module.to_k(source), module.to_v(source)))
        )
    if processor == "JointAttnProcessor2_0.__call__" and context is not None:
        image = _heads(module, module.to_q(x), module.to_k(x), module.to_v(x))
        text = _heads(
            module, module.add_q_proj(context), module.add_k_proj(context), module.add_v_proj(context), "added_"
        )
        out = _attend(attend, *(torch.cat(pair, 1) for pair in zip(image, text)))
        x, context = out[:, : x.shape[1]], out[:, x.shape[1] :]
        context = context if module.context_pre_only else module.to_add_out(context)
        return _project(module, x), context
    return None


def _stock_name(method: Any) -> str | None:
    """Name a method of diffusers that nobody has replaced or wrapped."""
    is_theirs = type(method) is FunctionType and method.__globals__.get("__name__") == _SOURCE
    return method.__qualname__ if is_theirs and _uses_known_names(method.__code__) else None


@functools.cache
def _uses_known_names(code: CodeType) -> bool:
    return _KNOWN_NAMES.issuperset(code.co_names)


def _only_attends(module: Any) -> bool:
    has_norms = module.spatial_norm is not None or module.group_norm is not None or module.norm_cross
    return not (has_norms or module.residual_connection) and module.rescale_output_factor == 1


def _heads(module: Any, q: Tensor, k: Tensor, v: Tensor, prefix: str = "") -> tuple[Tensor, Tensor, Tensor]:
    """Return (B, S, H, D), with Q and K normed."""
    sizes = (q.shape[0], -1, module.heads, k.shape[2] // module.heads)
    q, k, norm_q, norm_k = q.view(sizes), k.view(sizes), *(getattr(module, f"norm_{prefix}{x}") for x in "qk")
    return q if norm_q is None else norm_q(q), k if norm_k is None else norm_k(k), v.view(sizes)


def _attend(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2).flatten(2)


def _project(module: Any, x: Tensor) -> Tensor:
    linear, dropout = module.to_out
    return dropout(linear(x))
