"""The public functions of MLA."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from ..dispatch.autocast import autocast_dtype, autocast_inputs
from ..dispatch.mla import attend
from ..dispatch.route import repeat
from ..mla.call import INPUTS, Call
from .arguments import fx_node, optional_number, optional_tensor, require_flag, require_string, require_tensor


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
    sinks: Tensor | None = None,
    ckv_descale: Tensor | None = None,
    kpe_descale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Multi-head latent attention over a paged cache. A score is (q_nope·ckv + q_pe·kpe) * sm_scale; the value is ckv.

    Args:
        q_nope: (T, H, L) in bfloat16 or float16. L is 512, 256 or 128.
        q_pe: (T, H, R). R is 64, 32 or 0.
        ckv_cache: (pages, page_size, L), shared by all heads, in that dtype or float8_e4m3fn.
        kpe_cache: (pages, page_size, R), in the same.
        qo_indptr: (B + 1,) in int32; request b owns queries `qo_indptr[b]:qo_indptr[b + 1]`.
        kv_indptr: (B + 1,) in int32; request b owns pages `kv_indices[kv_indptr[b]:kv_indptr[b + 1]]`.
        kv_indices: int32 page numbers.
        sm_scale: any finite number; 1/sqrt(192) by default.
        out: is written and returned, if given.
        lse: likewise.
        kv_lens: (B,) in int32, each request's keys; by default every page is full.
        causal: a request's last query sees all its keys, and each earlier query one fewer.
        strategy: "auto", "sm90", "sm80" or "reference".
        sinks: (H,): one more logit for each head, in the denominator only.
        ckv_descale: one float32, which multiplies a cache in float8_e4m3fn.
        kpe_descale: likewise.

    Returns:
        The output (T, H, L), and the base-2 log of each row's denominator, (T, H) in float32.
    """
    if isinstance(q_nope, Proxy):
        return fx_node(mla_paged_prefill, locals())
    require_tensor("qo_indptr", qo_indptr)
    inputs = (
        q_nope,
        q_pe,
        ckv_cache,
        kpe_cache,
        qo_indptr,
        kv_indptr,
        kv_indices,
        kv_lens,
        sinks,
        ckv_descale,
        kpe_descale,
    )
    return _run(mla_paged_prefill, Call(*inputs, out, lse, sm_scale, require_flag("causal", causal), strategy))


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
    sinks: Tensor | None = None,
    ckv_descale: Tensor | None = None,
    kpe_descale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`mla_paged_prefill` with one query for each request."""
    if isinstance(q_nope, Proxy):
        return fx_node(mla_paged_decode, locals())
    inputs = (q_nope, q_pe, ckv_cache, kpe_cache, None, kv_indptr, kv_indices, kv_lens, sinks, ckv_descale, kpe_descale)
    return _run(mla_paged_decode, Call(*inputs, out, lse, sm_scale, False, strategy))


def _run(function: Callable[..., Any], given: Call) -> tuple[Tensor, Tensor]:
    """`given` holds the caller's arguments, unchecked."""
    origin = (function, given)
    if known := repeat(origin):
        return known[0], known[1]
    q, q_pe, ckv_cache, kpe_cache = autocast_inputs(
        *[require_tensor(name, x) for name, x in zip(Call._fields, given[:4])]
    )
    offsets, pages = require_tensor("kv_indptr", given.kv_indptr), require_tensor("kv_indices", given.kv_indices)
    indices = (given.qo_indptr, offsets, pages, *map(optional_tensor, Call._fields[7:INPUTS], given[7:INPUTS]))
    scale, strategy = optional_number("sm_scale", given.sm_scale), require_string("strategy", given.strategy)
    out, lse = optional_tensor("out", given.out), optional_tensor("lse", given.lse)
    # Under autocast the caller's `out` keeps its own dtype, and receives the result converted.
    converts = out is not None and out.dtype != q.dtype and out.is_floating_point() and autocast_dtype(q) is not None
    if out is not None or lse is not None:
        out = q.new_empty(q.shape) if out is None else torch.empty_like(out, dtype=q.dtype) if converts else out
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if lse is None else lse
    result, result_lse = attend(
        Call._make((q, q_pe, ckv_cache, kpe_cache, *indices, out, lse, scale, given.causal, strategy, 0)), origin
    )
    return given.out.copy_(result) if converts else result, result_lse
