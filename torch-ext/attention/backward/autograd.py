"""Tells autograd which backward op goes with each forward op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._library import LIBRARY
from .._no_gradients import refusal, refuse_gradients, remember_inputs
from .._ops import add_op_namespace_prefix
from ..exact import ops as dense_ops
from ..exact.problem import Call
from ..ragged import ops as ragged_ops
from ..ragged import problem as ragged
from .ops import (
    attention_backward_op,
    dense_gradients,
    has_backward,
    may_skip_op,
    ragged_attention_backward_op,
    ragged_gradients,
)

Grads = tuple[Any, ...]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.set_materialize_grads(False)
    values = (*inputs, *(output if isinstance(output, tuple) else [output]))
    ctx.others = [None if isinstance(x, Tensor) else x for x in values]
    ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in values))


def saved_values(ctx: Any) -> list[Any]:
    """The inputs, and then the outputs."""
    return [other if tensor is None else tensor for tensor, other in zip(ctx.saved_tensors, ctx.others)]


def _results(forward: Any, call: Any, out: Tensor, lse: Tensor, grads: Grads) -> tuple[Tensor | None, ...]:
    """A backward op's first arguments. Only a direct call of the forward op can have left out the lse."""
    if not call.return_lse:
        lse = forward(*call._replace(return_lse=True))[1]
    return torch.zeros_like(out) if grads[0] is None else grads[0], grads[1] if call.return_lse else None, out, lse


def _is_direct(arguments: tuple[Any, ...]) -> bool:
    return may_skip_op(*(x for x in arguments if isinstance(x, Tensor)))


def _needed(ctx: Any, fields: Sequence[str], gradients: dict[str, Tensor]) -> Grads:
    return tuple(gradients[name] if needed else None for name, needed in zip(fields, ctx.needs_input_grad))


def _attention(ctx: Any, *grads: Tensor | None) -> Grads:
    *inputs, out, lse = saved_values(ctx)
    call = Call(*inputs)
    mask_gradient = dict(zip(Call._fields, ctx.needs_input_grad)).get("mask", False)
    arguments = (*_results(dense_ops.attention_op, call, out, lse, grads), mask_gradient, False, *call)
    found = (dense_gradients if _is_direct(arguments) else attention_backward_op)(*arguments)
    return _needed(ctx, Call._fields, dict(zip(("q", "k", "v", "mask", "sinks"), found)))


def _softmax_attention(ctx: Any, grad: Tensor) -> Grads:
    *matrices, scale, out = saved_values(ctx)
    q, k, v, out, grad = (x[None, :, None] for x in (*matrices, out, grad))
    # float32 gradients read no lse.
    found = attention_backward_op(grad, None, out, q.new_zeros(1, 1, q.shape[1]), False, False, q, k, v, scale)
    return (*(x[0, :, 0] for x in found[:3]), None)


def _save_ragged(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.refuses = not has_backward(ragged.Call(*inputs))
    remember_inputs(ctx, "attention over a cache", inputs) if ctx.refuses else _save(ctx, inputs, output)


def _ragged_attention(ctx: Any, *grads: Tensor | None) -> Grads:
    if ctx.refuses:
        return refuse_gradients(ctx, *grads)
    *inputs, out, lse = saved_values(ctx)
    call = ragged.Call(*inputs)
    arguments = (*_results(ragged_ops.ragged_attention_op, call, out, lse, grads), *call)
    found = (ragged_gradients if _is_direct(arguments) else ragged_attention_backward_op)(*arguments)
    gradients, slopes = dict(zip(("q", "k", "v", "s_aux"), found)), call.alibi_slopes
    if slopes is not None and ctx.needs_input_grad[ragged.Call._fields.index("alibi_slopes")]:
        gradients["alibi_slopes"] = refusal([found[0]], slopes.shape, slopes.dtype, "alibi_slopes")
    return _needed(ctx, ragged.Call._fields, gradients)


class EagerAttention(torch.autograd.Function):
    """The op for a call that only autograd observes, in a third of the host time."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        results = dense_ops.compute(Call(*inputs))
        _save(ctx, inputs, results)
        return results

    backward = staticmethod(_attention)


class EagerRaggedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        results = ragged_ops.compute(ragged.Call(*inputs))
        _save_ragged(ctx, inputs, results)
        return results

    backward = staticmethod(_ragged_attention)


def register_backward(name: str, backward: Callable[..., Grads], save: Callable[..., None] = _save) -> None:
    torch.library.register_autograd(add_op_namespace_prefix(name), backward, setup_context=save, lib=LIBRARY)


register_backward("attention", _attention)
register_backward("softmax_attention", _softmax_attention)
register_backward("ragged_attention", _ragged_attention, _save_ragged)
