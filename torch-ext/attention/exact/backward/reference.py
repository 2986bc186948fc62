"""Blockwise gradients in PyTorch ops: for the CPU, and for `strategy="reference"`."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..call import Call
from ..masks.reference import part_of
from ..ragged.spans import as_slice, read_spans
from ..reference import RowBlock, finite, one_sequence, row_blocks, working_dtype
from .call import BackwardCall, Gradients


def differentiate(backward: BackwardCall, grads: Gradients) -> None:
    call, dtype = backward.forward, working_dtype(backward.forward)
    sums = Gradients(*(x if x is None else x.new_zeros(x.shape, dtype=dtype) for x in grads))
    # With offsets, all sequences lie in a batch of one.
    q, k, v, grad_q, grad_k, grad_v, grad_out, grad_lse, out, lse = (
        x[None] if call.varlen and x is not None else x for x in (*call[:3], *sums[:3], *backward[:4])
    )
    with torch.autocast(q.device.type, enabled=False):
        for index, own, batch, rows, keys in _sequences(call, q, k, v) if q.numel() else ():
            own_sums = Gradients(grad_q[batch, rows], grad_k[batch, keys], grad_v[batch, keys], *sums[3:])
            own_grad_lse = None if grad_lse is None else grad_lse[batch, :, rows]
            for block in row_blocks(own, index):
                # The given output and lse are rounded, so they are computed again where they can be.
                given = (out[batch, rows], lse[batch, :, rows])
                forward = _given_results(block, *given) if backward.partial else block.attend()
                _add_block(block, forward, block.heads_first(grad_out[batch, rows], block.rows), own_grad_lse, own_sums)
    grad_q.mul_(call.resolved_scale())
    for grad, own_sum in zip(grads, sums):
        if grad is not None:
            grad.copy_(own_sum)


def _sequences(call: Call, q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[int, Call, slice, slice, slice]]:
    """Yield each sequence's or chunk's number, dense call, place in the batch, queries and keys."""
    if not call.varlen and not call.has_pieces:
        yield 0, call, slice(None), slice(None), slice(None)
        return
    ends = [0] * len(q)
    for index, whole in enumerate(read_spans(call)):
        place = 0 if call.varlen else index
        batch = slice(place, place + 1)
        for span in whole.chunks(call.attention_chunk):
            rows, keys = as_slice(span.queries), as_slice(span.keys)
            yield _without_keys(call, q, k, v, batch, slice(ends[place], rows.start))
            yield index, one_sequence(call, index, q[batch, rows], k[batch, keys], v[batch, keys]), batch, rows, keys
            ends[place] = rows.stop
    for place, end in enumerate(ends):
        yield _without_keys(call, q, k, v, slice(place, place + 1), slice(end, None))


def _without_keys(
    call: Call, q: Tensor, k: Tensor, v: Tensor, batch: slice, rows: slice
) -> tuple[int, Call, slice, slice, slice]:
    """Such queries still see the sinks."""
    return 0, call.with_inputs(q[batch, rows], k[batch, :0], v[batch, :0]), batch, rows, slice(0)


def _given_results(block: RowBlock, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    own_lse = lse[:, :, block.rows].to(block.q)
    return block.heads_first(out, block.rows), own_lse, (own_lse != -torch.inf).to(own_lse)


def _add_block(
    block: RowBlock, forward: tuple[Tensor, ...], grad_out: Tensor, grad_lse: Tensor | None, sums: Gradients
) -> None:
    """Q's sums lack the scale."""
    call, (out, row_max, row_sum) = block.call, forward
    delta = (out * grad_out).sum(-1) - (0 if grad_lse is None else grad_lse[:, :, block.rows])
    origin, delta, factor = (
        finite(row_max),
        delta.masked_fill_(row_sum == 0, 0),
        (1 / row_sum).masked_fill_(row_sum == 0, 0),
    )
    if sums.sinks is not None and call.sinks is not None:
        sums.sinks.sub_(((call.sinks.to(origin)[:, None] - origin).exp() * factor * delta).sum((0, 2)))
    for keys, scores, bent in block.scores():
        weights = scores.sub_(origin[..., None]).exp_().mul_(factor[..., None])
        dropout = block.dropout(keys)
        grads = (
            block.times(grad_out, block.heads_first(call.v, keys).mT).mul_(dropout).sub_(delta[..., None]).mul_(weights)
        )
        if sums.mask is not None:
            part = part_of(sums.mask, block.rows, keys)
            part += grads.sum_to_size(part.shape)
        if bent is not None:
            grads *= 1 - bent * bent
        sums.q[:, block.rows] += block.times(grads, block.heads_first(call.k, keys)).transpose(1, 2)
        sums.k[:, keys] += (block.grouped(grads).mT @ block.grouped(block.q)).transpose(1, 2) * block.remaining_scale
        sums.v[:, keys] += (block.grouped(weights.mul_(dropout)).mT @ block.grouped(grad_out)).transpose(1, 2)
