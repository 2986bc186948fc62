"""Blockwise MLA in PyTorch ops: the CPU implementation, and `strategy="reference"`."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..exact import reference
from ..exact.call import Call as ExactCall
from .call import Call


def attend(call: Call, out: Tensor, lse: Tensor) -> None:
    """A request is exact attention with one head of keys, gathered from its pages."""
    call.check_indices()
    page_size = call.ckv_cache.shape[1]
    queries = (
        [x * call.request_tokens for x in range(call.requests + 1)]
        if call.qo_indptr is None
        else call.qo_indptr.tolist()
    )
    out.zero_()
    lse.fill_(-math.inf) if call.sinks is None else lse.copy_(call.sinks)
    for request, (first_page, count) in enumerate(zip(call.page_offsets(), call.key_counts())):
        rows = slice(*queries[request : request + 2])
        if count == 0 or rows.start == rows.stop:
            continue
        keys = torch.arange(count, device=out.device)
        where = (call.kv_indices.flatten()[first_page + keys // page_size], keys % page_size)
        q = torch.cat([call.q_nope[rows], call.q_pe[rows]], 2)[None]
        v, rope = _gathered(call.ckv_cache, where, call.ckv_descale), _gathered(call.kpe_cache, where, call.kpe_descale)
        dense = ExactCall(
            q, torch.cat([v, rope], 3), v, sinks=call.sinks, scale=call.resolved_scale(), causal=call.causal
        )
        reference.attend(dense, out[None, rows], lse[rows].T[None])
    lse /= math.log(2)


def _gathered(cache: Tensor, where: tuple[Tensor, Tensor], descale: Tensor | None) -> Tensor:
    rows = cache[where][None, :, None].float()
    return rows if descale is None else rows * descale.reshape(())
