"""The ops of top-k attention, of the indexer and of FlashMLA's interface."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..mla import dense_decode, records
from ..topk import backward, indexer, plan, sparse
from .autograd import Recording
from .library import define_op, or_empty
from .planned import PlannedOp

_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor indices, Tensor? sinks, float? scale, str strategy"


def _formula(recording: Recording, saved: Any, needed: Any, grads: Any) -> list[Any]:
    arguments, (out, lse) = recording.with_tensors(saved)
    grad_out = torch.zeros_like(out) if grads[0] is None else grads[0]
    q, k, v, sinks = topk_backward_op(grad_out, grads[1], out, lse, *arguments)
    return [x if need else None for x, need in zip((q, k, v, None, sinks), needed)]


def _gradients_fake(*arguments: Any) -> tuple[Tensor, ...]:
    call = plan.Call(*arguments[4:])
    return tuple(or_empty(x if x is None else x.new_empty(x.shape), call.q) for x in (*call[:3], call.sinks))


TOPK = PlannedOp(f"topk_attention({_ARGUMENTS}) -> (Tensor out, Tensor lse)", plan.Call, plan.plan_topk, _formula)
topk_backward_op = define_op(
    f"topk_attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, {_ARGUMENTS}) "
    "-> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_sinks)",
    lambda *arguments: tuple(backward.differentiate(plan.Call(*arguments[4:]), *arguments[:4])),
    _gradients_fake,
)
INDEXER = PlannedOp(
    "indexer_logits(Tensor q, Tensor keys, Tensor key_scales, Tensor weights, Tensor? starts, Tensor ends, "
    "Tensor? block_table, str strategy) -> Tensor",
    indexer.Call,
    indexer.plan_indexer,
)
DENSE_DECODE = PlannedOp(
    "flash_mla_dense_decode(Tensor q, Tensor k_cache, Tensor block_table, Tensor cache_seqlens, float? softmax_scale, "
    "bool causal, str strategy) -> (Tensor out, Tensor lse)",
    dense_decode.DecodeCall,
    dense_decode.plan_decode,
)
SPARSE_DECODE = PlannedOp(
    "flash_mla_sparse_decode(Tensor q, Tensor k_cache, Tensor indices, Tensor? attn_sink, Tensor? extra_k_cache, "
    "Tensor? extra_indices_in_kvcache, Tensor? topk_length, Tensor? extra_topk_length, float? softmax_scale, "
    "str strategy) -> (Tensor out, Tensor lse)",
    sparse.DecodeCall,
    sparse.plan_sparse_decode,
)
SPARSE_PREFILL = PlannedOp(
    "flash_mla_sparse_prefill(Tensor q, Tensor kv, Tensor indices, Tensor? attn_sink, Tensor? topk_length, "
    "float sm_scale, str strategy) -> (Tensor out, Tensor max_logits, Tensor lse)",
    sparse.PrefillCall,
    sparse.plan_sparse_prefill,
)
WRITE_CACHE = PlannedOp(
    "write_fp8_cache(Tensor(a!) k_cache, Tensor latents, Tensor slots) -> ()", records.WriteCall, records.plan_write
)
