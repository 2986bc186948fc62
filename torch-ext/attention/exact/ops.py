"""The `torch.library` ops of exact attention."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .._arguments import require_tensor
from .._checks import check_tensor, resolve_scale
from .._gpu import gpu_of
from .._library import define_op
from .._no_gradients import refuse_backward_through_writes
from .._operand import Operand, describe, describe_fake, may_overlap
from .plan import Plan, make_plan
from .problem import UNBOUNDED, Call, Problem

OPTIONS = (
    "float? scale=None, bool causal=False, Tensor? mask=None, SymInt window_left=-1, SymInt window_right=-1, "
    "float? softcap=None, Tensor? sinks=None, bool return_lse=False, str strategy='auto', bool top_left=False, "
    "float dropout_p=0.0, Tensor? seed=None"
)


def compute(call: Call) -> tuple[Tensor, Tensor | None]:
    """The `attention` op's work. An eager call that nothing observes comes straight here."""
    problem = call.problem(None)
    plan = make_plan(problem, gpu_of(problem.q.device))
    scale = call.resolved_scale()
    out, lse = call.q.new_empty_strided(*plan.out_layout), _new_lse(call, problem)
    plan.method.run(call, scale, out, lse)
    return out, lse


def compute_into(call: Call, out: Tensor, lse: Tensor | None) -> None:
    """`out` overlaps no input."""
    make_plan(call.problem(out), gpu_of(call.q.device)).method.run(call, call.resolved_scale(), out, lse)


def overlaps_input(call: Call, out: Tensor) -> bool:
    return any(isinstance(value, Tensor) and may_overlap(out, value) for value in call)


def _given(arguments: tuple[Any, ...]) -> Call:
    """A direct caller of an op has been through none of the functions' checks."""
    call = Call(*arguments)
    if call.mask is not None:
        require_tensor("mask", call.mask)
    return call


def _attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = _given(arguments)
    out, lse = compute(call)
    return out, or_empty(lse, call.q)


def _attention_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    problem = call.problem(None, describe_fake)
    problem.check()
    return call.q.new_empty(problem.out_shape), or_empty(_new_lse(call, problem), call.q)


def _attention_into(out: Tensor, *arguments: Any) -> Tensor:
    call = _given(arguments)
    problem = call.problem(out)
    plan = make_plan(problem, gpu_of(problem.q.device))
    if overlaps_input(call, out):
        result, lse = compute(call)
        out.copy_(result)
    else:
        lse = _new_lse(call, problem)
        plan.method.run(call, call.resolved_scale(), out, lse)
    # Autograd must learn that whatever it saved of `out` is stale.
    torch.autograd.graph.increment_version(out)
    return or_empty(lse, call.q)


def _attention_into_fake(out: Tensor, *arguments: Any) -> Tensor:
    call = Call(*arguments)
    problem = call.problem(out, describe_fake)
    problem.check()
    return or_empty(_new_lse(call, problem), call.q)


def _matrix_problem(*operands: Operand) -> Problem:
    """The `softmax_attention` op's tensors, as one head of one sequence."""
    for name, operand in zip("QKV", operands):
        check_tensor(name, operand, (torch.float32,), operands[0])
        if len(operand.shape) != 2 or operand.shape[1] != operands[0].shape[1]:
            raise ValueError(f"{name} has shape {tuple(operand.shape)}; Q must be (M, d), and K and V (N, d)")
    q, k, v = (
        x._replace(shape=(1, x.shape[0], 1, x.shape[1]), strides=(0, x.strides[0], 0, x.strides[1])) for x in operands
    )
    return Problem(q, k, v, None, None, None, False, (UNBOUNDED, UNBOUNDED), None, "auto", False)


@lru_cache(maxsize=4096)
def _matrix_plan(q: Operand, k: Operand, v: Operand) -> Plan:
    return make_plan(_matrix_problem(q, k, v), gpu_of(q.device))


def compute_matrices(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """The `softmax_attention` op's work."""
    plan = _matrix_plan(describe(q), describe(k), describe(v))
    shape, scale = plan.problem.q.shape[1::2], resolve_scale("scale", scale, 0)
    out = q.new_empty_strided(shape, (shape[1], 1))
    # Kernels take addresses, so they are spared the views, which would cost the host as much as a launch.
    tensors = (q, k, v, out) if plan.gpu else [x[None, :, None] for x in (q, k, v, out)]
    plan.method.run(Call(tensors[0], tensors[1], tensors[2]), scale, tensors[3], None)
    return out


def _softmax_attention_fake(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    _matrix_problem(*map(describe_fake, (q, k, v))).check()
    return q.new_empty(q.shape)


def _new_lse(call: Call, problem: Problem) -> Tensor | None:
    return call.q.new_empty(problem.lse_shape, dtype=torch.float32) if call.return_lse else None


def or_empty(result: Tensor | None, beside: Tensor) -> Tensor:
    return beside.new_empty(0, dtype=torch.float32) if result is None else result


attention_op = define_op(
    f"attention(Tensor q, Tensor k, Tensor v, {OPTIONS}) -> (Tensor out, Tensor lse)", _attention, _attention_fake
)

softmax_attention_op = define_op(
    "softmax_attention(Tensor Q, Tensor K, Tensor V, float scale) -> Tensor",
    compute_matrices,
    _softmax_attention_fake,
)

attention_into_op = define_op(
    f"attention_into(Tensor(a!) out, Tensor q, Tensor k, Tensor v, {OPTIONS}) -> Tensor",
    _attention_into,
    _attention_into_fake,
)
refuse_backward_through_writes(attention_into_op, at_once=True)
