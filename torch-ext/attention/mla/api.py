"""The public functions of MLA."""

from __future__ import annotations

import torch
from torch import Tensor

from .._arguments import optional_number, require_flag, require_string, require_tensor
from .._library import autocast_dtype, autocast_inputs, may_skip_dispatcher
from .._no_gradients import refuse_tangents
from .ops import compute, compute_into, mla_into_op, mla_op
from .problem import Call


def mla_paged_prefill(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    sm_scale: float | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    *,
    kv_lens: Tensor | None = None,
    causal: bool = True,
    strategy: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Multi-head latent attention over a paged cache. A score is (q_nope·ckv + q_pe·kpe) * sm_scale; the value is ckv.

    Args:
        q_nope: (T, H, 512) in bfloat16 or float16.
        q_pe: (T, H, 64).
        ckv_cache: (pages, page_size, 512), shared by all heads.
        kpe_cache: (pages, page_size, 64).
        qo_indptr: (B + 1,) in int32; request b owns queries `qo_indptr[b]:qo_indptr[b + 1]`.
        kv_indptr: (B + 1,) in int32; request b owns pages `kv_indices[kv_indptr[b]:kv_indptr[b + 1]]`.
        kv_indices: int32 page numbers.
        sm_scale: any finite number; 1/sqrt(192) by default.
        out: is written and returned, if given.
        lse: likewise.
        kv_lens: (B,) in int32, each request's keys; by default every page is full.
        causal: a request's last query sees all its keys, and each earlier query one fewer.
        strategy: "auto", "sm90", "sm80" or "reference".

    Returns:
        The output (T, H, 512), and the base-2 log of each row's denominator, (T, H) in float32.
    """
    require_tensor("qo_indptr", qo_indptr)
    inputs = (q_nope, q_pe, ckv_cache, kpe_cache, qo_indptr, kv_indptr, kv_indices, kv_lens)
    return _run(Call(*inputs, sm_scale, require_flag("causal", causal), strategy), out, lse)


def mla_paged_decode(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    sm_scale: float | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    *,
    kv_lens: Tensor | None = None,
    strategy: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`mla_paged_prefill` with one query for each request."""
    inputs = (q_nope, q_pe, ckv_cache, kpe_cache, None, kv_indptr, kv_indices, kv_lens)
    return _run(Call(*inputs, sm_scale, False, strategy), out, lse)


def _run(call: Call, out: Tensor | None, lse: Tensor | None) -> tuple[Tensor, Tensor]:
    tensors = []
    for name, value in (*zip(Call._fields, call[:8]), ("out", out), ("lse", lse)):
        if value is not None or name not in ("qo_indptr", "kv_lens", "out", "lse"):
            tensors.append(require_tensor(name, value))
    require_string("strategy", call.strategy)
    refuse_tangents("mla", *call[:4])
    q_nope, q_pe, ckv_cache, kpe_cache = autocast_inputs(*call[:4])
    call = Call(q_nope, q_pe, ckv_cache, kpe_cache, *call[4:8], optional_number("sm_scale", call.sm_scale), *call[9:])
    direct = q_nope.is_cuda and may_skip_dispatcher(*tensors)
    if out is None and lse is None:
        return compute(call) if direct else mla_op(*call)

    out = q_nope.new_empty(q_nope.shape) if out is None else out
    lse = q_nope.new_empty(q_nope.shape[:2], dtype=torch.float32) if lse is None else lse
    # Under autocast the caller's `out` keeps its own dtype, and receives the result converted.
    converts = autocast_dtype(q_nope) is not None and out.dtype != q_nope.dtype and out.is_floating_point()
    target = torch.empty_like(out, dtype=q_nope.dtype) if converts else out
    if direct:
        compute_into(target, lse, call)
    else:
        mla_into_op(target, lse, *call)
    return out.copy_(target) if converts else out, lse
