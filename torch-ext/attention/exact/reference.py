"""Blockwise attention in PyTorch ops: the CPU implementation, and `strategy="reference"`."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._operand import describe_fake
from .problem import Call

BLOCK_QUERIES = 256
BLOCK_KEYS = 512


@dataclass(frozen=True)
class Reference:
    slopes: Tensor | None = None  # of ALiBi: (H,) or (B, H)

    def run(self, call: Call, scale: float, out: Tensor, lse: Tensor | None) -> None:
        if out.numel() == 0:
            return
        with torch.autocast(out.device.type, enabled=False):
            for start in range(0, call.q.shape[1], BLOCK_QUERIES):
                stop = min(start + BLOCK_QUERIES, call.q.shape[1])
                block_out, block_lse = _attend(call, scale, self.slopes, start, stop)
                out[:, start:stop] = block_out.transpose(1, 2)
                if lse is not None:
                    lse[:, :, start:stop] = block_lse

    def steps(self) -> dict[str, str]:
        return {
            "kernel": "reference: PyTorch ops",
            "tiles": f"{BLOCK_QUERIES} queries, in steps of {BLOCK_KEYS} keys",
            "splits": "1",
            "copies": "one block at a time",
        }


def _attend(call: Call, scale: float, slopes: Tensor | None, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """Online softmax for queries `start:stop`; (B, H, rows, Dv) and (B, H, rows)."""
    sequences, _, heads, _ = call.q.shape
    _, keys, kv_heads, value_dim = call.v.shape
    rows = (sequences, heads, stop - start)
    # A group's query heads become more rows of their key head, so K and V are never repeated.
    grouped = (sequences, kv_heads, heads // kv_heads * (stop - start), -1)
    # A power of two goes into Q, where it rounds nothing and keeps the product of a finite score from overflowing.
    before = min(math.ldexp(0.5, math.frexp(scale)[1]), 1.0)
    after = scale / before
    q = (_heads_first(call.q, start, stop) * before).reshape(grouped)

    maximum = q.new_full(rows, -math.inf) if call.sinks is None else call.sinks.to(q.dtype)[:, None].expand(rows)
    total = (maximum - _finite(maximum)).exp()
    out = q.new_zeros((*rows, value_dim))

    # Query i sees keys i + lowest to i + highest.
    highest, lowest = call.problem(None, describe_fake).bounds()
    end = min(stop + highest, keys)
    for first in range(max(start + lowest, 0), end, BLOCK_KEYS):
        last = min(first + BLOCK_KEYS, end)
        scores = (q @ _heads_first(call.k, first, last).mT).view(*rows, -1)
        if after != 1.0:
            scores *= after
        if call.softcap is not None:
            scores.div_(call.softcap).tanh_().mul_(call.softcap)
        if call.mask is not None:
            _apply_mask(scores, call.mask[(None,) * (4 - call.mask.dim())], start, first)
        at_edge = first < stop - 1 + lowest or last - 1 > start + highest
        if at_edge or slopes is not None:
            distance = torch.arange(first, last, device=q.device) - torch.arange(start, stop, device=q.device)[:, None]
        if slopes is not None:
            scores -= slopes.to(q.dtype)[..., None, None] * (distance - (keys - call.q.shape[1])).abs()
        if at_edge:
            scores.masked_fill_((distance < lowest) | (distance > highest), -math.inf)

        previous, maximum = maximum, torch.maximum(maximum, scores.amax(-1))
        origin = _finite(maximum)
        weights = scores.sub_(origin[..., None]).exp_()
        decay = (previous - origin).exp()
        total = total * decay + weights.sum(-1)
        out = out * decay[..., None] + (weights.view(grouped) @ _heads_first(call.v, first, last)).view_as(out)
    return (out / total[..., None]).masked_fill_((total == 0)[..., None], 0), maximum + total.log()


def _heads_first(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Contiguous, so that the products round alike whatever the input's strides."""
    return tensor[:, start:stop].transpose(1, 2).contiguous().to(_working_dtype(tensor))


def _working_dtype(tensor: Tensor) -> torch.dtype:
    """Wider than the input, so that neither the order of a sum nor torch's TF32 setting shows in the result."""
    return torch.float64 if tensor.dtype == torch.float32 and (tensor.is_cpu or tensor.is_cuda) else torch.float32


def _finite(maximum: Tensor) -> Tensor:
    """A row that has seen no key has maximum -inf, which cannot be subtracted from itself."""
    return maximum.masked_fill(maximum == -math.inf, 0)


def _apply_mask(scores: Tensor, mask: Tensor, first_query: int, first_key: int) -> None:
    for dim, first in ((2, first_query), (3, first_key)):
        if mask.shape[dim] != 1:
            mask = mask.narrow(dim, first, scores.shape[dim])
    if mask.dtype == torch.bool:
        scores.masked_fill_(~mask, -math.inf)
    else:
        scores += mask.to(scores.dtype)
