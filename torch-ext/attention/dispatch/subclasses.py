"""Tensor subclasses whose memory need not be their value.

One with `__torch_dispatch__` is handed our op, like any other. One with only `__torch_function__` may stand for
something else, as torch's `CausalBias` does, and knows torch's functions but not ours.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..runtime.torch_private import (
    builtin_sdpa,
    constant_when_compiled,
    disabled_torch_function,
    is_torch_function_enabled,
)

_DEFAULT_FUNCTION = vars(Tensor)["__torch_function__"].__func__


def is_causal_bias(value: object) -> bool:
    """Whoever has one has imported its module, which would take us a second."""
    if type(value) is Tensor or not isinstance(value, Tensor):
        return False
    return "torch.nn.attention.bias" in sys.modules and isinstance(
        value, sys.modules["torch.nn.attention.bias"].CausalBias
    )


def refuse_causal_bias(name: str, value: object) -> None:
    if is_causal_bias(value):
        raise TypeError(f"{name} is a CausalBias, which has no values; it can only be a function's mask")


def is_lower_right(mask: Any) -> bool:
    return is_causal_bias(mask) and mask.variant.name == "LOWER_RIGHT"


def overrides_functions(value: object) -> bool:
    kind = type(value)
    if kind is Tensor or kind is nn.Parameter or not isinstance(value, Tensor):
        return False
    return _has_only_function_override(kind) and is_torch_function_enabled()


@constant_when_compiled
def _has_only_function_override(kind: Any) -> bool:
    own = kind.__torch_function__
    inherited = own is disabled_torch_function or getattr(own, "__func__", own) is _DEFAULT_FUNCTION
    return not inherited and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def refuse_symbolic_mask(name: str, mask: object) -> None:
    if overrides_functions(mask):
        raise TypeError(
            f"{name} is a {type(mask).__name__}, whose memory may not be its value; pass an ordinary tensor, such as "
            f"{name}.as_subclass(torch.Tensor) if it is"
        )


def plain_mask(
    name: str, mask: Any, causal: bool, top_left: bool, lengths: tuple[int, int], device: torch.device
) -> tuple[Tensor | None, bool]:
    """Return the mask, and the causal flag of that alignment. A `CausalBias` becomes the flag where it can."""
    if not is_causal_bias(mask):
        refuse_symbolic_mask(name, mask)
        return mask, causal
    queries, keys = lengths
    if (mask.seq_len_q, mask.seq_len_kv) != (queries, keys):
        raise ValueError(
            f"{name} is for {mask.seq_len_q} queries and {mask.seq_len_kv} keys; there are {queries} and {keys}"
        )
    if is_lower_right(mask) != top_left or queries == keys:
        return None, True
    diagonal = keys - queries if is_lower_right(mask) else 0
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(diagonal), causal


def call_as_torch_s_sdpa(ours: Callable[..., Tensor], tensors: tuple[Any, ...], **options: Any) -> Tensor:
    """Let the subclasses see torch's function. Where they go on to call it, ours runs."""
    function, kinds = (
        nn.functional.scaled_dot_product_attention,
        tuple(type(x) for x in tensors if overrides_functions(x)),
    )
    with _Reroute(ours):
        for kind in kinds:
            result: Tensor = kind.__torch_function__(function, kinds, tensors[:3], {"attn_mask": tensors[3], **options})
            if result is not NotImplemented:
                return result
    raise TypeError(f"the tensor subclass {kinds[0].__name__} does not support scaled_dot_product_attention")


class _Reroute(TorchFunctionMode):
    def __init__(self, ours: Callable[..., Tensor]) -> None:
        self.ours = ours

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.ours if func is builtin_sdpa else func)(*args, **(kwargs or {}))
