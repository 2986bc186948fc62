"""`flash_attn_with_kvcache`."""

import math
import random

import pytest
import torch
from oracle import in_random_layout, randn
from ragged_oracle import padded, paged, random_options, turned

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def same(first, second):
    return torch.allclose(first, second, 0, 0, equal_nan=True)


@pytest.mark.edge
@pytest.mark.parametrize("page_size", [None, 1, 4, 13, 16, 256])
@pytest.mark.parametrize("queries", [1, 20, 140])
def test_garbage_in_the_cache_does_not_matter(flash, page_size, queries):
    flash.check_kvcache(*flash.sequences([(queries, keys) for keys in (13, 700, 0, 256)]), page_size, causal=True)


@pytest.mark.edge
@pytest.mark.seeds(24)
def test_random_calls(flash, seed):
    rng = random.Random(seed)
    queries, batch = rng.choice([1, 1, 2, 5, 30, 70]), rng.randint(1, 4)
    lengths = [(queries, int(2 ** rng.uniform(0, 10))) for _ in range(batch)]
    kv_heads, group, dim = rng.choice([1, 2]), rng.choice([1, 4, 7, 40]), rng.choice([12, 64, 80, 128, 200, 256])
    group = min(group, 7) if queries > 5 else group
    inputs = flash.sequences(lengths, kv_heads * group, kv_heads, dim, rng.choice([dim, 72]), rng.choice(DTYPES))
    options = random_options(rng, flash.device, batch, kv_heads * group)
    flash.check_kvcache(*inputs, rng.choice([None, 5, 16, 48]), rng.choice([0, 0, 1, 2, 50]), **options)


@pytest.mark.edge
@pytest.mark.parametrize("queries", [1, 130])
def test_slots_and_left_padding(flash, queries):
    qs, ks, vs = flash.sequences([(queries, 300), (queries, 5), (queries, 0)])
    pads, order = [7, 131, 2], [2, 0, 1]
    k, v = (padded(x, starts=pads)[[1, 2, 0, 0]] for x in (ks, vs))
    indices = {"cache_seqlens": [307, 136, 2], "cache_leftpad": pads, "cache_batch_idx": order}
    result = flash.kvcache(torch.stack(qs), k, v, causal=True, **{name: flash.ints(x) for name, x in indices.items()})
    flash.assert_right(result, qs, ks, vs, causal=True)


def test_one_length_for_all_or_none(flash):
    qs, ks, vs = flash.sequences([(3, 200)] * 2)
    flash.assert_right(flash.kvcache(torch.stack(qs), padded(ks), padded(vs), cache_seqlens=200), qs, ks, vs)
    flash.assert_right(flash.kvcache(torch.stack(qs), padded(ks, 0), padded(vs, 0)), qs, ks, vs)
    flash.assert_right(flash.kvcache(qs[0][None], padded(ks, 0), padded(vs, 0)), qs[:1], ks[:1], vs[:1])


@pytest.mark.edge
@pytest.mark.seeds(16)
def test_appends_in_place_and_turns(flash, seed):
    rng = random.Random(seed)
    new, dtype, dim, page_size = rng.choice([1, 3, 40]), rng.choice(DTYPES), rng.choice([64, 36]), rng.choice([None, 6])
    queries, pairs, interleaved = rng.choice([new, 2]), rng.choice([0, 5, dim // 2]), rng.random() < 0.5
    options = rng.choice([{}, {"causal": True}, {"window_size": (30, -1)}])
    olds = [50, 0, 17]
    qs, ks, vs = flash.sequences([(queries, old + new) for old in olds], 18, 9, dim, 24, dtype)
    angles = torch.rand(100, pairs, device=flash.device) * 6
    cos, sin = (x.to([dtype, torch.float32][seed % 2]) for x in (angles.cos(), angles.sin()))

    def caches(ks, vs):
        return paged(ks, vs, page_size) if page_size else (padded(ks), padded(vs), None)

    before = [[torch.cat([x[:old], x[old:] * math.nan]) for x, old in zip(part, olds)] for part in (ks, vs)]
    k_cache, v_cache, table = caches(*before)
    k_cache, v_cache = in_random_layout(rng, k_cache), in_random_layout(rng, v_cache)
    q, k, v = (in_random_layout(rng, torch.stack(x)) for x in (qs, *([x[-new:] for x in part] for part in (ks, vs))))
    rotary = {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved} if pairs else {}
    lengths, given = flash.ints(olds), (q.clone(), k.clone())
    result = flash.kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths, block_table=table, **rotary, **options)
    assert (lengths.tolist(), same(q, given[0]), same(k, given[1])) == (olds, True, True)

    for index, old in enumerate(olds):
        ks[index][old:] = turned(ks[index][old:], cos, sin, old + torch.arange(new), interleaved)
        qs[index] = turned(qs[index], cos, sin, old + torch.arange(queries) * bool(options), interleaved).to(dtype)
    wanted_k, wanted_v, _ = caches(ks, vs)
    torch.testing.assert_close(k_cache, wanted_k, equal_nan=True)
    assert same(v_cache, wanted_v)
    # A turned value may round either way, which moves a score by more than the kernels' own error.
    out, lse = flash.kvcache_of(qs, ks, vs, page_size, **options)
    tolerance = 8 * torch.finfo(dtype).eps if pairs else 0
    torch.testing.assert_close(result, (out, lse), rtol=tolerance, atol=tolerance)
    flash.assert_right((out, lse), qs, ks, vs, **options)


@pytest.mark.edge
def test_appends_after_left_padding_in_the_chosen_slot(flash):
    qs, ks, vs = flash.sequences([(1, 20)])
    k_cache, v_cache = (padded([x[0][:0], x[0][:-1]], starts=[0, 4]) for x in (ks, vs))
    indices = {"cache_seqlens": 23, "cache_leftpad": flash.ints([4]), "cache_batch_idx": flash.ints([1])}
    result = flash.kvcache(qs[0][None], k_cache, v_cache, ks[0][None, -1:], vs[0][None, -1:], **indices)
    flash.assert_right(result, qs, ks, vs)
    assert same(k_cache, padded([ks[0][:0], ks[0]], 4, [0, 4]))


def test_the_new_keys_may_lie_in_the_cache(flash):
    (q,), (k,), (v,) = flash.sequences([(1, 12)])
    wanted = torch.cat([k[:4], k[:8]])
    flash.kvcache(q[None], k[None], v[None], k[None, :8], v[None, :8], cache_seqlens=4)
    assert torch.equal(k, wanted)


@pytest.mark.edge
@pytest.mark.parametrize("page_size", [None, 8])
def test_an_empty_slot_is_left_alone(flash, page_size):
    qs, ks, vs = flash.sequences([(1, 0), (1, 200)])
    k_cache, v_cache, table = paged(ks, vs, page_size) if page_size else (padded(ks), padded(vs), None)
    before, (k, v) = k_cache.clone(), (x[1][-1:].expand(2, -1, -1, -1) for x in (ks, vs))
    result = flash.kvcache(
        torch.stack(qs), k_cache, v_cache, k, v, cache_seqlens=flash.ints([-1, 199]), block_table=table
    )
    flash.assert_right(result, qs, ks, vs)
    assert same(k_cache, before)


@pytest.mark.edge
@pytest.mark.parametrize("queries", [1, 100])
def test_pages_before_the_window_may_be_freed(flash, queries):
    qs, ks, vs = flash.sequences([(queries, 500 + queries)])
    k, v, table = paged(ks, vs, 16)
    k[table[0, :28].long()], table[0, :28] = math.nan, -1
    options = {"causal": True, "window_size": (45, 0)}
    result = flash.kvcache(qs[0][None], k, v, cache_seqlens=len(ks[0]), block_table=table, **options)
    flash.assert_right(result, qs, ks, vs, **options)


@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize("queries", [1, 20, 100])
def test_given_splits_make_a_sequence_independent_of_its_batch(flash, queries, num_splits):
    inputs = flash.sequences([(queries, keys) for keys in (900, 3, 410)])
    together = flash.kvcache_of(*inputs, causal=True, num_splits=num_splits)
    alone = flash.kvcache_of(*(x[2:] for x in inputs), causal=True, num_splits=num_splits)
    assert all(torch.equal(whole[2:], own) for whole, own in zip(together, alone, strict=True))


@pytest.mark.edge
@pytest.mark.parametrize("queries", [1, 140])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_bad_page_on_a_gpu_spoils_only_its_request(flash_kernels, queries, dtype):
    flash = flash_kernels
    qs, ks, vs = flash.sequences([(queries, 400)] * 3, dtype=dtype)
    k, v, table = paged(ks, vs, 16)
    table[0, 24], table[2, 0] = len(k), -(2**31)
    out, lse = flash.kvcache(torch.stack(qs), k, v, cache_seqlens=flash.ints([400] * 3), block_table=table, causal=True)
    assert out[::2].isnan().all()
    assert lse[::2].isnan().all()
    flash.assert_right((out[1:2], lse[1:2]), qs[1:2], ks[1:2], vs[1:2], causal=True)


@pytest.mark.edge
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("cache_seqlens", value) for value in (50, 2**31 - 1, -2, -(2**31))),
        *(("cache_leftpad", value) for value in (11, -1, 2**31 - 1)),
        *(("cache_batch_idx", value) for value in (2, -1)),
        *(("block_table", value) for value in (2, -1)),
    ],
)
def test_a_bad_index_on_a_gpu_gives_nan_and_appends_nothing(flash_kernels, name, value):
    flash = flash_kernels
    q, k, v, k_cache, v_cache = (randn(flash.device, 2, length, 2, 64) for length in (1, 1, 1, 50, 50))
    good = {"cache_seqlens": 10, "cache_leftpad": 0, "cache_batch_idx": 0, "block_table": 0}[name]
    indices = {"cache_seqlens": 10, name: flash.ints([[good], [value]] if name == "block_table" else [good, value])}
    wanted = k_cache.clone()
    wanted[0, 10] = k[0, 0]
    out, _ = flash.kvcache(q, k_cache, v_cache, k, v, **indices)
    assert (out[0].isfinite().all(), out[1].isnan().all()) == (True, True)
    assert torch.equal(k_cache, wanted)


@pytest.mark.parametrize("queries", [1, 100])
def test_offsets_past_32_bits(flash, queries):
    qs, ks, vs = flash.sequences([(queries, 48)])
    # Memory that is never touched costs the host nothing.
    pool = torch.empty(2**32 + 2**20, dtype=torch.bfloat16, device=flash.device)
    k, v = (pool.as_strided((3, 16, 2, 64), (2**31, 128, 64, 1), start) for start in (0, 2**16))
    k[[2, 0, 1]], v[[2, 0, 1]] = ks[0].view(k.shape), vs[0].view(v.shape)
    result = flash.kvcache(qs[0][None], k, v, cache_seqlens=48, block_table=flash.ints([[2, 0, 1]]))
    flash.assert_right(result, qs, ks, vs)
