"""FlashAttention 3's `qv`: queries for V, which then serves as further channels of K too."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch import mla
from ..dispatch.autocast import autocast_dtype
from ..dispatch.autograd import needs_gradients
from ..dispatch.exact import append_first, attend
from ..exact.call import Call
from ..exact.checks import DTYPES, MAX_HEAD_DIM, check
from ..mla.call import LATENT, ROPE
from ..mla.call import Call as MlaCall
from ..runtime.checks import HALVES, check_tensor


def attend_with_qv(call: Call, qv: Tensor) -> Sequence[Any]:
    check(call)
    q, head_dim = call.q, call.q.shape[-1] + call.v.shape[-1]
    if call.is_fp8:
        raise ValueError(f"qv was given, but {call.names.k} is float8_e4m3fn; only wider dtypes take one")
    qv = qv.to(q.dtype) if autocast_dtype(q) is not None and qv.dtype in DTYPES else qv
    check_tensor("qv", qv, (q.dtype,), q, call.out_shape, like="q")
    if head_dim > MAX_HEAD_DIM:
        raise ValueError(f"q and qv have {head_dim} channels together; they may have at most {MAX_HEAD_DIM}")
    call = call._replace(scale=head_dim**-0.5 if call.scale is None else call.scale)
    if call.new_k is not None:
        call = append_first(call)
    if _is_mla(call) and not needs_gradients(*call[:3], qv):
        return _attend_as_mla(call, qv)
    return attend(call.with_inputs(torch.cat([call.q, qv], -1), torch.cat([call.k, call.v], -1), call.v))


def _is_mla(call: Call) -> bool:
    has_sizes = (call.k.shape[-2], call.k.shape[-1], call.v.shape[-1]) == (1, ROPE, LATENT) and call.capacity > 0
    has_options = call.windowed or call.softcap is not None or call.attention_chunk != 0
    picks_rows = call.block_table is not None and (call.cache_batch_idx is not None or call.slot_count > call.sequences)
    others = call.sinks is call.cache_leftpad is call.seqused_q is None
    return has_sizes and call.q.dtype in HALVES and others and not (has_options or picks_rows)


def _attend_as_mla(call: Call, qv: Tensor) -> Sequence[Any]:
    def multiples(step: int, count: int) -> Tensor:
        return torch.arange(0, count * step, step, dtype=torch.int32, device=qv.device)

    sequences, queries, offsets = call.sequences, call.queries, call.cu_seqlens_q
    if not call.varlen and queries != 1:
        offsets = multiples(1, sequences + 1) * queries
    if call.block_table is not None:
        first_pages, pages = multiples(call.block_table.shape[1], sequences + 1), call.block_table.flatten()
    elif call.cu_seqlens_k is not None:
        first_pages, pages = call.cu_seqlens_k, multiples(1, call.capacity)
    else:
        first_pages = multiples(1, sequences + 1)
        pages = first_pages[:-1] if call.cache_batch_idx is None else call.cache_batch_idx
    # Packed keys become pages of one, and their one head stands for a page's rows.
    caches = (x if x.dim() == 3 else x.squeeze(2) for x in (call.v, call.k))
    inputs: list[Any] = [qv.flatten(0, -3), call.q.flatten(0, -3), *caches, offsets, first_pages, pages]
    out, lse = mla.attend(
        MlaCall._make((*inputs, _lengths(call), *(None,) * 5, call.scale, call.causal, "auto", call.sm_margin))
    )
    if not call.return_lse:
        return out.view(qv.shape), None
    return out.view(qv.shape), (lse.view(qv.shape[:-1]).mT * math.log(2)).contiguous()


def _lengths(call: Call) -> Tensor | None:
    """An empty slot's -1 becomes 0, and lower lengths stay bad."""
    lengths: Tensor | None = call.cache_seqlens
    if lengths is None:
        return call.seqused_k
    appended = call.appended if call.cu_seqlens_k_new is None else call.cu_seqlens_k_new.diff()
    return torch.where(lengths < 0, 1, appended).add(lengths).int()
