"""The formulas for `FlopCounterMode`. Like torch's own for attention, they count every score, hidden or not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ..exact.call import UNKNOWN, Call
from ..exact.plan import matrix_call
from ..sage.call import Call as SageCall
from .backward import attention_backward_op, ragged_attention_backward_op
from .exact import attention_into_op, attention_op, ragged_attention_op, softmax_attention_op
from .sage import sageattn_op
from .schemas import dense_call, ragged_call
from .topk import TOPK, topk_backward_op


def count_flops(op: Any, to_call: Callable[..., Call], backward: bool = False) -> None:
    """Register the formula of an op, whose arguments `to_call` takes."""

    def formula(*arguments: Any, out_val: object) -> int:
        call = to_call(*arguments).by_rows()
        head_dim, value_dim = call.q.shape[-1], call.v.shape[-1]
        # The backward pass computes the scores again, and has two GEMMs for each of the forward pass.
        width: int = 3 * head_dim + 2 * value_dim if backward else head_dim + value_dim
        return 2 * call.heads * _scores(call) * width

    register_flop_formula(op.overloadpacket, get_raw=True)(formula)


def _scores(call: Call) -> int:
    """Count the scores of one head. A cache counts as full."""
    if not call.varlen:
        return call.sequences * call.queries * call.capacity
    if call.cu_seqlens_k is None:
        return call.queries * call.capacity
    if type(call.cu_seqlens_q) is Tensor and not call.cu_seqlens_q.is_meta:
        return int((call.cu_seqlens_q.diff().long() * call.cu_seqlens_k.diff()).sum())
    queries = call.queries if call.max_seqlen_q == UNKNOWN else call.max_seqlen_q
    return call.sequences * queries * (call.capacity if call.max_seqlen_k == UNKNOWN else call.max_seqlen_k)


def _from_sage(*arguments: Any) -> Call:
    fields = SageCall(*arguments)._asdict()
    return Call(**{name: fields[name] for name in Call._fields if name in fields})


def _from_topk(q: Tensor, k: Tensor, v: Tensor, indices: Tensor, *others: Any) -> Call:
    k, v = (x.new_empty((x.shape[0], indices.shape[2], *x.shape[2:]), device="meta") for x in (k, v))
    return Call(q, k, v)


count_flops(attention_op, dense_call)
count_flops(attention_into_op, lambda out, *arguments: dense_call(*arguments))
count_flops(ragged_attention_op, ragged_call)
count_flops(softmax_attention_op, matrix_call)
count_flops(attention_backward_op, lambda *arguments: dense_call(*arguments[6:]), backward=True)
count_flops(ragged_attention_backward_op, lambda *arguments: ragged_call(*arguments[4:]), backward=True)
count_flops(sageattn_op, _from_sage)
count_flops(TOPK.op, _from_topk)
count_flops(topk_backward_op, lambda *arguments: _from_topk(*arguments[4:]), backward=True)
