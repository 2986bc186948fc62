"""The `torch.library` ops of MLA."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .._checks import check_tensor, reads_indices, resolve_scale
from .._gpu import Gpu, gpu_of
from .._library import define_op
from .._no_gradients import refuse_backward, refuse_backward_through_writes
from .._operand import describe, describe_fake
from .._staging import writing
from .kernels import Launch, plan_launch
from .problem import SCALE_DIM, Call, Problem
from .reference import run_reference

_ARGUMENTS = (
    "Tensor q_nope, Tensor q_pe, Tensor ckv_cache, Tensor kpe_cache, Tensor? qo_indptr, Tensor kv_indptr, "
    "Tensor kv_indices, Tensor? kv_lens, float? sm_scale, bool causal, str strategy"
)


@lru_cache(maxsize=4096)
def make_plan(problem: Problem, gpu: Gpu | None) -> Launch | None:
    """None stands for the reference."""
    problem.check()
    strategy, device = problem.strategy, problem.q_nope.device
    if strategy == "reference" or (strategy == "auto" and gpu is None and device.type == "cpu"):
        return None
    if gpu is None:
        raise ValueError(f'strategy {strategy!r} needs CUDA tensors, but q_nope is on {device}; try "reference"')
    return plan_launch(problem, gpu)


def compute(call: Call) -> tuple[Tensor, Tensor]:
    """The `mla` op's work. An eager call that nothing observes comes straight here."""
    plan, scale = _prepare(call)
    out, lse = _new_results(call)
    _run(plan, call, scale, out, lse)
    return out, lse


def compute_into(out: Tensor, lse: Tensor, call: Call) -> None:
    """The same for `mla_into`."""
    plan, scale = _prepare(call)
    _check_results(out, lse, call)
    with writing({"out": out, "lse": lse}, call[:8]) as (out_buffer, lse_buffer):
        _run(plan, call, scale, out_buffer, lse_buffer)


def _prepare(call: Call) -> tuple[Launch | None, float]:
    plan = make_plan(call.problem(describe), gpu_of(call.q_nope.device))
    if plan is None or reads_indices(call.kv_indices):
        call.check_indices()
    return plan, resolve_scale("sm_scale", call.sm_scale, SCALE_DIM)


def _run(plan: Launch | None, call: Call, scale: float, out: Tensor, lse: Tensor) -> None:
    if lse.numel() > 0:
        (plan.run if plan else run_reference)(call, scale, out, lse)


def _new_results(call: Call) -> tuple[Tensor, Tensor]:
    q = call.q_nope
    tokens, heads, width = q.shape
    # Separate numbers are quicker to parse than a shape.
    return q.new_empty(tokens, heads, width), q.new_empty(tokens, heads, dtype=torch.float32)


def _check_results(out: Tensor, lse: Tensor, call: Call) -> None:
    q = call.q_nope
    check_tensor("out", out, [q.dtype], q, q.shape)
    check_tensor("lse", lse, [torch.float32], q, q.shape[:2])


def _mla(*arguments: Any) -> tuple[Tensor, Tensor]:
    return compute(Call(*arguments))


def _mla_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    call.problem(describe_fake).check()
    return _new_results(call)


def _mla_into(out: Tensor, lse: Tensor, *arguments: Any) -> None:
    compute_into(out, lse, Call(*arguments))


def _mla_into_fake(out: Tensor, lse: Tensor, *arguments: Any) -> None:
    call = Call(*arguments)
    call.problem(describe_fake).check()
    _check_results(out, lse, call)


mla_op = define_op(f"mla({_ARGUMENTS}) -> (Tensor out, Tensor lse)", _mla, _mla_fake)
refuse_backward("mla")

mla_into_op = define_op(f"mla_into(Tensor(a!) out, Tensor(b!) lse, {_ARGUMENTS}) -> ()", _mla_into, _mla_into_fake)
refuse_backward_through_writes(mla_into_op)
