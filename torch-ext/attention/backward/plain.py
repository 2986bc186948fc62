"""Gradients for the calls that take `exact/shortcut.py`'s way. Only the first with its layouts is checked."""

from __future__ import annotations

from functools import lru_cache, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from .._operand import ALIGNMENT, Operand, contiguous_strides, in_reach
from ..exact.plan import kernel_family
from ..exact.prepared import Prepared
from ..exact.problem import Call
from .kernels import Recorded, Settings, Tensors, record
from .ops import attention_backward_op, kernels_take, may_skip_op

_NO_OPTIONS = (None,) * len(Tensors._field_defaults)


class PlainAttention(torch.autograd.Function):
    """On (B, S, H, D) tensors. It saves what the op does, since a checkpoint may go one way and then the other."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, prepared: Prepared) -> Tensor:
        plan = prepared.plan
        out, lse = q.new_empty_strided(*plan.out_layout), q.new_empty(plan.problem.lse_shape, dtype=torch.float32)
        plan.method.run(Call(q, k, v), prepared.scale, out, lse)
        ctx.prepared = prepared
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, out, lse), prepared = ctx.saved_tensors, ctx.prepared
        tensors = (q, k, v, out, grad, lse)
        recorded = _find(prepared, tensors)
        grads = recorded.run(tensors + _NO_OPTIONS) if recorded else _through_op(prepared, tensors)
        return (*grads, None)


def _through_op(prepared: Prepared, tensors: tuple[Tensor, ...]) -> list[Tensor]:
    problem, (q, k, v, out, grad, lse) = prepared.plan.problem, tensors
    call = Call(q, k, v, prepared.scale, problem.causal, strategy=problem.strategy, top_left=problem.top_left)
    return list(attention_backward_op(grad, None, out, lse, False, False, *call)[:3])


def _find(prepared: Prepared, tensors: tuple[Tensor, ...]) -> Recorded | None:
    """Hooks may have changed the saved tensors."""
    if not may_skip_op(tensors[4], *tensors) or reduce(or_, map(Tensor.data_ptr, tensors)) % ALIGNMENT:
        return None
    layouts = [(x.shape, x.stride(), x.dtype, x.device) for x in tensors]
    return record_plain(prepared, torch.are_deterministic_algorithms_enabled(), *layouts)


@lru_cache(maxsize=1024)
def record_plain(prepared: Prepared, deterministic: bool, *layouts: Any) -> Recorded | None:
    problem, gpu, lse = prepared.plan.problem, prepared.plan.gpu, layouts[5]
    q, k, v, out, grad = operands = [Operand._make((*x, True)) for x in layouts[:5]]
    family = kernel_family(problem.strategy, q.device, gpu)
    if family is None or gpu is None or not kernels_take(q, k):
        return None
    expected_lse = (problem.lse_shape, contiguous_strides(problem.lse_shape), torch.float32, q.device)
    if (q, k, v) != problem[:3] or lse != expected_lse or not all(_is_like_output(x, prepared) for x in (out, grad)):
        return None
    settings = Settings(
        prepared.scale, problem.causal, problem.window, None, problem.top_left, 0.0, False, deterministic
    )
    return record(settings, family, gpu, *(x[:3] for x in (*operands, lse)), *_NO_OPTIONS)


def _is_like_output(operand: Operand, prepared: Prepared) -> bool:
    problem = prepared.plan.problem
    return (operand.shape, *operand[2:]) == (problem.out_shape, *problem.q[2:]) and in_reach(operand)
