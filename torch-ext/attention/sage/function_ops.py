"""The `torch.library` ops behind the quantized functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arguments import require_tensor
from .._checks import check_offsets, check_tensor, reads_indices, resolve_scale
from .._gpu import gpu_of
from .._library import define_op
from .._no_gradients import refuse_backward
from .._operand import Operand, describe, describe_fake
from ..exact.ops import compute_into
from ..exact.problem import Call as ExactCall
from .formats import Packing
from .plan import VARLEN_FUNCTION, Problem, make_plan
from .tensors import check_size, rows_of


class Call(NamedTuple):
    """The `sageattn` op's arguments."""

    q: Tensor
    k: Tensor
    v: Tensor
    heads_first: bool
    sm_scale: float | None
    return_lse: bool
    function: str
    is_causal: bool
    qk_quant_gran: str
    pv_accum_dtype: str
    smooth_k: bool
    smooth_v: bool
    attn_mask: Tensor | None = None

    def rows(self) -> tuple[Tensor, Tensor, Tensor]:
        layout = self.heads_first
        return rows_of("q", self.q, layout), rows_of("k", self.k, layout), rows_of("v", self.v, layout)

    def problem(self, rows: tuple[Tensor, Tensor, Tensor], operand: Callable[[Tensor], Operand]) -> Problem:
        mask = None if self.attn_mask is None else operand(self.attn_mask)
        return Problem(operand(rows[0]), operand(rows[1]), operand(rows[2]), *self[6:-1], mask)

    def new_results(self, q: Tensor) -> tuple[Tensor, Tensor | None]:
        sequences, queries, heads, _ = q.shape
        lse = q.new_empty((sequences, heads, queries), dtype=torch.float32) if self.return_lse else None
        return q.new_empty((*self.q.shape[:3], self.v.shape[3])), lse


def compute(call: Call) -> tuple[Tensor, Tensor | None]:
    """The `sageattn` op's work. An eager call that nothing observes comes straight here."""
    q, k, v = call.rows()
    if call.is_causal and call.attn_mask is None and k.shape[1] == v.shape[1] > q.shape[1]:
        # No query sees the later keys, so they must not reach the means and scales.
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
    recipe = make_plan(call.problem((q, k, v), describe), gpu_of(q.device))
    scale = resolve_scale("sm_scale", call.sm_scale, q.shape[3])
    result, lse = call.new_results(q)
    out = result.transpose(1, 2) if call.heads_first else result
    if recipe is None:
        compute_into(ExactCall(q, k, v, scale, call.is_causal, call.attn_mask, top_left=True), out, lse)
    elif q.numel() > 0 and k.numel() > 0:
        recipe.run(q, k, v, scale, out, lse)
    else:
        out.zero_()
        if lse is not None:
            lse.fill_(-math.inf)
    return result, lse


def _sageattn(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    if call.attn_mask is not None:
        require_tensor("attn_mask", call.attn_mask)
    return _with_lse(*compute(call))


def _sageattn_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    rows = call.rows()
    call.problem(rows, describe_fake).check()
    return _with_lse(*call.new_results(rows[0]))


def _with_lse(out: Tensor, lse: Tensor | None) -> tuple[Tensor, Tensor]:
    return out, out.new_empty(0, dtype=torch.float32) if lse is None else lse


class PackedCall(NamedTuple):
    """The `sageattn_varlen` op's arguments."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    is_causal: bool
    sm_scale: float | None
    smooth_k: bool

    def problem(self, operand: Callable[[Tensor], Operand]) -> Problem:
        for name, tensor in zip("qkv", self[:3]):
            if tensor.dim() != 3:
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be (total, H, D)")
        if self.cu_seqlens_q.dim() != 1 or self.cu_seqlens_q.shape[0] < 1:
            raise ValueError(f"cu_seqlens_q has shape {tuple(self.cu_seqlens_q.shape)}; it must be (B + 1,)")
        for name, offsets in zip(self._fields[3:5], self[3:5]):
            check_tensor(name, offsets, (torch.int32, torch.int64), self.q, self.cu_seqlens_q.shape)
        q, k, v = (operand(tensor[None]) for tensor in self[:3])
        return Problem(q, k, v, VARLEN_FUNCTION, self.is_causal, smooth_k=self.smooth_k)


def _varlen(*arguments: Any) -> Tensor:
    call = PackedCall(*arguments)
    recipe = make_plan(call.problem(describe), gpu_of(call.q.device))
    assert recipe is not None
    q, k, v = (tensor[None] for tensor in call[:3])
    scale = resolve_scale("sm_scale", call.sm_scale, q.shape[3])
    given = (("cu_seqlens_q", call.cu_seqlens_q, q.shape[1]), ("cu_seqlens_k", call.cu_seqlens_k, k.shape[1]))
    for name, offsets, total in given:
        # Each sequence may add a tile.
        check_size(name, (offsets.shape[0], 1, q.shape[2], 0))
        if reads_indices(offsets):
            check_offsets(name, offsets, total)

    # Rows that have no key, or no sequence, stay zero.
    out = q.new_zeros((*q.shape[1:3], v.shape[3]))
    if q.numel() == 0 or k.numel() == 0 or call.cu_seqlens_q.shape[0] == 1:
        return out
    if q.is_cuda:
        narrowed = (x if x.dtype == torch.int32 else x.clamp(0, total).int() for _, x, total in given)
        recipe.run(q, k, v, scale, out[None], None, Packing(*(x.contiguous() for x in narrowed)))
        return out
    query_offsets, key_offsets = call.cu_seqlens_q.tolist(), call.cu_seqlens_k.tolist()
    for index in range(len(query_offsets) - 1):
        rows, keys = slice(*query_offsets[index : index + 2]), slice(*key_offsets[index : index + 2])
        if rows.start < rows.stop and keys.start < keys.stop:
            recipe.run(q[:, rows], k[:, keys], v[:, keys], scale, out[None, rows], None)
    return out


def _varlen_fake(*arguments: Any) -> Tensor:
    call = PackedCall(*arguments)
    call.problem(describe_fake).check()
    return call.q.new_empty((*call.q.shape[:2], call.v.shape[2]))


sageattn_op = define_op(
    "sageattn(Tensor q, Tensor k, Tensor v, bool heads_first, float? sm_scale, bool return_lse, str function, "
    "bool is_causal, str qk_quant_gran, str pv_accum_dtype, bool smooth_k, bool smooth_v, "
    "Tensor? attn_mask=None) -> (Tensor out, Tensor lse)",
    _sageattn,
    _sageattn_fake,
)
refuse_backward("sageattn")

varlen_op = define_op(
    "sageattn_varlen(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, bool is_causal, "
    "float? sm_scale, bool smooth_k) -> Tensor",
    _varlen,
    _varlen_fake,
)
refuse_backward("sageattn_varlen")
