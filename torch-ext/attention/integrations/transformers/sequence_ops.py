"""Attention over `Sequences`. These ops read the summary when they run, where a traced function could not."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...dispatch.autograd import Recording
from ...dispatch.backward import without_mask
from ...dispatch.flops import count_flops
from ...dispatch.library import define_op, or_empty
from ...dispatch.schemas import RAGGED_FIELDS, RAGGED_OPTIONS, op_arguments, ragged_call
from ...exact.backward.call import BackwardCall
from ...exact.backward.plan import plan_backward
from ...exact.call import TENSORS, Call
from ...exact.plan import plan_attention
from ...runtime.execute import execute
from .sequences import NEEDS_MASK, WHOLE_ROWS

# After the sequences come the arguments of `ragged_attention`, for the batch as it lies: (B, S, H, D).
_ARGUMENTS = f"Tensor offsets, Tensor summary, Tensor? kept, Tensor q, Tensor k, Tensor v, {RAGGED_OPTIONS}"
_FIELDS = ("offsets", "summary", "kept", *RAGGED_FIELDS)


def attend_sequences(call: Call, offsets: Tensor, summary: Tensor, kept: Tensor | None) -> Tensor:
    return _attend_op(offsets, summary, kept, *op_arguments(call, RAGGED_FIELDS, True))[0]


def _resolve(offsets: Tensor, summary: Tensor, kept: Any, *arguments: Any) -> Call:
    call, (count, most_queries, most_keys) = ragged_call(*arguments), summary.tolist()
    if count == WHOLE_ROWS:
        return call
    if count == NEEDS_MASK:
        return call._replace(mask=kept[:, None, None])
    (q, k, v), (starts, key_starts) = (x.flatten(0, 1) for x in call[:3]), offsets[:, : count + 1]
    lengths = {"max_seqlen_q": most_queries, "max_seqlen_k": most_keys}
    return call._replace(q=q, k=k, v=v, cu_seqlens_q=starts, cu_seqlens_k=key_starts, top_left=True, **lengths)


def _attend(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The lse is flat, since its order depends on the kernel."""
    call = _resolve(*arguments)
    out, lse = execute(plan_attention, call[:TENSORS], call[TENSORS:])
    return out.view(*arguments[3].shape[:3], out.shape[-1]), lse.flatten()


def _attend_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = ragged_call(*arguments[3:])
    rows = call.sequences * call.queries * call.heads
    return call.q.new_empty(call.out_shape), call.q.new_empty(rows, dtype=torch.float32)


def _differentiate(grad_out: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    call = _resolve(*arguments)
    results = (grad_out.reshape(call.out_shape), None, out.reshape(call.out_shape), lse.view(call.lse_shape))
    *grads, sinks = without_mask(execute(plan_backward, *BackwardCall(*results, False, False, call).split()))
    return (*(grad.view(x.shape) for grad, x in zip(grads, arguments[3:])), or_empty(sinks, out))


def _differentiate_fake(grad_out: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    call = ragged_call(*arguments[3:])
    return tuple(or_empty(x if x is None else x.new_empty(x.shape), out) for x in (*call[:3], call.sinks))


def _formula(recording: Recording, saved: Any, needed: Any, grads: Any) -> list[Tensor | None]:
    arguments, (out, lse) = recording.with_tensors(saved)
    found = _backward_op(torch.zeros_like(out) if grads[0] is None else grads[0], out, lse, *arguments)
    gradients = dict(zip(("q", "k", "v", "sinks"), found))
    return [gradients[_FIELDS[place]] if need else None for place, need in zip(recording.places, needed)]


_attend_op = define_op(
    f"_attend_sequences({_ARGUMENTS}) -> (Tensor out, Tensor lse)",
    _attend,
    _attend_fake,
    torch.Tag.cudagraph_unsafe,
    formula_for=lambda *_: _formula,
)
_backward_op = define_op(
    f"_attend_sequences_backward(Tensor grad_out, Tensor out, Tensor lse, {_ARGUMENTS}) "
    "-> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_s_aux)",
    _differentiate,
    _differentiate_fake,
    torch.Tag.cudagraph_unsafe,
)
count_flops(_attend_op, lambda *arguments: ragged_call(*arguments[3:]))
count_flops(_backward_op, lambda *arguments: ragged_call(*arguments[6:]), backward=True)
