"""Paged MLA with other latent sizes, sinks and an FP8 cache."""

import math
import random

import pytest
import torch
from fp8_oracle import E4M3
from mla_oracle import assert_right, make_batch
from oracle import assert_matches, poisoned_memory, randn
from topk_oracle import PLACES

pytestmark = [pytest.mark.edge, PLACES]
SIZES = [(512, 64), (512, 0), (512, 32), (256, 64), (256, 32), (128, 32)]


@pytest.mark.seeds(36)
def test_random_batches(lib, device, strategy, seed):
    rng = random.Random(seed)
    (latent, rope), fp8, dtype = SIZES[seed % 6], seed // 6 % 2, (torch.bfloat16, torch.float16)[seed // 12 % 2]
    q_lens, kv_lens = rng.choice([([1, 1], [70, 1300]), ([9, 2, 1], [200, 1, 64]), ([1], [100])])
    heads = rng.choice([3, 16, 20] if seed < 24 else [66, 128])
    batch = make_batch(device, q_lens, kv_lens, heads, rng.choice([1, 24, 64]), dtype)
    for name, columns in zip(("q_nope", "q_pe", "ckv_cache", "kpe_cache"), (latent, rope) * 2):
        batch[name] = batch[name][..., :columns]
    caches = [batch["ckv_cache"], batch["kpe_cache"]]
    if fp8:
        for index, (name, descale) in enumerate((("ckv", 0.25), ("kpe", 0.5))):
            batch[f"{name}_cache"] = stored = (caches[index] / descale).to(E4M3)
            batch[f"{name}_descale"], caches[index] = torch.tensor(descale, device=device), stored.to(dtype) * descale
    sinks = rng.choice([None, randn(device, heads) * 3]) if seed % 6 else randn(device, heads) * 3
    with poisoned_memory():
        out, lse = lib.mla_paged_prefill(**batch, sinks=sinks, strategy=strategy)
    q, cache = torch.cat([batch["q_nope"], batch["q_pe"]], 2), torch.cat(caches, 2)
    tables = batch["kv_indices"].split(batch["kv_indptr"].diff().tolist())
    for own_out, own_lse, own_q, pages, keys in zip(*(x.split(q_lens) for x in (out, lse, q)), tables, kv_lens):
        k = cache[pages].flatten(0, 1)[None, :keys, None]
        options = {"scale": 192**-0.5, "causal": True, "sinks": sinks}
        assert_matches(own_out[None], own_lse.T[None] * math.log(2), own_q[None], k, k[..., :latent], **options)


@pytest.mark.parametrize("entry", [5, 40])
def test_many_heads_on_an_fp8_cache_with_a_bad_page(lib, device, strategy, entry):
    """On Hopper two blocks share each work, and only one of them reads that entry."""
    q_lens, kv_lens = ([90, 1, 1, 150], [700, 3000, 70, 150]) if device == "cuda" else ([2, 1, 1], [9, 9, 70])
    batch = make_batch(device, q_lens, kv_lens, heads=96)
    stored = {name: batch[name].to(E4M3) for name in ("ckv_cache", "kpe_cache")}
    expected = lib.mla_paged_prefill(**batch | stored, strategy=strategy)
    assert_right(*expected, batch | {name: x.bfloat16() for name, x in stored.items()})
    if device == "cuda":
        batch["kv_indices"][batch["kv_indptr"][2] + entry] = -1
        out, _ = lib.mla_paged_prefill(**batch | stored, strategy=strategy)
        assert out[91].isnan().all()
        out[91] = expected[0][91]
        assert torch.equal(out, expected[0])
