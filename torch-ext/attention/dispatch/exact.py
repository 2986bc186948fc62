"""The forward ops of exact attention, and its way into the route."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..exact.backward.call import BackwardCall, Gradients
from ..exact.backward.plan import plan_backward
from ..exact.call import TENSORS, Call
from ..exact.checks import check
from ..exact.plan import matrix_call, plan_append, plan_attention, plan_matrices
from ..runtime.execute import execute
from ..runtime.torch_private import is_observed
from . import schemas
from .autograd import Recording, needs_gradients
from .backward import differentiate, new_like
from .library import define_op, or_empty, refusal
from .route import Origin, Recorder, dispatch, repeat
from .schemas import DENSE_FIELDS, DENSE_OPTIONS, RAGGED_FIELDS, RAGGED_OPTIONS, dense_call, ragged_call
from .sharding import is_sharded, run_sharded

_RETURN_LSE = Call._fields.index("return_lse")


def attend(call: Call, origin: Origin = ()) -> Sequence[Any]:
    """Return the output, and the lse if the call asks for it."""
    return dispatch(plan_attention, _through_ops, call, call[:TENSORS], call[TENSORS:], origin)


def attend_matrices(q: Tensor, k: Tensor, v: Tensor, scale: float, origin: Origin) -> Sequence[Any]:
    return dispatch(plan_matrices, _matrices_through_op, (q, k, v, scale), (q, k, v), (scale,), origin)


def append_first(call: Call) -> Call:
    """Append through the op, and return what is left of the call."""
    arguments = schemas.op_arguments(call, RAGGED_FIELDS, call.return_lse)
    rotated = append_op(*[getattr(call, name) for name in schemas.APPEND_FIELDS], *arguments)
    q = call.q if call.rotary_cos is None else rotated
    return call._replace(q=q, new_k=None, new_v=None, rotary_cos=None, rotary_sin=None)


def refuse_gradients_with_out(out: Tensor, *inputs: object) -> None:
    """torch's own functions do the same, since a result that is written in place has no history."""
    if needs_gradients(out):
        raise ValueError("out requires gradients, but gets none; pass a tensor that does not, or leave out unset")
    if needs_gradients(*(x for x in inputs if isinstance(x, Tensor))):
        raise NotImplementedError(
            "an input requires gradients, but a call with out has none; leave out unset, or use torch.no_grad()"
        )


def _through_ops(call: Call, recorder: Recorder | None) -> Sequence[Any]:
    if is_sharded(call.q):
        return _attend_sharded(call)
    if recorder is None and not is_observed():
        # An error should have the caller's names, and not the op's.
        check(call.by_rows())
    if call.out is not None:
        return call.out, attention_into_op(call.out, *schemas.op_arguments(call, DENSE_FIELDS, call.return_lse))
    # The backward pass needs the lse. `torch.jit.trace` wants the same graph with gradients and without.
    may_train = recorder is not None or needs_gradients(*call[:TENSORS]) or torch.jit.is_tracing()  # type: ignore[attr-defined]
    dense, return_lse = schemas.is_dense(call), call.return_lse or may_train
    arguments = schemas.op_arguments(call, DENSE_FIELDS if dense else RAGGED_FIELDS, return_lse)
    if recorder is not None and not call.without_backward:
        options = (*call[TENSORS:_RETURN_LSE], True, *call[_RETURN_LSE + 1 :])
        return recorder(_dense_formula if dense else _ragged_formula, arguments, options)
    if call.new_k is not None:
        arguments[0] = append_first(call).q
    return (attention_op if dense else ragged_attention_op)(*arguments)


def _attend_sharded(call: Call) -> Sequence[Any]:
    if call.reads_cache or call.seqused_q is not None or call.seqused_k is not None or call.out is not None:
        raise TypeError(
            "q is a DTensor; with a cache, used lengths or out it must be a plain tensor, such as q.to_local()"
        )
    rows = call.by_rows()
    check(rows)
    out, lse = run_sharded(attend, rows._replace(heads_first=False))
    if call.heads_first:
        out = out.transpose(1, 2).contiguous() if call.q.is_contiguous() else out.transpose(1, 2)
    return out, lse


def _matrices_through_op(arguments: tuple[Any, ...], recorder: Recorder | None) -> Sequence[Any]:
    return (softmax_attention_op(*arguments),)


def _formula(
    to_call: Callable[..., Call], fields: tuple[str, ...], recording: Recording, saved: Any, needed: Any, grads: Any
) -> list[Any]:
    deterministic = torch.are_deterministic_algorithms_enabled()
    origin = (plan_backward, saved, grads, needed, recording[1:3], fields is DENSE_FIELDS, deterministic)
    found = repeat(origin)
    if found is None:
        arguments, results = recording.with_tensors(saved)
        mask_gradient = any(need and fields[place] == "mask" for place, need in zip(recording.places, needed))
        found = differentiate(_backward_call(to_call(*arguments), mask_gradient, *results, *grads), origin)
    if len(needed) == 3:  # Q, K and V are the only tensors
        return list(found[:3])
    gradients = dict(zip(Gradients._fields, found))
    for place, tensor, need in zip(recording.places, saved, needed):
        if need and fields[place] == "alibi_slopes":
            gradients["alibi_slopes"] = refusal(found[0], tensor.shape, tensor.dtype, "alibi_slopes")
    return [gradients[fields[place]] if need else None for place, need in zip(recording.places, needed)]


def _backward_call(
    call: Call, mask_gradient: bool, out: Tensor, lse: Tensor, grad_out: Any, grad_lse: Any
) -> BackwardCall:
    if not call.return_lse:
        # Only a direct call of the op can have left it out.
        lse, grad_lse = attend(call._replace(return_lse=True))[1], None
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    return BackwardCall(grad_out, grad_lse, out, lse, mask_gradient, False, call)


_dense_formula = partial(_formula, dense_call, DENSE_FIELDS)
_ragged_formula = partial(_formula, ragged_call, RAGGED_FIELDS)


def _matrices_formula(recording: Recording, saved: Any, needed: Any, grads: Any) -> list[Any]:
    call, out, (grad,) = matrix_call(*recording.with_tensors(saved)[0]), saved[-1][None, :, None], grads
    grad_out = torch.zeros_like(out) if grad is None else grad[None, :, None]
    # float32 gradients find their own lse.
    found = differentiate(BackwardCall(grad_out, None, out, out.new_zeros(call.lse_shape), False, False, call))
    return [x[0, :, 0] for x in found[:3]]


def _attention(call: Call) -> tuple[Tensor, Tensor]:
    out, lse = execute(plan_attention, call[:TENSORS], call[TENSORS:])
    return out, or_empty(lse, out)


def _attention_fake(given: Call) -> tuple[Tensor, Tensor]:
    call = given.by_rows()
    check(call)
    lse = call.q.new_empty(call.lse_shape if call.return_lse else 0, dtype=torch.float32)
    return new_like(given.q, given.out_shape, call.heads_first, call.out_dtype), lse


def _append(*arguments: Any) -> Tensor:
    call = schemas.append_call(*arguments)
    return or_empty(execute(plan_append, call[:TENSORS], call[TENSORS:])[0], call.q)


def _append_fake(*arguments: Any) -> Tensor:
    call = schemas.append_call(*arguments)
    check(call)
    return or_empty(None if call.rotary_cos is None else call.q.new_empty(call.q.shape, dtype=call.out_dtype), call.q)


def _matrices_fake(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    check(matrix_call(q, k, v, scale))
    return q.new_empty(q.shape)


attention_op = define_op(
    f"attention(Tensor q, Tensor k, Tensor v, {DENSE_OPTIONS}) -> (Tensor out, Tensor lse)",
    lambda *arguments: _attention(dense_call(*arguments)),
    lambda *arguments: _attention_fake(dense_call(*arguments)),
    formula_for=lambda *arguments: dense_call(*arguments).without_backward or _dense_formula,
)
attention_into_op = define_op(
    f"attention_into(Tensor(a!) out, Tensor q, Tensor k, Tensor v, {DENSE_OPTIONS}) -> Tensor",
    lambda out, *arguments: _attention(dense_call(*arguments, out=out))[1],
    lambda out, *arguments: _attention_fake(dense_call(*arguments, out=out))[1],
    formula_for=refuse_gradients_with_out,  # type: ignore[arg-type]
)
ragged_attention_op = define_op(
    f"ragged_attention(Tensor q, Tensor k, Tensor v, {RAGGED_OPTIONS}) -> (Tensor out, Tensor lse)",
    lambda *arguments: _attention(ragged_call(*arguments)),
    lambda *arguments: _attention_fake(ragged_call(*arguments)),
    formula_for=lambda *arguments: ragged_call(*arguments).without_backward or _ragged_formula,
)
append_op = define_op(
    "append_to_cache(Tensor k, Tensor v, Tensor? rotary_cos, Tensor? rotary_sin, bool rotary_interleaved, "
    f"Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, {RAGGED_OPTIONS}) -> Tensor",
    _append,
    _append_fake,
)
softmax_attention_op = define_op(
    "softmax_attention(Tensor Q, Tensor K, Tensor V, float scale) -> Tensor",
    lambda q, k, v, scale: execute(plan_matrices, (q, k, v), (scale,))[0],
    _matrices_fake,
    formula_for=lambda *_: _matrices_formula,
)
