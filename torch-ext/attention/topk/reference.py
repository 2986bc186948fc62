"""Top-k attention in PyTorch ops, a few queries at a time: the CPU implementation, and `strategy="reference"`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .listing import Selection

CHUNK_ELEMENTS = 2**24

# Takes sequences (n, 1) and good keys (n, k), and returns their rows (n, k, Hkv, D).
Gather = Callable[[Tensor, Tensor], Tensor]


def chunks(q: Tensor, query_elements: int, most_elements: int = CHUNK_ELEMENTS) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the sequences and the numbers of some queries."""
    for flat in torch.arange(q.shape[0] * q.shape[1], device=q.device).split(
        max(most_elements // max(query_elements, 1), 1)
    ):
        yield flat // q.shape[1], flat % q.shape[1]


def chosen(selection: Selection, sequences: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Return these queries' indices, and which of them are valid."""
    indices = selection.indices[sequences, queries].long()
    valid = (indices >= 0) & (indices < selection.keys)
    if selection.lengths is not None:
        valid &= torch.arange(indices.shape[1], device=indices.device) < selection.lengths[sequences, None]
    return indices, valid


def attend(
    q: Tensor,
    sources: Sequence[tuple[Selection, Gather]],
    kv_heads: int,
    sinks: Tensor | None,
    scale: float,
    out: Tensor,
) -> tuple[Tensor, Tensor]:
    """A gathered row starts with its value and ends with its key. Return the lse without the sinks, and the maxima."""
    lse, maxima = (q.new_full(q.shape[:3], -math.inf, dtype=torch.float32) for _ in range(2))
    sources = [x for x in sources if x[0].keys and x[0].indices.shape[2]]
    out.zero_()
    width = sum(selection.indices.shape[2] for selection, _ in sources)
    for at in chunks(q, width * (q.shape[2] + kv_heads * (q.shape[3] + out.shape[3]))) if width and q.numel() else ():
        picks = [chosen(selection, *at) for selection, _ in sources]
        valid = torch.cat([own for _, own in picks], 1)
        rows = torch.cat(
            [gather(at[0][:, None], indices * own) for (_, gather), (indices, own) in zip(sources, picks)], 1
        )
        rows = rows.float().masked_fill_(~valid[..., None, None], 0).transpose(1, 2)
        with torch.autocast(q.device.type, enabled=False):
            scores = torch.unflatten(q[at].float(), 1, (kv_heads, -1)) @ rows[..., -q.shape[3] :].mT * scale
            scores.masked_fill_(~valid[:, None, None], -math.inf)
            own = (scores.softmax(3).masked_fill_(~valid[:, None, None], 0) @ rows[..., : out.shape[3]]).flatten(1, 2)
        lse[at], maxima[at] = scores.logsumexp(3).flatten(1), scores.amax(3).flatten(1)
        if sinks is not None:
            own *= (lse[at] - sinks).sigmoid().masked_fill_(lse[at] == -math.inf, 0)[..., None]
        out[at] = own.to(out.dtype)
    return lse, maxima
