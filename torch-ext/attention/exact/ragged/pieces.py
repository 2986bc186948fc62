"""Calls whose sequences are first cut into plain ones, as cute_kernels/ragged/pieces.py describes."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.device import Gpu
from ...runtime.instances import ARCHS, CutSequences
from ...runtime.operand import Operand
from ...runtime.program import Program
from ...runtime.staging import copied
from ...runtime.tiling import MAX_COUNT
from ..arguments import check_count
from ..call import INDICES, UNKNOWN, Call
from .batch import new_rows, whole_batch, with_dense_indices
from .plan import choose_ragged
from .shape import page_run, shape_of


class Pieces(NamedTuple):
    first_queries: Operand
    first_keys: Operand
    key_ends: Operand
    slots: Operand
    owners: Operand


class PiecesPlan(NamedTuple):
    family: str
    gpu: Gpu

    def write(self, program: Program, call: Call, out: Operand, lse: Operand | None) -> None:
        plain, pieces = cut(program, call, covers_keys=False)
        first_keys = pieces.first_keys.narrow(0, 0, pieces.slots.shape[0])
        plain = plain._replace(cache_leftpad=first_keys, cache_seqlens=pieces.key_ends, cache_batch_idx=pieces.slots)
        own_lse = lse
        if lse is not None and not call.varlen:
            own_lse = program.new(plain.lse_shape, lse.dtype)
            program.call_last(Tensor.copy_, lse, _by_sequences(own_lse, call))
        shape = shape_of(plain)._replace(page_run=page_run(call))
        plan = choose_ragged(shape, self.family, self.gpu)
        plan.write(program, plain, in_a_run(program, out), own_lse, owners=pieces.owners)

    def describe(self, call: Call, out: Operand) -> dict[str, str]:
        return {"kernel": "those for sequences of different lengths, after one that cuts the batch into such"}


def cut(program: Program, call: Call, covers_keys: bool) -> tuple[Call, Pieces]:
    """Add the launch. Return a varlen call of the pieces, which still lacks its keys' indices."""
    assert program.gpu is not None
    call, chunk = with_dense_indices(program, call), min(call.attention_chunk, MAX_COUNT)
    q = in_a_run(program, call.q)
    count = _most_chunks(call, chunk) + call.sequences * (3 if covers_keys else call.seqused_q is not None)
    check_count("queries", q.shape[0])
    check_count("keys", call.capacity)
    check_count("chunks", count)
    pieces = Pieces(*(program.scratch((count + extra,), torch.int32) for extra in (1, 1, 0, 0, 0)))
    lengths = {"used_queries": call.seqused_q, "used_keys": call.seqused_k, "chunk": chunk}
    arguments = {
        "batch": whole_batch(call),
        "cut": {**lengths, "new_rows": new_rows(call.cu_seqlens_k_new, call.appended), "covers_keys": covers_keys},
        "pieces": {**pieces._asdict(), "count": count},
    }
    program.launch(CutSequences(ARCHS[program.gpu.capability.major]).name, arguments)
    hints = ((call.max_seqlen_q, call.queries), (call.max_seqlen_k, call.capacity))
    queries, keys = (min(rows if hint == UNKNOWN else hint, chunk or rows) for hint, rows in hints)
    fields: dict[str, Any] = dict.fromkeys(INDICES) | {
        "cu_seqlens_q": pieces.first_queries,
        "block_table": call.block_table,
    }
    return call._replace(q=q, **fields, appended=0, attention_chunk=0, max_seqlen_q=queries, max_seqlen_k=keys), pieces


def in_a_run(program: Program, x: Operand) -> Operand:
    """View (B, S, H, D) as (B * S, H, D), or else copy it so."""
    if len(x.shape) == 3:
        return x
    (sequences, rows), (sequence_stride, row_stride) = x.shape[:2], x.strides[:2]
    if rows == 1:
        return x.squeeze(1)
    x = x if sequences == 1 or sequence_stride == rows * row_stride else copied(program, x)
    return x.as_strided((sequences * rows, *x.shape[2:]), x.strides[1:])


def lse_in_a_run(program: Program, lse: Operand, call: Call) -> Operand:
    """Copy (B, H, S) as (H, B * S)."""
    if call.varlen:
        return lse
    joined = program.new((call.heads, math.prod(call.q.shape[:2])), lse.dtype)
    program.call(Tensor.copy_, _by_sequences(joined, call), lse)
    return joined


def clear_unused_keys(grad_k: Tensor, grad_v: Tensor, used: Tensor, offsets: Tensor | None) -> None:
    """The kernels give them 0 times their V, which may hold NaN. V's own gradient is 0, or NaN for a bad index."""
    places = torch.arange(grad_k.shape[-3], device=used.device)
    if offsets is None:
        unused = places >= used[:, None]
    else:
        owners = torch.searchsorted(offsets[1:-1].long(), places, right=True)
        unused = places - offsets[owners] >= used[owners]
    torch.where(unused[..., None, None], grad_v[..., :1], grad_k, out=grad_k)


def _by_sequences(lse: Operand, call: Call) -> Operand:
    return lse.as_strided(call.lse_shape, (call.queries, lse.strides[0], 1))


def _most_chunks(call: Call, chunk: int) -> int:
    """Each has a query, and a sequence's first and last may have only one."""
    if not chunk:
        return call.sequences
    if call.varlen:
        return min(call.queries, call.queries // chunk + 2 * call.sequences)
    return call.sequences * ((call.queries + chunk - 2) // chunk + 1)
