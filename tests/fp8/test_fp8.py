"""Attention over K and V in e4m3, under queries in 16 bits or in e4m3."""

import math
import random

import pytest
import torch
from fp8_oracle import E4M3, FP8_ERROR, Stored
from gpus import ARCH
from local_build import EXPORTED
from oracle import assert_close_to, in_random_layout, plain_attention, randn, relative_l2
from ragged_oracle import Flash, paged, random_options, turned

from cute_kernels.instances import FP8

Q_DTYPES = [torch.bfloat16, torch.float16, E4M3]
each_q_dtype = pytest.mark.parametrize("q_dtype", Q_DTYPES, ids=str)


@pytest.mark.edge
@pytest.mark.parametrize(
    ("place", "instance"),
    [
        *(("emulated", x) for x in FP8 if x.arch in ("8.0", "9.0a")),
        *(pytest.param("cuda", x, marks=pytest.mark.gpu) for x in FP8 if x.arch == ARCH),
    ],
    ids=lambda x: getattr(x, "name", x),
)
def test_instance(request, lib, internal, patch_plans, make_gpu, place, instance):
    if place == "emulated":
        request.getfixturevalue("emulated")
        if not (EXPORTED / f"{instance.name}.ptx").exists():
            pytest.skip(f"needs a build for {instance.arch}")
        gpu = make_gpu((int(instance.arch[0]), 0), multiprocessors=3, l2_bytes=2**20)
        patch_plans("runtime.device", "gpu_of", lambda _: gpu)
    division = internal("exact.ragged.choice").Division
    own = next(x for x in internal("runtime.instances").FP8 if x.name == instance.name)
    forced = division(None, own, 2**29) if own.splits_keys else division(own, None, -1)
    patch_plans("exact.ragged.plan", "divide", lambda *_: forced)
    flash, on_hopper = Flash(lib, place, instance.family), instance.family == "sm90"
    lengths = [(1, 1), (270 if on_hopper else 11, 330), (30, 20), (2, 600), (9, 0)]
    options = {"s_aux": randn(flash.device, 2), "window_size": (100, 30)}
    options |= {"softcap": 4.0} if instance.general or instance.native else {}
    for q_dtype in ([E4M3] if instance.native else Q_DTYPES[:2]) if on_hopper else Q_DTYPES:
        stored = Stored.draw(flash, lengths, 2, 1, instance.head_dim, q_dtype=q_dtype)
        stored.check("varlen", causal=True, softmax_scale=None if q_dtype == E4M3 else -0.1)
    stored.check("varlen", 16, 3 * instance.splits_keys, **options)


@pytest.mark.edge
@pytest.mark.seeds(9)
def test_random_batches(flash, seed):
    rng = random.Random(seed)
    dim = rng.choice([16, 64, 72, 128, 192])
    sizes = (*rng.choice([(2, 2), (4, 1)]), dim, rng.choice([dim, dim, 40]), Q_DTYPES[seed % 3])
    page_size, splits, queries = rng.choice([None, 5, 16]), rng.choice([0, 0, 1, 3]), rng.choice([1, 1, 20])
    options = random_options(rng, flash.device, 3, sizes[0])
    Stored.draw(flash, [(1, 150), (100, 130), (3, 0)], *sizes).check("varlen", page_size, splits, **options)
    Stored.draw(flash, [(queries, x) for x in (5, 300, 0)], *sizes).check("kvcache", page_size, splits, **options)


@each_q_dtype
@pytest.mark.parametrize("masked", [False, True])
def test_attention_takes_any_layout_and_descales_that_broadcast(flash, q_dtype, masked):
    rng, stored = random.Random(1), Stored.draw(flash, [(70, 90)] * 2, q_dtype=q_dtype)
    descales = stored.descales | {"k_descale": stored.descales["k_descale"][0], "v_descale": torch.tensor(0.1)}
    descales = {name: x.to(flash.device) for name, x in descales.items()}
    stored.descales = {name: x.expand(2, 2) for name, x in descales.items()}
    dtypes = (q_dtype, E4M3, E4M3)
    inputs = [in_random_layout(rng, torch.stack(x).to(y)) for x, y in zip((stored.qs, stored.ks, stored.vs), dtypes)]
    options = {"mask": randn(flash.device, 70, 90) > 0} if masked else {"causal": True}
    out = flash.lib.attention(*inputs, strategy=flash.strategy, **descales, **options)
    exact = plain_attention(*map(torch.stack, stored.true_values()), **options)[0]
    assert out.dtype == (torch.bfloat16 if q_dtype == E4M3 else q_dtype)
    assert relative_l2(out, exact) < (FP8_ERROR if q_dtype == E4M3 else 0.01)


def one_head(flash, queries, keys, dim=128):
    return [torch.zeros(1, rows, 1, dim, device=flash.device) for rows in (queries, keys, keys)]


def in_e4m3(flash, inputs, scale=None, **options):
    return flash.dense(*(x.to(E4M3) for x in inputs), softmax_scale=scale, num_splits=1, **options)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_sums_do_not_drift(flash_kernels, dim):
    keys = 131072 if flash_kernels.place == "cuda" else 131072 // dim
    q, k, v = one_head(flash_kernels, 65, keys, dim)
    v += 1 + torch.rand(dim, device=v.device)
    out, lse = in_e4m3(flash_kernels, (q, k, v))
    torch.testing.assert_close(out.float(), v[:, :65].to(E4M3).float(), rtol=2**-8, atol=0)
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(keys)))


@pytest.mark.parametrize("place", [0, -1])
def test_keys_far_below_a_sink_still_count(flash_kernels, place):
    q, k, v = one_head(flash_kernels, 65, 16384 if flash_kernels.place == "cuda" else 1024)
    q[..., 0], k[:, place, :, 0], v[:, 1::8] = 1, 11, 1
    exact = plain_attention(q.double(), k.double(), v.double(), 1.0)[0]
    assert relative_l2(in_e4m3(flash_kernels, (q, k, v), 1.0)[0], exact) < FP8_ERROR


@pytest.mark.parametrize("queries", [1, 65])
def test_bfloat16_queries_keep_weights_that_are_too_small_for_float16(flash, queries):
    q, k, v = one_head(flash, queries, 300)
    q[..., 0], k[:, 0, :, 0], v[:, 1:] = 1, 16, 1
    out, _ = flash.dense(q.bfloat16(), k.to(E4M3), v.to(E4M3), softmax_scale=1.0, num_splits=1)
    assert relative_l2(out, plain_attention(q.double(), k.double(), v.double(), 1.0)[0]) < 2**-8


@pytest.mark.parametrize("scale", [0.0, 1e-30, 0.4, -0.4, 1e20])
@pytest.mark.parametrize("queries", [1, 65])
def test_any_scale_with_scores_that_are_all_negative(flash, scale, queries):
    q, k, v = one_head(flash, queries, 300, 64)
    q[..., 0], k[..., 0], k[:, 200, :, 0], k[:, 7, :, 0] = 448, -384, -320, -448
    v = torch.randn_like(v).to(E4M3).float()
    out, lse = in_e4m3(flash, (q, k, v), scale)
    exact, exact_lse = plain_attention(q.double(), k.double(), v.double(), scale)
    assert relative_l2(out, exact) < 2**-7
    torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_bfloat16_queries_of_any_size(flash, size):
    stored = Stored.draw(flash, [(1, 100), (70, 70)])
    stored.qs = [x * size for x in stored.qs]
    stored.descales["k_descale"] /= size
    stored.check("varlen", num_splits=1)


@each_q_dtype
@pytest.mark.parametrize("queries", [1, 70])
def test_a_stored_nan_reaches_its_own_sequence_alone(flash, q_dtype, queries):
    stored = Stored.draw(flash, [(queries, 80)] * 3, 1, 1, q_dtype=q_dtype)
    stored.ks[0][5, 0, 3] = stored.vs[1][5, 0, 3] = math.nan
    spoiled = stored.kvcache(16, num_splits=1)[0].isnan()
    assert spoiled[0].all()
    assert spoiled[1].all(0)[0].nonzero().tolist() == [[3]]
    assert not spoiled[2].any()


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_query_spoils_no_other(flash, value):
    stored = Stored.draw(flash, [(70, 80)], 1, 1)
    stored.qs[0][0, 0, 5] = value
    out, lse = stored.kvcache(num_splits=1)
    assert out[0, 0].isnan().all()
    stored.qs[0] = stored.qs[0][1:]
    stored.assert_right((out[:, 1:], lse[..., 1:]))


def test_the_lse_changes_no_bit_of_the_output(flash):
    inputs = [torch.randn_like(x).to(E4M3) for x in one_head(flash, 70, 300)]
    out = flash.lib.flash_attn_func(*inputs, num_splits=1, strategy=flash.strategy)
    assert torch.equal(out, in_e4m3(flash, inputs)[0])


@pytest.mark.edge
@pytest.mark.parametrize("dtype", Q_DTYPES, ids=str)
def test_an_append_rotates_divides_rounds_and_saturates(flash, dtype):
    stored = Stored.draw(flash, [(3, 40), (3, 9)], q_dtype=dtype)
    k_cache, v_cache, table = (x.to(E4M3) if x.dim() == 4 else x for x in paged(stored.ks, stored.vs, 8))
    k, v = ((randn(flash.device, 2, 3, 2, 64) * 10 ** (3 * randn(flash.device, 64))).clamp(-448, 448) for _ in "kv")
    k, v, q = k.clamp(-9, 9).to(dtype), v.to(dtype), torch.stack(stored.qs).to(dtype)
    angles, starts = torch.rand(40, 16, device=flash.device) * 6, [37, 6]
    tables = (angles.cos(), angles.sin())
    cache = {"cache_seqlens": flash.ints(starts), "block_table": table, "causal": True}
    out, _ = flash.kvcache(q, k_cache, v_cache, k, v, *tables, **cache, **stored.descales)

    for index, start in enumerate(starts):
        places = torch.arange(start, start + 3, device=flash.device)
        written = [x.float()[table[index, places // 8].long(), places % 8] for x in (k_cache, v_cache)]
        divisors = [1 if dtype == E4M3 else stored.descales[f"{x}_descale"][index, :, None] for x in "kv"]
        rotated = (turned(k[index].float(), *tables, places, True) / divisors[0]).clamp(-448, 448)
        torch.testing.assert_close(written[0].double(), rotated, rtol=2**-4, atol=2**-10 + 1e-5)
        assert torch.equal(written[1], (v[index].float() / divisors[1]).clamp(-448, 448).to(E4M3).float())
        stored.ks[index][start:], stored.vs[index][start:] = written
        stored.qs[index] = turned(stored.qs[index], *tables, places, True)
    exact, plain = (
        torch.cat(
            [plain_attention(*(x[None].to(own) for x in qkv), causal=True)[0] for qkv in zip(*stored.true_values())]
        )
        for own in (torch.double, out.dtype)
    )
    assert_close_to(out, exact, plain)


def test_every_float16_is_appended_as_torch_rounds_it(flash_kernels):
    values = torch.arange(-(2**15), 2**15, 1 if flash_kernels.place == "cuda" else 16).short().view(torch.float16)
    new = values.view(1, -1, 8, 64).to(flash_kernels.device)
    cache = torch.zeros_like(new, dtype=E4M3)
    flash_kernels.kvcache(new[:, :1], cache.clone(), cache, new, new, cache_seqlens=0)
    expected = new.float().clamp(-448, 448).to(E4M3)
    torch.testing.assert_close(cache.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@each_q_dtype
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_large_mixed_batch_repeats_bit_for_bit(lib, q_dtype, dim):
    lengths = [(1, 30000), (1500, 1500), *[(1, 700), (3, 90), (200, 900)] * 10]
    stored = Stored.draw(Flash(lib, "cuda", "auto"), lengths, 16, 4, dim, q_dtype=q_dtype)
    first = stored.varlen(16, causal=True)
    stored.assert_right(first, causal=True)
    for _ in range(5):
        assert all(map(torch.equal, stored.varlen(16, causal=True), first))
