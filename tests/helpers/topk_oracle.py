"""Plain top-k attention, and FlashMLA's cache formats spelled out byte by byte."""

import math

import pytest
import torch
from fp8_oracle import E4M3
from oracle import plain_attention

# A device and a strategy.
PLACES = pytest.mark.parametrize(
    ("device", "strategy"),
    [("cpu", "auto"), *(pytest.param("cuda", x, marks=pytest.mark.gpu) for x in ("sm90", "sm80"))],
)


def plain_topk(q, k, v, indices, sinks=None, scale=None):
    """Each query becomes a sequence with its own keys."""
    valid = (indices >= 0) & (indices < k.shape[1])
    at = torch.arange(len(q), device=q.device)[:, None, None], indices * valid
    k, v = (x[at].masked_fill(~valid[..., None, None], 0).flatten(0, 1) for x in (k, v))
    out, lse = plain_attention(
        q.flatten(0, 1)[:, None], k, v, scale, mask=valid.flatten(0, 1)[:, None, None], sinks=sinks
    )
    return out.view(*q.shape[:3], -1), lse.view(q.shape[:3]).mT


def draw_indices(device, batch, queries, count, keys, dtype=torch.int32):
    """They repeat, never name key 0, and are invalid in many ways. The first query has none that is valid."""
    indices = torch.randint(1, keys, (batch, queries, count))
    limits = torch.iinfo(dtype)
    invalid = torch.tensor([-1, -77, keys, limits.max, limits.min, 2**32 + 1 if dtype == torch.int64 else -2])
    indices = indices.where(
        torch.rand(indices.shape) > torch.rand(batch, queries, 1) / 2, invalid[indices % len(invalid)]
    )
    indices[0, 0] = -1
    return indices.to(device, dtype)


def spoil_first_key(*tensors):
    for x in tensors:
        x[:, 0] = math.nan


def draw_records(device, pages, page_size, channels):
    """Return a cache whose pages are spaced apart, and its rows' values. Row 0 is all NaN."""
    rows, group, narrow = pages * page_size, *((128, 512) if channels == 576 else (64, 448))
    values, rope = (torch.randn(rows, narrow) * 40).to(E4M3), torch.randn(rows, 64).bfloat16()
    exponents = torch.randint(120, 124, (rows, 8), dtype=torch.uint8)
    scales = 2.0 ** (exponents[:, : narrow // group].float() - 127)
    if channels == 576:
        scales *= 1 + torch.rand_like(scales) / 2
        runs = [torch.cat([x.view(torch.uint8) for x in (values, scales, rope)], 1)]
    else:
        runs = [torch.cat([x.view(torch.uint8) for x in (values, rope)], 1), exponents]
    for run in runs:
        run[0] = 255
    stored = torch.cat([x.view(pages, -1) for x in runs], 1).to(device)
    spaced = torch.nn.functional.pad(stored, (0, -stored.shape[1] % 576), value=255)[:, : stored.shape[1]]
    exact = torch.cat([(values.float() * scales.bfloat16().repeat_interleave(group, 1)).bfloat16(), rope], 1)
    return spaced.view(pages, page_size, 1, -1), exact.to(device)
