"""FlashMLA's functions and conventions, and the bytes of its caches."""

import math
import random

import pytest
import torch
from fp8_oracle import E4M3
from oracle import LSE_TOLERANCE, assert_close_to, plain_attention, poisoned_memory, randn
from topk_oracle import PLACES, draw_indices, draw_records, plain_topk

pytestmark = pytest.mark.edge


def assert_right(out, lse, plain, q, k, sinks=None):
    """`plain` takes Q, K, V and sinks."""
    exact, rounded = (plain(q.to(x), k.to(x), k.to(x)[..., :512], sinks=None) for x in (torch.float64, q.dtype))
    kept = 1 if sinks is None else (exact[1].mT - sinks).sigmoid().nan_to_num(0)[..., None]
    assert_close_to(out, exact[0] * kept, (rounded[0] * kept).to(q.dtype))
    return exact[1].masked_fill(exact[1] == -math.inf, math.inf), lse.double()


def draw_sinks(rng, device, heads):
    return rng.choice(
        [None, torch.tensor([rng.choice([math.inf, -math.inf, 1.0, 4.0]) for _ in range(heads)], device=device)]
    )


def cut(rng, indices):
    """Return lengths, or None, and the indices that they leave."""
    batch, _, count = indices.shape
    lengths = torch.tensor([rng.randint(-1, count + 1) for _ in range(batch)], device=indices.device).int()
    kept = indices.masked_fill(torch.arange(count, device=indices.device) >= lengths[:, None, None], -1)
    return rng.choice([(None, indices), (lengths, kept)])


@PLACES
@pytest.mark.seeds(12)
def test_dense_decode(lib, device, strategy, seed):
    rng = random.Random(seed)
    channels, (heads, kv_heads), dtype = (
        rng.choice([576, 576, 512]),
        rng.choice([(16, 1), (9, 3), (70, 1)]),
        rng.choice([torch.bfloat16, torch.float16]),
    )
    queries, page_size, causal, pages = rng.choice([1, 3]), rng.choice([64, 24]), seed % 2 == 0, rng.choice([2, 9])
    lengths, q = [0, 2, pages * page_size - 5], randn(device, 3, queries, heads, channels, dtype=dtype)
    k, table = (
        randn(device, 3, pages * page_size, kv_heads, channels, dtype=dtype),
        torch.randperm(3 * pages, device=device),
    )
    for own, length in zip(k, lengths):
        own[length:] = math.nan
    cache = k.view(-1, page_size, kv_heads, channels)[table.argsort()]
    table = table.view(3, pages).int()
    table[:2, 1:] = 2**31 - 1
    with poisoned_memory():
        arguments = (table, torch.tensor(lengths, device=device).int(), 512, *lib.flash_mla.get_mla_metadata())
        out, lse = lib.flash_mla.flash_mla_with_kvcache(q, cache, *arguments, causal=causal, strategy=strategy)
    assert not out[0].any()
    assert (lse[0] == math.inf).all()
    for index in (1, 2):
        own = (x[index : index + 1] for x in (out, lse, q, k[:, : lengths[index]]))
        plain = lambda *x, sinks: plain_attention(*x, causal=causal)  # noqa: E731
        torch.testing.assert_close(
            *assert_right(next(own), next(own), plain, *own), rtol=LSE_TOLERANCE, atol=LSE_TOLERANCE
        )


@PLACES
@pytest.mark.seeds(8)
def test_sparse_prefill(lib, device, strategy, seed):
    rng = random.Random(seed)
    queries, heads, channels = rng.choice([2, 5]), rng.choice([5, 64, 70]), (576, 512)[seed % 2]
    q, kv, sinks = (
        randn(device, queries, heads, channels),
        randn(device, 200, 1, channels),
        draw_sinks(rng, device, heads),
    )
    kv[0] = math.nan
    indices = draw_indices(device, queries, 1, rng.choice([9, 150, 700]), 200)
    lengths, kept = cut(rng, indices)
    with poisoned_memory():
        out, maxima, lse = lib.flash_mla.flash_mla_sparse_fwd(
            q, kv, indices, 0.05, 512, sinks, lengths, strategy=strategy
        )
    plain = lambda *x, sinks: plain_topk(*x, kept.transpose(0, 1), scale=0.05)  # noqa: E731
    torch.testing.assert_close(
        *assert_right(out[None], lse.T[None], plain, q[None], kv[None], sinks), rtol=LSE_TOLERANCE, atol=LSE_TOLERANCE
    )
    listed = (kept == torch.arange(200, device=device)[:, None]).any(2)
    scores = (q.double() @ kv[:, 0].double().T * 0.05).masked_fill(~listed[:, None], -math.inf)
    torch.testing.assert_close(maxima.double(), scores.amax(2), rtol=LSE_TOLERANCE, atol=LSE_TOLERANCE)


@PLACES
@pytest.mark.seeds(12)
def test_sparse_decode(lib, device, strategy, seed):
    rng = random.Random(seed)
    channels, many = (576, 512)[seed % 2], seed % 6 > 3
    batch, queries, heads = (210, 2, 1) if many else (2, rng.choice([1, 2]), rng.choice([7, 70]))
    q, sinks, arguments, rows, kept = (
        randn(device, batch, queries, heads, channels),
        draw_sinks(rng, device, heads),
        {},
        [],
        [],
    )
    for prefix, name in (("", "indices"), ("extra_", "extra_indices_in_kvcache"))[: 1 + seed // 2 % 2]:
        cache, exact = draw_records(device, 5, rng.choice([2, 61, 64]), channels)
        indices = draw_indices(device, batch, queries, 70 if many else rng.choice([9, 280]), len(exact))
        lengths, own = cut(rng, indices)
        stored = rng.choice([cache, cache.view(E4M3), cache.contiguous()])
        arguments |= {f"{prefix}k_cache": stored, name: indices, f"{prefix}topk_length": lengths}
        kept.append((own.long() + sum(map(len, rows))).masked_fill((own < 0) | (own >= len(exact)), -1))
        rows.append(exact)
    unused = {"block_table": None, "cache_seqlens": None, "head_dim_v": 512, "is_fp8_kvcache": True}
    with poisoned_memory():
        out, lse = lib.flash_mla.flash_mla_with_kvcache(q, **arguments, **unused, attn_sink=sinks, strategy=strategy)
    k = torch.cat(rows)[None, :, None].expand(batch, -1, -1, -1)
    plain = lambda *x, sinks: plain_topk(*x, torch.cat(kept, 2))  # noqa: E731
    torch.testing.assert_close(*assert_right(out, lse, plain, q, k, sinks), rtol=LSE_TOLERANCE, atol=LSE_TOLERANCE)


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [576, 512])
def test_a_sparse_decode_of_many_heads_gives_what_fewer_do(lib, channels):
    """On Hopper, pairs of blocks take the many. Each has several works, and the last are split."""
    (cache, exact), q = draw_records("cuda", 9, 64, channels), randn("cuda", 100, 2, 128, channels)
    selection = {"is_fp8_kvcache": True, "indices": draw_indices("cuda", 100, 2, 900, len(exact))}
    out, lse = lib.flash_mla.flash_mla_with_kvcache(q, cache, None, None, 512, **selection)
    few = [lib.flash_mla.flash_mla_with_kvcache(x, cache, None, None, 512, **selection) for x in q.chunk(2, 2)]
    torch.testing.assert_close(out, torch.cat([x[0] for x in few], 2), rtol=2**-6, atol=2**-8)
    torch.testing.assert_close(lse, torch.cat([x[1] for x in few], 1), rtol=LSE_TOLERANCE, atol=LSE_TOLERANCE)


@pytest.mark.parametrize("page_size", [2, 3])
@pytest.mark.parametrize("channels", [576, 512])
def test_the_stored_bytes(lib, device, dtype, channels, page_size):
    """This is version 1 of both formats."""
    size, latents = 656 if channels == 576 else 584, torch.zeros(2, channels, dtype=dtype)
    latents[0, [0, 1, 128, 129, 256, 257, channels - 64]] = torch.tensor([448, -1, 450, 2, math.inf, 1.75, 1]).to(dtype)
    cache = torch.full((2, page_size, 1, size), 9, dtype=torch.uint8, device=device)
    lib.flash_mla.write_fp8_cache(cache, latents.to(device), torch.tensor([page_size + 1, -1], device=device))
    values, rope, wanted = (
        bytearray(channels - 64),
        bytes([0x80, 0x3F] + [0] * 126),
        bytearray([9] * (2 * page_size * size)),
    )
    values[0:2], values[128:130], values[256:258] = b"\x7e\xb8", b"\x76\x38", b"\x7f\x7e"
    page = page_size * size
    if channels == 576:
        wanted[page + 656 : page + 1312] = values + torch.tensor([1, 2, 2**-8, 2**-13]).numpy().tobytes() + rope
    else:
        wanted[page + 576 : page + 1152] = values + rope
        wanted[page + 576 * page_size + 8 : page + 576 * page_size + 16] = [127, 114, 128, 114, 119, 114, 114, 0]
    assert cache.flatten().tolist() == list(wanted)


@PLACES
@pytest.mark.parametrize("channels", [576, 512])
def test_a_stored_nan_reaches_only_the_queries_that_select_it(lib, device, strategy, channels):
    cache, _ = draw_records(device, 1, 8, channels)
    cache.view(-1)[2 * (656 if channels == 576 else 576) + 300] = 0x7F
    selection = {
        "is_fp8_kvcache": True,
        "indices": torch.tensor([[[1, 2], [1, 3]]], device=device),
        "strategy": strategy,
    }
    out, _ = lib.flash_mla.flash_mla_with_kvcache(randn(device, 1, 2, 3, channels), cache, None, None, 512, **selection)
    assert out[0, 0].isnan().all()
    assert out[0, 1].isfinite().all()


@pytest.mark.parametrize("channels", [576, 512])
def test_what_is_written_is_read_back(lib, device, channels):
    latents = randn(device, 37, channels) * 2.0 ** torch.randint(-4, 20, (37, 1), device=device)
    cache = torch.full((5, 8, 1, 656 if channels == 576 else 584), 255, dtype=torch.uint8, device=device)
    slots, on_cpu = torch.randperm(40, device=device)[:37].int(), cache.cpu().clone()
    lib.flash_mla.write_fp8_cache(cache, latents.bfloat16(), slots)
    lib.flash_mla.write_fp8_cache(on_cpu, latents.bfloat16().cpu(), slots.cpu())
    q, selection = randn(device, 37, 1, 2, channels), {"is_fp8_kvcache": True, "indices": slots[:, None, None]}
    out, _ = lib.flash_mla.flash_mla_with_kvcache(q, cache, None, None, 512, **selection)
    assert torch.equal(cache.cpu(), on_cpu)
    assert ((out[:, 0, 0] - latents[:, :512]).norm(dim=1) < 0.04 * latents.norm(dim=1)).all()
