"""Ragged calls in PyTorch ops, one sequence at a time: the CPU implementation, and `strategy="reference"`."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import reference
from ..call import Call
from .spans import places, query_positions, read_spans


def attend(call: Call, out: Tensor, lse: Tensor | None) -> None:
    spans = read_spans(call)
    reference.attend_to_nothing(call.sinks, out, lse)
    if call.varlen:
        out, lse = out[None], None if lse is None else lse[None]
    q, k, v = (x if x.dim() == 4 else x[None] for x in call[:3])
    for index, span in enumerate(spans):
        if span.queries and span.keys:
            own = slice(None) if call.varlen else slice(index, index + 1)
            rows = slice(span.queries.start, span.queries.stop)
            keys = places(call, span.slot, span.keys if call.top_left else span.seen(call.window_left))
            dense = reference.one_sequence(call, index, q[own, rows], k[keys][None], v[keys][None])
            reference.attend(dense, out[own, rows], None if lse is None else lse[own, :, rows], index)


def append(call: Call, new_k: Tensor, new_v: Tensor, rotated_q: Tensor | None) -> None:
    spans = read_spans(call)
    if rotated_q is not None:
        rotated_q.copy_(call.q)
    for index, span in enumerate(spans):
        if span.empty:
            continue
        keys, k = range(span.keys.stop - call.appended, span.keys.stop), new_k[index]
        if rotated_q is not None:
            k = _apply_rotary(k, call, slice(keys.start, keys.stop))
            rotated_q[index] = _apply_rotary(call.q[index], call, slice(keys.start, keys.start + query_positions(call)))
        where = places(call, span.slot, keys)
        call.k[where], call.v[where] = k, new_v[index]


def _apply_rotary(x: Tensor, call: Call, positions: slice) -> Tensor:
    return rotated(x, call.rotary_cos[positions], call.rotary_sin[positions], call.rotary_interleaved)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`x` is (S, H, D), and the tables have a row for each of its own."""
    cos, sin = cos[:, None].float(), sin[:, None].float()
    pairs = cos.shape[2]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(0, pairs), slice(pairs, 2 * pairs))
    )
    result = x.to(torch.float32, copy=True)
    a, b = result[..., first], result[..., second]
    result[..., first], result[..., second] = a * cos - b * sin, b * cos + a * sin
    return result.to(x.dtype)
