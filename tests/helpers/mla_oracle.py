"""Paged batches, and plain MLA on them."""

import itertools
import math

import torch
from oracle import assert_matches, poisoned_memory, randn


def make_batch(device, q_lens, kv_lens, heads=16, page_size=1, dtype=torch.bfloat16, spare_pages=3):
    """`mla_paged_prefill`'s arguments. Pages are shuffled, and every slot that no request owns holds NaN."""
    counts = [math.ceil(keys / page_size) for keys in kv_lens]
    indices = torch.randperm(sum(counts) + spare_pages)[: sum(counts)]
    owned = torch.zeros(sum(counts) + spare_pages, page_size, dtype=torch.bool)
    for pages, keys in zip(indices.split(counts), kv_lens):
        owned[pages] = torch.arange(len(pages) * page_size).view(-1, page_size) < keys
    cache = randn(device, *owned.shape, 576, dtype=dtype).masked_fill_(~owned.to(device)[..., None], math.nan)
    q = randn(device, sum(q_lens), heads, 576, dtype=dtype)
    integers = {
        "qo_indptr": [0, *itertools.accumulate(q_lens)],
        "kv_indptr": [0, *itertools.accumulate(counts)],
        "kv_indices": indices,
        "kv_lens": kv_lens,
    }
    floats = {
        "q_nope": q[..., :512],
        "q_pe": q[..., 512:],
        "ckv_cache": cache[..., :512],
        "kpe_cache": cache[..., 512:],
    }
    return floats | {name: torch.as_tensor(x, dtype=torch.int32).to(device) for name, x in integers.items()}


def for_decode(batch):
    return {name: x for name, x in batch.items() if name != "qo_indptr"}


def assert_right(out, lse, batch, sm_scale=None, causal=True):
    q = torch.cat([batch["q_nope"], batch["q_pe"]], 2)
    assert (out.shape, lse.shape) == (batch["q_nope"].shape, q.shape[:2])
    spans = (itertools.pairwise(batch[name].tolist()) for name in ("qo_indptr", "kv_indptr"))
    for rows, pages, keys in zip(*spans, batch["kv_lens"].tolist()):
        rows, pages = slice(*rows), batch["kv_indices"][slice(*pages)]
        if keys == 0:
            assert not out[rows].any()
            assert (lse[rows] == -math.inf).all()
        elif rows.start < rows.stop:
            k = torch.cat([batch["ckv_cache"][pages], batch["kpe_cache"][pages]], 2).flatten(0, 1)[None, :keys, None]
            # Heads become rows, so that the keys are not repeated for each.
            tokens, heads = q[rows].shape[:2]
            ends = torch.arange(keys - tokens + 1, keys + 1, device=q.device).repeat_interleave(heads)
            mask = torch.arange(keys, device=q.device) < ends[:, None] if causal else None
            result, queries = (x[rows].flatten(0, 1)[None, :, None] for x in (out, q))
            scale = 192**-0.5 if sm_scale is None else sm_scale
            assert_matches(
                result, lse[rows].flatten()[None, None] * math.log(2), queries, k, k[..., :512], scale=scale, mask=mask
            )


def check(lib, batch, strategy, **options):
    with poisoned_memory():
        out, lse = lib.mla_paged_prefill(**batch, **options, strategy=strategy)
    assert_right(out, lse, batch, **options)
    return out, lse
