"""Ragged calls in PyTorch ops, one sequence at a time: the CPU implementation, and `strategy="reference"`."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import reference
from ..call import E4M3, Call
from ..fp8 import dequantized, descale_of, quantized
from .spans import as_slice, first_positions, places, query_positions, read_spans


def attend(call: Call, out: Tensor, lse: Tensor | None) -> None:
    spans = read_spans(call)
    reference.attend_to_nothing(call.sinks, out, lse)
    if call.varlen:
        out, lse = out[None], None if lse is None else lse[None]
    q, k, v = (x if x.dim() == 4 else x[None] for x in call[:3])
    for index, whole in enumerate(spans):
        for span in whole.chunks(call.attention_chunk) if call.heads else ():
            own, rows = slice(None) if call.varlen else slice(index, index + 1), as_slice(span.queries)
            keys = places(call, span.slot, span.keys if call.top_left else span.seen(call.window_left))
            inputs = [q[own, rows], k[keys][None], v[keys][None]]
            if call.is_fp8:
                inputs = [dequantized(x, descale_of(call, descale, index)) for x, descale in zip(inputs, call.descales)]
            dense = reference.one_sequence(call, index, *inputs)
            reference.attend(dense, out[own, rows], None if lse is None else lse[own, :, rows], index)


def append(call: Call, new_k: Tensor, new_v: Tensor, rotated_q: Tensor | None) -> None:
    spans = read_spans(call)
    if rotated_q is not None:
        rotated_q.copy_(call.q)
    for index, (span, first) in enumerate(zip(spans, first_positions(call, spans))):
        if span.empty:
            continue
        k, v = (x[index] if call.cu_seqlens_k_new is None else x[as_slice(span.new_rows)] for x in (new_k, new_v))
        k, v = (k.float(), v.float()) if call.is_fp8 else (k, v)
        if rotated_q is not None:
            q = rotated_q[as_slice(span.queries)] if call.varlen else rotated_q[index]
            q.copy_(_apply_rotary(q, call, slice(first, first + query_positions(call, span))))
            k = _apply_rotary(k, call, slice(first, first + len(k)))
        where = places(call, span.slot, span.appended)
        for cache, new, given, descale in ((call.k, k, new_k, call.k_descale), (call.v, v, new_v, call.v_descale)):
            divisor = None if given.dtype == E4M3 else descale_of(call, descale, index)
            cache[where] = quantized(new, divisor) if call.is_fp8 else new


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
