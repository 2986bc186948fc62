"""The op behind `sageattn`, its varlen form and the named variants, and their way into the route."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..exact.masks.prepared import Facts
from ..runtime.execute import execute
from ..sage.call import TENSORS, Call
from ..sage.plan import plan_sageattn
from .library import define_op, or_empty
from .route import Origin, Recorder, dispatch
from .sharding import is_sharded, run_sharded
from .subclasses import refuse_causal_bias


def attend(call: Call, origin: Origin = ()) -> Sequence[Any]:
    """Return the output, the lse and which heads were quantized. Those not asked for are None or empty."""
    return dispatch(plan_sageattn, _through_op, call, call[:TENSORS], call[TENSORS:], origin)


def _through_op(call: Call, recorder: Recorder | None) -> Sequence[Any]:
    if not is_sharded(call.q):
        return sageattn_op(*call[:-1], call.mask_facts and list(call.mask_facts))
    if call.cu_seqlens_q is not None:
        raise TypeError("q is a DTensor; with offsets it must be a plain tensor, such as q.to_local()")
    out, *others = run_sharded(attend, call.by_rows()._replace(heads_first=False))
    return out.transpose(1, 2).contiguous() if call.heads_first else out, *others


def _call(*arguments: Any) -> Call:
    return Call(*arguments[:-1], mask_facts=arguments[-1] and Facts(*arguments[-1]))  # type: ignore[misc]


def _sageattn(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = _call(*arguments)
    refuse_causal_bias("attn_mask", call.attn_mask)
    out, lse, quantized = execute(plan_sageattn, call[:TENSORS], call[TENSORS:])
    return out, or_empty(lse, out), or_empty(quantized, out, torch.bool)


def _sageattn_fake(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    given = _call(*arguments)
    call = given.by_rows()
    q, (_, queries, heads, _) = given.q, call.q.shape
    return (
        q.new_empty((*q.shape[:-1], given.v.shape[-1])),
        q.new_empty((call.sequences, heads, queries) if call.return_lse else 0, dtype=torch.float32),
        q.new_empty((call.sequences, heads) if call.return_quantized else 0, dtype=torch.bool),
    )


sageattn_op = define_op(
    "sageattn(Tensor q, Tensor k, Tensor v, Tensor? attn_mask, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "Tensor? mask_table, Tensor? mask_bits, "
    "str function, bool heads_first, bool is_causal, float? sm_scale, bool smooth_k, bool return_lse, "
    "bool return_quantized, str qk_quant_gran, str pv_accum_dtype, bool smooth_v, SymInt max_seqlen_q, "
    "SymInt max_seqlen_k, SymInt[]? mask_facts) -> (Tensor out, Tensor lse, Tensor quantized)",
    _sageattn,
    _sageattn_fake,
)
