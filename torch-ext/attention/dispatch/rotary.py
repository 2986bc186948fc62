"""The op of rotary embeddings, and its way into the route."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..rotation.call import TENSORS, Call
from ..rotation.plan import plan_rotary
from ..runtime.execute import execute
from .autograd import Recording
from .library import define_op, refusal
from .route import Origin, Recorder, dispatch


def rotate(call: Call, origin: Origin = ()) -> Sequence[Any]:
    return dispatch(plan_rotary, _through_op, call, call[:TENSORS], call[TENSORS:], origin)


def _through_op(call: Call, recorder: Recorder | None) -> Sequence[Any]:
    out = rotary_op(*call[:-1])
    return (call.x.copy_(out) if call.inplace else out,)


def _rotary_fake(*arguments: Any) -> Tensor:
    call = Call(*arguments)
    call.check()
    return call.x.new_empty(call.x.shape)


def _formula(recording: Recording, saved: Any, needed: Any, grads: Any) -> list[Any]:
    """The gradient turns the other way."""
    if grads[0] is None:
        return [None] * len(needed)
    call = Call(*recording.with_tensors([grads[0], *saved])[0])
    (grad,) = rotate(call._replace(conjugate=not call.conjugate))
    tables = [refusal(grad, x.shape, x.dtype, "cos or sin") if need else None for x, need in zip(saved, needed[1:])]
    return [grad, *tables]


rotary_op = define_op(
    "rotary(Tensor x, Tensor cos, Tensor sin, Tensor? seqlen_offsets, Tensor? cu_seqlens, SymInt first_position, "
    "bool interleaved, bool conjugate) -> Tensor",
    lambda *arguments: execute(plan_rotary, arguments[:TENSORS], arguments[TENSORS:])[0],
    _rotary_fake,
    formula_for=lambda *_: _formula,
    saves=slice(1, -1),
)
