"""Ragged calls in PyTorch ops, one sequence at a time: the CPU implementation, and `strategy="reference"`."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..exact.problem import Call as DenseCall
from ..exact.reference import Reference
from .problem import Append, Call, advances
from .spans import Span, places


def dense_call(call: Call, q: Tensor, k: Tensor, v: Tensor) -> DenseCall:
    options = (call.window_left, call.window_right, call.softcap or None, call.s_aux, call.return_lse, call.strategy)
    return DenseCall(q, k, v, call.softmax_scale, call.causal, None, *options, call.top_left, call.dropout_p, call.seed)


def attend_to_nothing(call: Call, out: Tensor, lse: Tensor | None) -> None:
    out.zero_()
    if lse is not None:
        lse.fill_(-math.inf) if call.s_aux is None else lse.copy_(call.s_aux[:, None])


def attend(call: Call, spans: list[Span], scale: float, out: Tensor, lse: Tensor | None) -> None:
    attend_to_nothing(call, out, lse)
    if call.cu_seqlens_q is not None:
        out, lse = out[None], None if lse is None else lse[None]
    q, k, v = (x if x.dim() == 4 else x[None] for x in call[:3])
    for index, span in enumerate(spans):
        if span.queries and span.keys:
            own = slice(None) if call.cu_seqlens_q is not None else slice(index, index + 1)
            rows, keys = (
                slice(span.queries.start, span.queries.stop),
                places(call, span.slot, span.keys if call.top_left else span.seen(call.window_left)),
            )
            slopes = call.alibi_slopes
            reference = Reference(slopes if slopes is None or slopes.dim() == 1 else slopes[index], index)
            dense = dense_call(call, q[own, rows], k[keys][None], v[keys][None])
            reference.run(dense, scale, out[own, rows], None if lse is None else lse[own, :, rows])


def append(call: Call, new: Append, spans: list[Span], turned_q: Tensor | None) -> None:
    if turned_q is not None:
        turned_q.copy_(call.q)
    for index, span in enumerate(spans):
        if span.empty:
            continue
        keys, k = range(span.keys.stop - call.appended, span.keys.stop), new.k[index]
        if turned_q is not None:
            k = _turn(k, new, slice(keys.start, keys.stop))
            turned_q[index] = _turn(call.q[index], new, slice(keys.start, keys.start + query_positions(call)))
        where = places(call, span.slot, keys)
        call.k[where], call.v[where] = k, new.v[index]


def query_positions(call: Call) -> int:
    return call.q.shape[1] if advances(call) else min(call.q.shape[1], 1)


def _turn(x: Tensor, new: Append, positions: slice) -> Tensor:
    """`x` is (S, H, D)."""
    assert new.rotary_cos is not None
    assert new.rotary_sin is not None
    cos, sin = (table[positions, None].float() for table in (new.rotary_cos, new.rotary_sin))
    pairs = cos.shape[2]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if new.rotary_interleaved
        else (slice(0, pairs), slice(pairs, 2 * pairs))
    )
    result = x.to(torch.float32, copy=True)
    a, b = result[..., first], result[..., second]
    result[..., first], result[..., second] = a * cos - b * sin, b * cos + a * sin
    return result.to(x.dtype)
