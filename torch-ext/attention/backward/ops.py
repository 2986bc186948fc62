"""The `torch.library` ops of the backward pass."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._checks import check_tensor
from .._gpu import gpu_of
from .._library import define_op, may_skip_dispatcher
from .._no_gradients import refuse_backward
from .._operand import Operand, describe_fake
from ..exact.ops import OPTIONS, or_empty
from ..exact.plan import kernel_family
from ..exact.problem import Call
from ..ragged import problem as ragged
from ..ragged.ops import OTHERS
from ..ragged.reference import dense_call
from . import kernels, reference
from .task import Gradients, Task

_RESULTS = "Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse"


def has_backward(call: ragged.Call) -> bool:
    """Whether K and V are no cache."""
    return not call.cached and all(x is None for x in call.indices[2:])


def may_skip_op(*tensors: Tensor) -> bool:
    """Gradients come first. Autograd may pass one whose zeros are a flag, which the dispatcher resolves."""
    if not may_skip_dispatcher(*tensors) or tensors[0].is_meta:
        return False
    return not (tensors[0]._is_zerotensor() or tensors[1]._is_zerotensor())


def kernels_take(q: Tensor | Operand, k: Tensor | Operand) -> bool:
    return q.dtype != torch.float32 and 0 not in (*q.shape, *k.shape)


def _differentiate(task: Task) -> Gradients:
    call, gpu = task.call, gpu_of(task.call.q.device)
    family, scale = kernel_family(call.strategy, call.q.device, gpu), call.resolved_scale()
    if torch.are_deterministic_algorithms_enabled():
        task = task._replace(deterministic=True)
    if family is None or gpu is None or not (kernels_take(*call[:2]) and task.sequences) or _needs_ordered_sums(task):
        return reference.differentiate(task, scale)
    return kernels.differentiate(task, scale, family, gpu)


def _needs_ordered_sums(task: Task) -> bool:
    """The kernels sum a broadcast mask's gradient in any order."""
    mask, scores = task.call.mask, math.prod(task.lse.shape) * task.call.k.shape[1]
    broadcast = task.mask_gradient and mask is not None and mask.numel() < scores
    return broadcast and task.deterministic


def _check(call: Call | ragged.Call, problem: Any, results: tuple[Any, ...]) -> None:
    problem.check()
    layouts = (((call.q.dtype,), problem.out_shape), ((torch.float32,), problem.lse_shape)) * 2
    for name, tensor, (dtypes, shape) in zip(("grad_out", "grad_lse", "out", "lse"), results, layouts):
        if tensor is not None:
            check_tensor(name, describe_fake(tensor), dtypes, problem.q, shape)


def _dense_inputs(arguments: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
    """Those that get a gradient, after checking all arguments."""
    call, mask_gradient = Call(*arguments[6:]), arguments[4]
    _check(call, call.problem(None, describe_fake), arguments[:4])
    if mask_gradient and (call.mask is None or not call.mask.is_floating_point()):
        raise ValueError("mask_gradient is True; it needs a floating mask")
    return (*call[:3], call.mask if mask_gradient else None, call.sinks)


def dense_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    inputs = _dense_inputs(arguments)
    return _like(inputs, _differentiate(Task(Call(*arguments[6:]), *arguments[:6])))


def _ragged_inputs(arguments: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
    call = ragged.Call(*arguments[4:])
    _check(call, call.problem(describe_fake), arguments[:4])
    if not has_backward(call):
        raise NotImplementedError("attention over a cache has no backward pass")
    return (*call[:3], call.s_aux)


def ragged_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, call, offsets = _ragged_inputs(arguments), ragged.Call(*arguments[4:]), None
    tensors = (*call[:3], *arguments[:4])
    if call.cu_seqlens_q is not None and call.cu_seqlens_k is not None:
        tensors, offsets = tuple(x if x is None else x[None] for x in tensors), (call.cu_seqlens_q, call.cu_seqlens_k)
    q, k, v, grad_out, grad_lse, out, lse = tensors
    task = Task(dense_call(call, q, k, v), grad_out, grad_lse, out, lse, slopes=call.alibi_slopes, offsets=offsets)
    found = _differentiate(task._replace(deterministic=call.deterministic))
    return _like(inputs, (*found[:3], found.sinks))


def _like(inputs: tuple[Tensor | None, ...], gradients: tuple[Tensor | None, ...]) -> tuple[Tensor, ...]:
    """Contiguous, in each input's shape and dtype."""
    assert gradients[0] is not None
    return tuple(
        or_empty(None if x is None or grad is None else _cast(grad, x), gradients[0])
        for x, grad in zip(inputs, gradients)
    )


def _cast(grad: Tensor, like: Tensor) -> Tensor:
    grad = (grad if grad.dtype == like.dtype else grad.to(like.dtype)).contiguous()
    return grad if grad.shape == like.shape else grad.view(like.shape)


def _fake(inputs_of: Callable[[tuple[Any, ...]], tuple[Tensor | None, ...]]) -> Callable[..., tuple[Tensor, ...]]:
    def fake(*arguments: Any) -> tuple[Tensor, ...]:
        return tuple(or_empty(x if x is None else x.new_empty(x.shape), arguments[0]) for x in inputs_of(arguments))

    return fake


attention_backward_op = define_op(
    f"attention_backward({_RESULTS}, bool mask_gradient, bool partial, Tensor q, Tensor k, Tensor v, {OPTIONS}) "
    "-> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_mask, Tensor grad_sinks)",
    dense_gradients,
    _fake(_dense_inputs),
)
refuse_backward("attention_backward")

ragged_attention_backward_op = define_op(
    f"ragged_attention_backward({_RESULTS}, Tensor q, Tensor k, Tensor v, {OTHERS}) "
    "-> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_s_aux)",
    ragged_gradients,
    _fake(_ragged_inputs),
)
refuse_backward("ragged_attention_backward")
