"""The mode in which a switched module's methods run. It sees each of torch's functions, and replaces attention."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import multi_head_attention_forward
from torch.overrides import TorchFunctionMode

from ...api.flex import flex_attention
from ...api.sage import sageattn
from ...api.sdpa import need_no_broadcast, scaled_dot_product_attention
from ...dispatch.autocast import autocast_dtype
from ...dispatch.autograd import needs_gradients
from ...dispatch.subclasses import is_causal_bias, overrides_functions
from ...exact.masks.flex import FLEX_MODULE
from ...runtime.torch_private import (
    builtin_sdpa,
    constant_when_compiled,
    function_modes,
    is_in_autograd_function,
    native_multi_head_attention,
)
from .multihead import multi_head_attention, self_attention

# The compiler of torch 2.11 cannot trace this method from a mode.
_UNFLATTEN = Tensor.unflatten
# The switches that have served a call. The compiler adds to this as it traces, so no graph has to.
_SERVED: set[str] = set()


@constant_when_compiled
def _note_call(switch: str) -> None:
    _SERVED.add(switch)


@constant_when_compiled
def has_served(switch: str) -> bool:
    return switch in _SERVED


class Scope(TorchFunctionMode):
    def __init__(self, switch: str, quantized: bool) -> None:
        self.switch, self.quantized, self.in_function = switch, quantized, is_in_autograd_function()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is builtin_sdpa:
            func = self.attend
        elif func is multi_head_attention_forward:
            func, args = multi_head_attention, (self.attend, *args)
        elif func is native_multi_head_attention:
            func, args = self_attention, (self.attend, *args)
        elif func is _UNFLATTEN and torch.compiler.is_dynamo_compiling():
            func = torch.unflatten
        return func(*args, **kwargs) if kwargs else func(*args)

    def is_like(self, other: Scope | None) -> bool:
        return other is not None and vars(other) == vars(self)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        _note_call(self.switch)
        if dropout_p and not self.in_function and is_in_autograd_function():
            raise NotImplementedError(
                "a reentrant checkpoint holds attention with dropout, but no module or method around it, so torch's "
                "attention would run in the backward pass; checkpoint a module, or use patch_sdpa()"
            )
        return attend_as_asked(self.quantized, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)

    def attend_flex(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: Any = None,
        block_mask: Any = None,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        kernel_options: Any = None,
        *,
        return_aux: Any = None,
    ) -> Any:
        _note_call(self.switch)
        plain = score_mod is None and not return_lse and return_aux is None
        if self.quantized and plain and _sageattn_takes(query, key, value, None, enable_gqa):
            return _attend_quantized(query, key, value, block_mask, False, scale)
        options = (score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options)
        return flex_attention(query, key, value, *options, return_aux=return_aux)


def attend_as_asked(quantized: bool, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    """The options are all of the drop-in's."""
    mask, dropout_p, causal, scale, grouped = options
    if quantized and not dropout_p and _sageattn_takes(q, k, v, mask, grouped):
        return _attend_quantized(q, k, v, mask, causal, scale)
    return scaled_dot_product_attention(q, k, v, *options)


def active_scope() -> Scope | None:
    for mode in function_modes()[::-1]:
        if isinstance(mode, Scope):
            return mode
    return None


@functools.cache
def expose_flex_attention() -> None:
    """No mode sees torch's `flex_attention`, so it gets a wrapper that asks for a scope. Outside one, torch's runs."""
    module: Any = importlib.import_module(FLEX_MODULE)
    theirs = module.flex_attention

    @functools.wraps(theirs)
    def flex_attention(*arguments: Any, **keywords: Any) -> Any:
        scope = active_scope()
        return (theirs if scope is None else scope.attend_flex)(*arguments, **keywords)

    module.flex_attention = flex_attention


def _sageattn_takes(q: Tensor, k: Tensor, v: Tensor, mask: Any, grouped: bool) -> bool:
    """A reentrant checkpoint's first pass needs no gradients, but must agree with its second."""
    if any(overrides_functions(x) and not is_causal_bias(x) for x in (q, k, v, mask)) or q.is_nested:
        return False
    if needs_gradients(q, k, v, mask if isinstance(mask, Tensor) else None) or is_in_autograd_function():
        return False
    in_16_bits = (autocast_dtype(q) or q.dtype) in (torch.float16, torch.bfloat16)
    return in_16_bits and need_no_broadcast(q.shape, k.shape, v.shape, grouped)


def _attend_quantized(q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, scale: float | None) -> Any:
    """The result is laid out like the query, as the drop-in's is."""
    if q.is_contiguous():
        return sageattn(q, k, v, "HND", causal, scale, attn_mask=mask)
    out: Any = sageattn(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), "NHD", causal, scale, attn_mask=mask)
    return out.transpose(1, 2)
