"""The `torch.library` ops of ragged attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._checks import reads_indices
from .._gpu import gpu_of
from .._library import define_op
from .._no_gradients import refuse_backward_through_writes
from .._operand import describe_fake
from ..exact import ops as dense_ops
from . import reference
from .append import append
from .plan import make_plan
from .problem import Append, Call, Problem
from .spans import read_spans

OTHERS = (
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? cache_seqlens, Tensor? cache_leftpad, "
    "Tensor? cache_batch_idx, Tensor? block_table, Tensor? alibi_slopes, Tensor? s_aux, Tensor? seed, "
    "float dropout_p, float? softmax_scale, "
    "bool causal, SymInt window_left, SymInt window_right, float softcap, SymInt max_seqlen_q, SymInt max_seqlen_k, "
    "bool cached, SymInt appended, SymInt num_splits, str strategy, bool deterministic, bool return_lse, "
    "bool top_left=False"
)


def compute(call: Call) -> tuple[Tensor, Tensor | None]:
    """The `ragged_attention` op's work."""
    problem = call.problem()
    plan = make_plan(problem, gpu_of(problem.q.device))
    if plan.dense:
        return dense_ops.compute(reference.dense_call(call, call.q, call.k, call.v))
    if plan.family is None or reads_indices(call.q):
        spans = read_spans(call, problem)
    out, lse = call.q.new_empty_strided(*plan.out_layout), _new_lse(call, problem)
    if plan.family is None:
        reference.attend(call, spans, plan.scale, out, lse)
    elif plan.kernels is None:
        reference.attend_to_nothing(call, out, lse)
    else:
        plan.kernels.run(call, plan.scale, out, lse)
    return out, lse


def _new_lse(call: Call, problem: Problem) -> Tensor | None:
    return call.q.new_empty(problem.lse_shape, dtype=torch.float32) if call.return_lse else None


def _ragged_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, lse = compute(Call(*arguments))
    return out, dense_ops.or_empty(lse, out)


def _ragged_attention_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    problem = call.problem(describe_fake)
    problem.check()
    return call.q.new_empty(problem.out_shape), dense_ops.or_empty(_new_lse(call, problem), call.q)


def _split(arguments: tuple[Any, ...]) -> tuple[Append, Call]:
    return Append(*arguments[: len(Append._fields)]), Call(*arguments[len(Append._fields) :])


def _append(*arguments: Any) -> Tensor:
    new, call = _split(arguments)
    return dense_ops.or_empty(append(new, call), call.q)


def _append_fake(*arguments: Any) -> Tensor:
    new, call = _split(arguments)
    problem = call.problem(describe_fake)
    problem.check()
    new.problem(describe_fake).check(problem)
    return dense_ops.or_empty(None if new.rotary_cos is None else call.q.new_empty(call.q.shape), call.q)


ragged_attention_op = define_op(
    f"ragged_attention(Tensor q, Tensor k, Tensor v, {OTHERS}) -> (Tensor out, Tensor lse)",
    _ragged_attention,
    _ragged_attention_fake,
)

append_op = define_op(
    "append_to_cache(Tensor k, Tensor v, Tensor? rotary_cos, Tensor? rotary_sin, bool rotary_interleaved, "
    f"Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, {OTHERS}) -> Tensor",
    _append,
    _append_fake,
)
refuse_backward_through_writes(append_op)
