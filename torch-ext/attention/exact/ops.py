"""The `torch.library` ops of exact attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._gpu import gpu_of
from .._library import define_op
from .._no_gradients import refuse_backward
from .._operand import describe_fake, may_overlap
from .plan import make_plan
from .problem import Call, Problem

_OPTIONS = (
    "float? scale=None, bool causal=False, Tensor? mask=None, SymInt window_left=-1, SymInt window_right=-1, "
    "float? softcap=None, Tensor? sinks=None, bool return_lse=False, str strategy='auto', bool top_left=False"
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


def _attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    out, lse = compute(call)
    return out, _or_empty(lse, call)


def _attention_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    problem = call.problem(None, describe_fake)
    problem.check()
    return call.q.new_empty(problem.out_shape), _or_empty(_new_lse(call, problem), call)


def _attention_into(out: Tensor, *arguments: Any) -> Tensor:
    call = Call(*arguments)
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
    return _or_empty(lse, call)


def _attention_into_fake(out: Tensor, *arguments: Any) -> Tensor:
    call = Call(*arguments)
    problem = call.problem(out, describe_fake)
    problem.check()
    return _or_empty(_new_lse(call, problem), call)


def _new_lse(call: Call, problem: Problem) -> Tensor | None:
    return call.q.new_empty(problem.lse_shape, dtype=torch.float32) if call.return_lse else None


def _or_empty(lse: Tensor | None, call: Call) -> Tensor:
    return call.q.new_empty(0, dtype=torch.float32) if lse is None else lse


attention_op = define_op(
    f"attention(Tensor q, Tensor k, Tensor v, {_OPTIONS}) -> (Tensor out, Tensor lse)", _attention, _attention_fake
)
refuse_backward("attention")

attention_into_op = define_op(
    f"attention_into(Tensor(a!) out, Tensor q, Tensor k, Tensor v, {_OPTIONS}) -> Tensor",
    _attention_into,
    _attention_into_fake,
)
