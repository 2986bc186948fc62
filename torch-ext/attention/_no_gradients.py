"""How an op without a backward pass says so, and never drops a gradient silently."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._library import LIBRARY, define_op
from ._ops import add_op_namespace_prefix


def refuse_tangents(name: str, *tensors: Tensor | None) -> None:
    if forward_ad._current_level >= 0:
        for tensor in tensors:
            if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
                raise NotImplementedError(f"{name} has no forward-mode gradients")


def refuse_gradients_with_out(out: Tensor, *inputs: object) -> None:
    """As torch's own functions do, since a result that is written in place has no history."""
    if not torch.is_grad_enabled():
        return
    if out.requires_grad:
        raise ValueError("out requires gradients, but gets none; pass a tensor that does not, or leave out unset")
    if any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        raise NotImplementedError(
            "an input requires gradients, but a call with out has none; leave out unset, or use torch.no_grad()"
        )


def refuse_backward(name: str) -> None:
    """Make a functional op's backward raise when it runs."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        remember_inputs(ctx, name, inputs)

    torch.library.register_autograd(
        add_op_namespace_prefix(name), refuse_gradients, setup_context=remember, lib=LIBRARY
    )


def refuse_backward_through_writes(op: Any, at_once: bool = False) -> None:
    """The same for an op that writes into its arguments, which `register_autograd` does not take.

    With `at_once`, the op's first argument is an `out`, and the call itself raises.
    """
    name = op._schema.name.partition("::")[2]
    written = {index: argument.name for index, argument in enumerate(op._schema.arguments) if argument.is_write}

    def below_autograd(keys: Any, arguments: tuple[Any, ...]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    def with_autograd(keys: Any, *arguments: Any) -> Any:
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        refuse_tangents(name, *tensors)
        if at_once:
            refuse_gradients_with_out(*tensors)
        sources = [x for x in tensors if x.requires_grad] if torch.is_grad_enabled() else []
        if not sources:
            return below_autograd(keys, arguments)
        for index, target in written.items():
            if arguments[index].requires_grad and arguments[index].is_leaf:
                raise ValueError(f"{target} requires gradients, but is written to; pass a tensor that does not")
        with torch.no_grad():
            result = below_autograd(keys, arguments)
        for target in (arguments[index] for index in written):
            if target.is_floating_point():
                target.copy_(_Severed.apply(name, target.detach(), *sources))
        return None if result is None else _Severed.apply(name, result, *sources)

    LIBRARY.impl(op, with_autograd, "Autograd", with_keyset=True)


class _Severed(torch.autograd.Function):
    """A copy of `result` that depends on `sources`, but has no backward."""

    @staticmethod
    def forward(ctx: Any, name: str, result: Tensor, *sources: Tensor) -> Tensor:
        remember_inputs(ctx, name, (name, result, *sources))
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return refuse_gradients(ctx, *gradients)


def remember_inputs(ctx: Any, name: str, inputs: tuple[Any, ...]) -> None:
    ctx.op_name = name
    ctx.inputs = [(value.shape, value.dtype) if isinstance(value, Tensor) else None for value in inputs]


def refuse_gradients(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    """After `remember_inputs`."""
    given = [gradient for gradient in gradients if gradient is not None]
    return tuple(
        refusal(given, *described, ctx.op_name) if needed else None
        for needed, described in zip(ctx.needs_input_grad, ctx.inputs)
    )


def _no_backward(gradients: list[Tensor], size: Sequence[int], dtype: torch.dtype, name: str) -> Tensor:
    raise NotImplementedError(f"{name} has no backward pass, so gradients cannot flow through it; detach its inputs")


def _no_backward_fake(gradients: list[Tensor], size: Sequence[int], dtype: torch.dtype, name: str) -> Tensor:
    return gradients[0].new_empty(size, dtype=dtype)


# An op, so that tracing the backward succeeds.
refusal = define_op(
    "_no_backward(Tensor[] gradients, SymInt[] size, ScalarType dtype, str name) -> Tensor",
    _no_backward,
    _no_backward_fake,
)
