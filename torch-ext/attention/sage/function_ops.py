"""The `torch.library` op behind `sageattn` and the named functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arguments import require_tensor
from .._checks import resolve_scale
from .._gpu import gpu_of
from .._library import define_op
from .._no_gradients import refuse_backward
from .._operand import Operand, describe, describe_fake
from ..exact.ops import compute_into, or_empty
from ..exact.problem import Call as ExactCall
from .pipeline import Results
from .plan import Problem, make_plan
from .tensors import rows_of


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
    return_quantized: bool = False

    def rows(self) -> tuple[Tensor, Tensor, Tensor]:
        layout = self.heads_first
        return rows_of("q", self.q, layout), rows_of("k", self.k, layout), rows_of("v", self.v, layout)

    def problem(self, rows: tuple[Tensor, Tensor, Tensor], operand: Callable[[Tensor], Operand]) -> Problem:
        mask = None if self.attn_mask is None else operand(self.attn_mask)
        return Problem(operand(rows[0]), operand(rows[1]), operand(rows[2]), *self[6:12], mask)

    def new_results(self, q: Tensor) -> Results:
        sequences, queries, heads, _ = q.shape
        lse = q.new_empty((sequences, heads, queries), dtype=torch.float32) if self.return_lse else None
        quantized = q.new_zeros((sequences, heads), dtype=torch.bool) if self.return_quantized else None
        return Results(q.new_empty((*self.q.shape[:3], self.v.shape[3])), lse, quantized)


def compute(call: Call) -> Results:
    """The `sageattn` op's work. An eager call that nothing observes comes straight here."""
    q, k, v = call.rows()
    if call.is_causal and call.attn_mask is None and k.shape[1] == v.shape[1] > q.shape[1]:
        # No query sees the later keys, so they must not reach the means and scales.
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
    recipe = make_plan(call.problem((q, k, v), describe), gpu_of(q.device))
    scale = resolve_scale("sm_scale", call.sm_scale, q.shape[3])
    results = call.new_results(q)
    out, lse = results.out.transpose(1, 2) if call.heads_first else results.out, results.lse
    if recipe is None:
        compute_into(ExactCall(q, k, v, scale, call.is_causal, call.attn_mask, top_left=True), out, lse)
    elif q.numel() > 0 and k.numel() > 0:
        recipe.run(q, k, v, scale, Results(out, lse, results.quantized))
    else:
        out.zero_()
        if lse is not None:
            lse.fill_(-math.inf)
    return results


def _sageattn(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = Call(*arguments)
    if call.attn_mask is not None:
        require_tensor("attn_mask", call.attn_mask)
    return _as_tensors(*compute(call))


def _sageattn_fake(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = Call(*arguments)
    rows = call.rows()
    call.problem(rows, describe_fake).check()
    return _as_tensors(*call.new_results(rows[0]))


def _as_tensors(out: Tensor, lse: Tensor | None, quantized: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    return out, or_empty(lse, out), out.new_empty(0, dtype=torch.bool) if quantized is None else quantized


sageattn_op = define_op(
    "sageattn(Tensor q, Tensor k, Tensor v, bool heads_first, float? sm_scale, bool return_lse, str function, "
    "bool is_causal, str qk_quant_gran, str pv_accum_dtype, bool smooth_k, bool smooth_v, "
    "Tensor? attn_mask=None, bool return_quantized=False) -> (Tensor out, Tensor lse, Tensor quantized)",
    _sageattn,
    _sageattn_fake,
)
refuse_backward("sageattn")
