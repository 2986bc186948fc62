"""The backward ops of exact attention, and their way into the route."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..exact.backward.call import BackwardCall, Gradients
from ..exact.backward.plan import plan_backward
from ..runtime.execute import execute
from . import schemas
from .library import define_op, or_empty
from .route import Origin, Recorder, dispatch
from .schemas import DENSE_FIELDS, DENSE_OPTIONS, RAGGED_FIELDS, RAGGED_OPTIONS, dense_call, ragged_call

_RESULTS = "Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse"


def differentiate(backward: BackwardCall, origin: Origin = ()) -> Gradients:
    """A gradient that is not asked for is None or empty."""
    return Gradients._make(dispatch(plan_backward, _through_ops, backward, *backward.split(), origin))


def new_like(given: Tensor, shape: Sequence[int], heads_first: bool, dtype: torch.dtype) -> Tensor:
    """Make a fake's result in the layout that the planner's function of this name gives it."""
    if heads_first and not given.is_contiguous():
        return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=dtype, device=given.device)
    return given.new_empty(shape, dtype=dtype)


def dense_backward_call(*arguments: Any) -> BackwardCall:
    return BackwardCall._make((*arguments[:6], dense_call(*arguments[6:])))


def ragged_backward_call(*arguments: Any) -> BackwardCall:
    return BackwardCall._make(
        (*arguments[:4], False, any(arguments[4 + len(RAGGED_FIELDS) :]), ragged_call(*arguments[4:]))
    )


def without_mask(gradients: Sequence[Any]) -> tuple[Any, ...]:
    """The ragged op has no mask, and so no gradient of one."""
    return *gradients[:3], gradients[4]


def _through_ops(backward: BackwardCall, recorder: Recorder | None) -> Sequence[Any]:
    call = backward.forward
    if schemas.is_dense(call):
        return attention_backward_op(*backward[:6], *schemas.op_arguments(call, DENSE_FIELDS, True))
    q, k, v, sinks = ragged_attention_backward_op(
        *backward[:4], *schemas.op_arguments(call, RAGGED_FIELDS, True), backward.partial
    )
    return q, k, v, None, sinks


def _gradients(backward: BackwardCall) -> tuple[Tensor, ...]:
    return tuple(or_empty(x, backward.out) for x in execute(plan_backward, *backward.split()))


def _gradients_fake(backward: BackwardCall) -> tuple[Tensor, ...]:
    backward.by_rows()
    call = backward.forward
    optional = (call.mask if backward.mask_gradient else None, call.sinks)
    return (
        *(new_like(x, x.shape, call.heads_first, x.dtype) for x in call[:3]),
        *(or_empty(x if x is None else x.new_empty(x.shape), call.q) for x in optional),
    )


attention_backward_op = define_op(
    f"attention_backward({_RESULTS}, bool mask_gradient, bool partial, Tensor q, Tensor k, Tensor v, {DENSE_OPTIONS}) "
    "-> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_mask, Tensor grad_sinks)",
    lambda *arguments: _gradients(dense_backward_call(*arguments)),
    lambda *arguments: _gradients_fake(dense_backward_call(*arguments)),
)
ragged_attention_backward_op = define_op(
    f"ragged_attention_backward({_RESULTS}, Tensor q, Tensor k, Tensor v, {RAGGED_OPTIONS}, bool partial=False) "
    "-> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_s_aux)",
    lambda *arguments: without_mask(_gradients(ragged_backward_call(*arguments))),
    lambda *arguments: without_mask(_gradients_fake(ragged_backward_call(*arguments))),
)
