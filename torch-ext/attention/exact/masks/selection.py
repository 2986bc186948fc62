"""Choosing which blocks of scores are worth computing."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...runtime.checks import check_shapes, check_tensor
from ...runtime.tiling import ceil_div
from ..checks import DTYPES, MAX_HEAD_DIM


def selection_shape(q: Tensor, k: Tensor, sizes: list[int], keep: float | None, mass: float | None) -> tuple[int, ...]:
    """Raise on bad input. Sizes may be symbolic."""
    for name, x in zip("QK", (q, k)):
        check_tensor(name, x, DTYPES if x is q else (q.dtype,), q, like="Q" * (x is not q))
        if x.dim() != 4:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be (B, S, H, D)")
    check_shapes(q.shape, k.shape, k.shape, MAX_HEAD_DIM, "QKK")
    if len(sizes) != 2 or sizes[0] < 1 or sizes[1] < 1:
        raise ValueError(f"block_size is {tuple(sizes)}; it must be two positive integers")
    if (keep is None) == (mass is None):
        raise ValueError("exactly one of keep and mass must be set")
    for name, share in (("keep", keep), ("mass", mass)):
        if share is not None and not 0 < share <= 1:
            raise ValueError(f"{name} is {share}; it must be above 0, and at most 1")
    return q.shape[0], q.shape[2], ceil_div(q.shape[1], sizes[0]), ceil_div(k.shape[1], sizes[1])


def select(q: Tensor, k: Tensor, sizes: list[int], keep: float | None, mass: float | None) -> Tensor:
    shape = selection_shape(q, k, sizes, keep, mass)
    if 0 in shape or 1 in (keep, mass):
        return q.new_ones(shape, dtype=torch.bool)
    queries, keys = _block_means(q, sizes[0]), _block_means(k, sizes[1])
    with torch.autocast(q.device.type, enabled=False):
        scores = (queries.reshape(*keys.shape[:2], -1, q.shape[3]) @ keys.mT).view(shape) * q.shape[3] ** -0.5
    # NaN sorts first, so its block is kept and the fault shows in the output.
    scores, order = scores.sort(dim=3, descending=True, stable=True)
    if mass is None:
        assert keep is not None
        # The slack keeps 0.3 of 10 blocks from being 4.
        kept = torch.arange(shape[3], device=q.device) < max(math.ceil(keep * shape[3] - 1e-9), 1)
    else:
        weights = scores.softmax(3)
        kept = ~(weights.cumsum(3) - weights >= mass)
    return q.new_empty(shape, dtype=torch.bool).scatter_(3, order, kept.expand(shape))


def _block_means(rows: Tensor, size: int) -> Tensor:
    """Return float32 (B, H, blocks, D). The last block may be short."""
    count, rest = divmod(rows.shape[1], size)
    means = [rows[:, : count * size].unflatten(1, (count, size)).mean(2, dtype=torch.float32)]
    if rest:
        means.append(rows[:, count * size :].mean(1, keepdim=True, dtype=torch.float32))
    return torch.cat(means, 1).transpose(1, 2)
