"""This build's `torch.library` namespace, and what every op in it shares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._gpu import NAMESPACE
from ._ops import add_op_namespace_prefix, ops

# `torch.library.custom_op` would cost three times as much a call, and import the compiler at its first use.
_LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")


def define_op(schema: str, implementation: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = schema.partition("(")[0]
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(add_op_namespace_prefix(name), fake, lib=_LIBRARY)
    return getattr(ops, name).default


def may_skip_dispatcher(*tensors: Tensor) -> bool:
    """Whether nothing would see an op's call: no tracer, profiler, mode, transform, subclass or autograd."""
    if torch.compiler.is_compiling():
        return False
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        if type(tensor) is not Tensor or (recording and tensor.requires_grad):
            return False
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def refuse_tangents(name: str, *tensors: Tensor | None) -> None:
    """An op without a forward-mode rule would drop them silently."""
    if forward_ad._current_level >= 0:
        for tensor in tensors:
            if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
                raise NotImplementedError(f"{name} has no forward-mode gradients")


def _no_backward(gradients: list[Tensor], size: Sequence[int], dtype: torch.dtype, name: str) -> Tensor:
    raise NotImplementedError(f"{name} has no backward pass, so gradients cannot flow through it; detach its inputs")


def _no_backward_fake(gradients: list[Tensor], size: Sequence[int], dtype: torch.dtype, name: str) -> Tensor:
    return gradients[0].new_empty(size, dtype=dtype)


_NO_BACKWARD = define_op(
    "_no_backward(Tensor[] gradients, SymInt[] size, ScalarType dtype, str name) -> Tensor",
    _no_backward,
    _no_backward_fake,
)


def refuse_backward(name: str) -> None:
    """Make an op's backward raise when it runs. The refusal is an op, so that tracing the backward succeeds."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.inputs = [(value.shape, value.dtype) if isinstance(value, Tensor) else None for value in inputs]

    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(
            _NO_BACKWARD(list(gradients), *described, name) if needed else None
            for needed, described in zip(ctx.needs_input_grad, ctx.inputs)
        )

    torch.library.register_autograd(add_op_namespace_prefix(name), backward, setup_context=remember, lib=_LIBRARY)
