"""The gradients of `topk_attention`.

Some queries at a time, each becomes a sequence for the backward kernels of exact attention: its group's heads
are the rows, and its keys are gathered. Their gradients are then added up in float32.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..exact.backward.call import BackwardCall
from ..exact.backward.plan import plan_backward
from ..exact.call import Call as ExactCall
from ..runtime.device import DTYPE_CODES
from ..runtime.execute import execute
from ..runtime.operand import Operand
from ..runtime.program import Program
from ..runtime.staging import contiguous
from .plan import Call
from .reference import CHUNK_ELEMENTS, chosen, chunks

# Of the gathered K and V. The scratch memory is about three times theirs.
GPU_CHUNK_ELEMENTS = 2**28


def differentiate(call: Call, grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor) -> list[Tensor]:
    """Return the gradients of Q, K, V and the sinks. The last is empty if there are none."""
    q, k, v = call[:3]
    (_, keys, kv_heads, _), width = k.shape, call.indices.shape[2]
    grad_q, sums = q.new_zeros(q.shape), [x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v)]
    elements, room = width * kv_heads * (k.shape[3] + v.shape[3]), GPU_CHUNK_ELEMENTS if q.is_cuda else CHUNK_ELEMENTS

    v_is_in_k = v.data_ptr() == k.data_ptr() and v.stride() == k.stride() and v.shape[3] <= k.shape[3]
    sources = [x.flatten(0, 1) for x in ((k,) if v_is_in_k else (k, v))]

    def by_heads(x: Tensor) -> Tensor:
        return torch.unflatten(x[at], 1, (kv_heads, -1))

    for at in chunks(q, elements, room) if q.numel() and keys and width else ():
        indices, valid = chosen(call.selection(), *at)
        # Invalid entries come last. They get gradients of 0, which are added to different keys.
        indices = indices.where(valid, torch.arange(width, device=q.device) % keys)
        indices = indices.gather(1, valid.byte().argsort(dim=1, descending=True, stable=True))
        own_q, own_out, own_grad = (by_heads(x).transpose(1, 2) for x in (q, out, grad_out))
        rows = (at[0][:, None] * keys + indices).flatten()
        gathered = [torch.unflatten(x.index_select(0, rows), 0, indices.shape) for x in sources]
        own = ExactCall(own_q, gathered[0], gathered[-1][..., : v.shape[3]], scale=call.scale)
        own = own._replace(seqused_k=valid.sum(1, dtype=torch.int32), strategy=call.strategy)
        own_grad_lse = None if grad_lse is None else by_heads(grad_lse.mT)
        backward = BackwardCall(own_grad, own_grad_lse, own_out, by_heads(lse.mT), False, call.sinks is not None, own)
        found = execute(plan_backward, *backward.split())
        grad_q[at] = found[0].transpose(1, 2).flatten(1, 2)
        for total, part in zip(sums, found[1:3]):
            _add_rows(total.flatten(0, 1), part.flatten(0, 1), rows, call.strategy)
    return [grad_q, *(x.to(q.dtype) for x in sums), _sink_gradient(call.sinks, grad_out, grad_lse, out, lse)]


def _add_rows(sums: Tensor, rows: Tensor, targets: Tensor, strategy: str) -> None:
    if sums.is_cuda and strategy != "reference" and not torch.are_deterministic_algorithms_enabled():
        execute(_plan_adding, (sums, rows, targets), ())
    else:
        sums.index_add_(0, targets, rows.float())


def _plan_adding(program: Program, sums: Operand, rows: Operand, targets: Operand) -> tuple[()]:
    program.writes(sums)
    arguments = {
        "sums": sums,
        "rows": contiguous(program, rows),
        "targets": targets,
        "count": rows.shape[0],
        "columns": math.prod(rows.shape[1:]),
        "dtype": DTYPE_CODES[rows.dtype],
    }
    program.launch("add_rows", arguments)
    return ()


def _sink_gradient(sinks: Tensor | None, grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor) -> Tensor:
    if sinks is None:
        return lse.new_empty(0)
    slopes = (0 if grad_lse is None else grad_lse) - (grad_out.float() * out).sum(3).mT
    shares = (sinks[:, None] - lse).exp().masked_fill(lse == -math.inf, 0).masked_fill(sinks[:, None] == math.inf, 1)
    return (shares * slopes).sum((0, 2)).to(sinks.dtype)
