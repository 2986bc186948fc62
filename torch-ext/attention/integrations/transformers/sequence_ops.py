"""Attention over `Sequences`. These ops read the summary when they run, where a traced function could not."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._library import define_op
from ..._no_gradients import refuse_backward
from ...backward.autograd import register_backward, saved_values
from ...backward.ops import dense_gradients, ragged_gradients
from ...exact import ops as dense_ops
from ...exact.problem import Call as DenseCall
from ...ragged import ops as ragged_ops
from ...ragged.problem import Call as RaggedCall
from ...ragged.reference import dense_call
from .sequences import NEEDS_MASK, WHOLE_ROWS

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? s_aux, Tensor offsets, Tensor summary, Tensor? kept, Tensor? seed, "
    "float dropout_p, float? softmax_scale, bool causal, SymInt window_left, SymInt window_right, float softcap, "
    "bool deterministic"
)


class BatchCall(NamedTuple):
    """The ops' arguments. Q, K and V are (B, S, H, D), and the first four get gradients."""

    q: Tensor
    k: Tensor
    v: Tensor
    s_aux: Tensor | None
    offsets: Tensor
    summary: Tensor
    kept: Tensor | None
    seed: Tensor | None
    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window_left: int
    window_right: int
    softcap: float
    deterministic: bool

    def resolve(self) -> RaggedCall | DenseCall:
        count, most_queries, most_keys = self.summary.tolist()
        options = {name: value for name, value in zip(self._fields, self) if name in RaggedCall._fields}
        call = RaggedCall(**options, return_lse=True)  # type: ignore[arg-type]
        if count == WHOLE_ROWS:
            return call
        if count == NEEDS_MASK:
            assert self.kept is not None
            return dense_call(call, *call[:3])._replace(mask=self.kept[:, None, None])
        q, k, v = (x.flatten(0, 1) for x in call[:3])
        packed = RaggedCall(q, k, v, *self.offsets[:, : count + 1], *call[5:])  # type: ignore[call-arg]
        return packed._replace(max_seqlen_q=most_queries, max_seqlen_k=most_keys, top_left=True)


def _attend(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The lse is flat, since its order depends on the kernel."""
    given = BatchCall(*arguments)
    call = given.resolve()
    out, lse = dense_ops.compute(call) if isinstance(call, DenseCall) else ragged_ops.compute(call)
    assert lse is not None
    return out.view(*given.q.shape[:3], out.shape[-1]), lse.flatten()


def _attend_fake(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _ = q.shape  # type: ignore[assignment]
    return q.new_empty(batch, queries, heads, v.shape[3]), q.new_empty(batch * queries * heads, dtype=torch.float32)


def _differentiate(grad_out: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    call = BatchCall(*arguments).resolve()
    *batch, queries, heads, _ = call.q.shape
    shape = (*batch, queries, heads, out.shape[-1])
    results = (grad_out.reshape(shape), None, out.reshape(shape), lse.view(*batch, heads, queries))
    found = (
        dense_gradients(*results, False, False, *call)
        if isinstance(call, DenseCall)
        else ragged_gradients(*results, *call)
    )
    return (*(grad.view(x.shape) for grad, x in zip(found, arguments[:3])), found[-1])


def _differentiate_fake(grad_out: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(dense_ops.or_empty(x if x is None else x.new_empty(x.shape), out) for x in arguments[:4])


def _backward(ctx: Any, grad_out: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    *inputs, out, lse = saved_values(ctx)
    found = _backward_op(torch.zeros_like(out) if grad_out is None else grad_out, out, lse, *inputs)
    return tuple(found[index] if needed else None for index, needed in enumerate(ctx.needs_input_grad))


attend_sequences_op = define_op(
    f"_attend_sequences({_ARGUMENTS}) -> (Tensor out, Tensor lse)", _attend, _attend_fake, torch.Tag.cudagraph_unsafe
)
_backward_op = define_op(
    f"_attend_sequences_backward(Tensor grad_out, Tensor out, Tensor lse, {_ARGUMENTS}) "
    "-> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_s_aux)",
    _differentiate,
    _differentiate_fake,
    torch.Tag.cudagraph_unsafe,
)
register_backward("_attend_sequences", _backward)
refuse_backward("_attend_sequences_backward")
