"""Blockwise attention in PyTorch ops: the CPU implementation, and `strategy="reference"`."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .call import Call
from .dropout import keep_scale, kept
from .masks.reference import key_runs, read_part

BLOCK_QUERIES = 256
BLOCK_KEYS = 512


def attend(call: Call, out: Tensor, lse: Tensor | None, first_sequence: int = 0) -> None:
    """The call is dense. Dropout knows its first sequence by the number `first_sequence`."""
    if out.numel() == 0:
        return
    with torch.autocast(out.device.type, enabled=False):
        for block in row_blocks(call, first_sequence):
            block_out, row_max, row_sum = block.attend()
            out[:, block.rows] = block_out.transpose(1, 2)
            if lse is not None:
                lse[:, :, block.rows] = row_max + row_sum.log()


def attend_to_nothing(sinks: Tensor | None, out: Tensor, lse: Tensor | None) -> None:
    out.zero_()
    if lse is not None:
        lse.fill_(-math.inf) if sinks is None else lse.copy_(sinks[:, None])


def one_sequence(call: Call, index: int, q: Tensor, k: Tensor, v: Tensor) -> Call:
    """Make a dense call of one sequence of a ragged one."""
    slopes = call.alibi_slopes
    return call._replace(q=q, k=k, v=v, alibi_slopes=slopes if slopes is None or slopes.dim() == 1 else slopes[index])


def row_blocks(call: Call, first_sequence: int) -> Iterator[RowBlock]:
    for start in range(0, call.queries, BLOCK_QUERIES):
        yield RowBlock(call, first_sequence, slice(start, min(start + BLOCK_QUERIES, call.queries)))


class RowBlock:
    """Holds some queries of all sequences and heads. Its tensors are (B, H, rows, ...)."""

    def __init__(self, call: Call, first_sequence: int, rows: slice) -> None:
        self.call, self.slopes, self.first_sequence, self.rows = call, call.alibi_slopes, first_sequence, rows
        scale = call.resolved_scale()
        # A power of two goes into Q, where it rounds nothing and keeps the product of a finite score from overflowing.
        before = min(math.ldexp(0.5, math.frexp(scale)[1]), 1.0)
        self.q, self.remaining_scale = self.heads_first(call.q, rows) * before, scale / before

    def heads_first(self, tensor: Tensor, rows: slice) -> Tensor:
        """The result is contiguous, so that the products round alike whatever the input's strides."""
        return tensor[:, rows].transpose(1, 2).contiguous().to(working_dtype(self.call))

    def grouped(self, tensor: Tensor) -> Tensor:
        """A group's query heads become more rows of their key head, so K and V are never repeated."""
        return tensor.reshape(len(tensor), self.call.k.shape[2], -1, tensor.shape[3])

    def times(self, tensor: Tensor, by_key_head: Tensor) -> Tensor:
        return (self.grouped(tensor) @ by_key_head).view(*tensor.shape[:3], -1)

    def attend(self) -> tuple[Tensor, Tensor, Tensor]:
        """Run the online softmax. Return the output, the largest score, and the sum of the weights relative to that."""
        call, q, shape = self.call, self.q, self.q.shape[:3]
        row_max = q.new_full(shape, -math.inf) if call.sinks is None else call.sinks.to(q.dtype)[:, None].expand(shape)
        row_sum = (row_max - finite(row_max)).exp()
        out = q.new_zeros((*shape, call.v.shape[3]))
        for keys, scores, _ in self.scores():
            previous, row_max = row_max, torch.maximum(row_max, scores.amax(-1))
            origin = finite(row_max)
            weights = scores.sub_(origin[..., None]).exp_()
            decay = (previous - origin).exp()
            row_sum = row_sum * decay + weights.sum(-1)
            out = out * decay[..., None] + self.times(weights.mul_(self.dropout(keys)), self.heads_first(call.v, keys))
        return (out / row_sum[..., None]).masked_fill_((row_sum == 0)[..., None], 0), row_max, row_sum

    def scores(self) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
        """Yield each block of keys that may be seen, its scores, and with a softcap their tanh."""
        call, device, start, stop = self.call, self.q.device, self.rows.start, self.rows.stop
        # Query i sees keys i + lowest to i + highest.
        highest, lowest = call.bounds()
        end = min(stop + highest, call.k.shape[1])
        for keys in key_runs(call, self.rows, max(start + lowest, 0), end, BLOCK_KEYS):
            first, bent = keys.start, None
            scores = self.times(self.q, self.heads_first(call.k, keys).mT)
            if self.remaining_scale != 1.0:
                scores *= self.remaining_scale
            if call.softcap is not None:
                bent = scores.div_(call.softcap).tanh_()
                scores = bent * call.softcap
            if call.has_mask:
                mask = read_part(call, self.rows, keys)
                scores.masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else scores.add_(mask.to(scores))
            at_edge = first < stop - 1 + lowest or keys.stop - 1 > start + highest
            if at_edge or self.slopes is not None:
                ahead = (
                    torch.arange(first, keys.stop, device=device) - torch.arange(start, stop, device=device)[:, None]
                )
            if self.slopes is not None:
                distance = (ahead - (call.k.shape[1] - call.q.shape[1])).abs()
                scores -= self.slopes.to(scores)[..., None, None] * distance
            if at_edge:
                scores.masked_fill_((ahead < lowest) | (ahead > highest), -math.inf)
            yield keys, scores, bent

    def dropout(self, keys: slice) -> Tensor | float:
        """Return what the weights are multiplied by."""
        call, (count, heads, *_) = self.call, self.q.shape
        if call.seed is None:
            return 1.0
        middle, sequences = call.k.shape[1] - call.q.shape[1], range(self.first_sequence, self.first_sequence + count)
        places = (range(self.rows.start, self.rows.stop), range(keys.start - middle, keys.stop - middle))
        return kept(call.dropout_p, call.seed, sequences, heads, *places).to(self.q.dtype) * keep_scale(call.dropout_p)


def working_dtype(call: Call) -> torch.dtype:
    """It is wider than the input, so that neither the order of a sum, torch's TF32 setting nor a mask's level shows."""
    is_wide = call.q.dtype == torch.float32 or call.has_mask_values
    return torch.float64 if is_wide and (call.q.is_cpu or call.q.is_cuda) else torch.float32


def finite(row_max: Tensor) -> Tensor:
    """A row that has seen no key has a maximum of -inf, which cannot be subtracted from itself."""
    return row_max.masked_fill(row_max == -math.inf, 0)
