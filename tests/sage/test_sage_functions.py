"""The quantized functions, tightly against the recipe and loosely against exact attention."""

import itertools
import random

import pytest
import sage_oracle as oracle
import torch
from gpus import CAPABILITY
from oracle import assert_matches, poisoned_memory, randn
from sage_oracle import BUDGET, FP8_MMA, FP16, SM90, assert_follows_recipe, in_layout, make_hnd, relative_l1

ACCUMULATORS = [
    *((FP16, name) for name in ("fp32", "fp16", "fp16+fp32")),
    *itertools.product((FP8_MMA, SM90), ("fp32", "fp32+fp32", "fp32+fp16")),
]


def check(lib, name, accumulator, q, k, v, layout="HND", causal=False, per_thread=True, hopper=None, **options):
    """`options` are scale, smooth_k and smooth_v."""
    keywords = {"sm_scale" if key == "scale" else key: value for key, value in options.items()}
    if name == SM90:
        keywords.pop("smooth_v", None)
        options |= {"smooth_v": True, "small_mean": 1 / 4}
    inputs = (*(in_layout(x, layout) for x in (q, k, v)), layout, causal, "per_thread" if per_thread else "per_warp")
    with poisoned_memory():
        out, lse = getattr(lib, name)(*inputs, pv_accum_dtype=accumulator, return_lse=True, **keywords)
    assert (out.dtype, out.is_contiguous()) == (q.dtype, True)

    fp8, hopper = name != FP16, (not q.is_cuda or CAPABILITY == (9, 0)) if hopper is None else hopper
    block = 128 if hopper and accumulator == ("fp32+fp32" if fp8 else "fp32") else 64
    headroom = 0 if block == 64 else 3 if options.get("smooth_v") else 1
    seen = slice(q.shape[2] if causal else None)
    limit = 2.25 if accumulator == "fp32+fp16" else 448
    expected, expected_lse = oracle.recipe(
        q, k[:, :, seen], v[:, :, seen], fp8, block, headroom, limit, causal, per_thread=per_thread, **options
    )
    assert_follows_recipe(in_layout(out, layout), expected, fp8)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-5, atol=0.01)


@pytest.mark.edge
@pytest.mark.parametrize(("name", "accumulator"), ACCUMULATORS)
@pytest.mark.parametrize("dim", [64, 128])
def test_follows_the_recipe(lib, device, dtype, name, accumulator, dim):
    q, k, v = make_hnd(device, 2, 203, 650, dim=dim, dtype=dtype)
    check(lib, name, accumulator, q, k + 3, v)
    check(lib, name, accumulator, q, k, v + 3, "NHD", causal=True, per_thread=False, smooth_k=False, smooth_v=True)


@pytest.mark.seeds(48)
def test_random_problems(lib, device, seed):
    choose = random.Random(seed).choice
    lengths, dims = [1, 2, 17, 63, 64, 65, 128, 129, 192, 193, 257, 511, 513, 1030, 1700], [4, 20, 40, 64, 72, 99, 128]
    kv_heads, dim = choose([1, 2, 3]), choose(dims)
    sizes = (choose([1, 3]), choose(lengths), choose(lengths), kv_heads * choose([1, 3]), kv_heads)
    q, k, v = make_hnd(device, *sizes, dim, choose([dim, dim, choose(dims)]), choose([torch.float16, torch.bfloat16]))
    q, k = (x * (0.25 + torch.rand_like(x[..., :1])) for x in (q, k))
    flags = {flag: choose([False, True]) for flag in ("causal", "per_thread", "smooth_k", "smooth_v")}
    function = [(FP16, "fp32"), (SM90, "fp32+fp32"), choose(ACCUMULATORS)][seed % 3]
    check(lib, *function, q, k, v, choose(["HND", "NHD"]), scale=choose([None, 0.2, -0.1]), **flags)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "accumulator"), [(FP16, "fp32"), (SM90, "fp32+fp32")])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(("heads", "queries"), [(10, 960), (27, 1152), (31, 1152), (40, 2000), (43, 2000)])
def test_a_last_round_of_cut_tiles(lib, name, accumulator, dim, heads, queries):
    q, k, v = make_hnd("cuda", 1, queries, 300, heads, 1, dim)
    # Among so many rows, one would rest on a single weight that lies at a tie of e4m3.
    check(lib, name, accumulator, q / 2, k, v)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "accumulator"), [(FP16, "fp32"), (SM90, "fp32+fp32")])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(("queries", "causal"), [(1152, False), (1100, False), (1100, True)])
def test_many_tiles_for_each_block(lib, name, accumulator, dim, queries, causal):
    check(lib, name, accumulator, *make_hnd("cuda", 5, queries, 1300, 24, 8, dim), causal=causal)


@pytest.mark.parametrize(("name", "accumulator"), [(FP16, "fp32"), (FP8_MMA, "fp32+fp32")])
@pytest.mark.parametrize("guarded", [(8, 9)], indirect=True)
def test_as_it_runs_on_older_gpus(lib, guarded, device, dtype, name, accumulator):
    check(lib, name, accumulator, *make_hnd(device, 2, 203, 331, dim=128, dtype=dtype), causal=True, hopper=False)


@pytest.mark.parametrize("name", BUDGET)
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_error_is_within_the_budget(lib, device, dtype, name, dim, causal):
    q, k, v = make_hnd(device, 1, 1024, 1024, dim=dim, dtype=dtype)
    out, lse = getattr(lib, name)(q, k, v, is_causal=causal, return_lse=True)
    exact, exact_lse = oracle.exact_attention(q, k, v, causal=causal)
    assert relative_l1(out, exact) <= BUDGET[name]
    assert (lse - exact_lse).abs().mean() < 0.003


@pytest.mark.parametrize("name", [FP16, FP8_MMA, SM90])
@pytest.mark.parametrize("dim", [64, 128])
def test_error_does_not_grow_at_131072_keys(lib, device, name, dim):
    heads = 8 if device == "cuda" else 2
    q, k, v = make_hnd(device, 1, 64, 131072, heads, heads, dim)
    assert relative_l1(getattr(lib, name)(q, k, v), oracle.exact_attention(q, k, v)[0]) <= BUDGET[name]


@pytest.mark.parametrize("name", [FP16, FP8_MMA, SM90])
def test_smoothing_removes_a_large_mean_of_k_and_the_lse_gets_it_back(lib, device, name):
    q, k, v = make_hnd(device, dtype=torch.float16)
    k += 20 * randn(device, 2, 2, 1, 64)
    exact, exact_lse = oracle.exact_attention(q, k, v)
    out, lse = getattr(lib, name)(q, k, v, return_lse=True)
    assert relative_l1(out, exact) <= BUDGET[name] < relative_l1(getattr(lib, name)(q, k, v, smooth_k=False), exact)
    torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=0.03)


@pytest.mark.parametrize(("queries", "keys"), [(70, 150), (300, 70)])
def test_sageattn_is_exact_above_head_size_128(lib, device, queries, keys):
    q, k, v = make_hnd(device, 2, queries, keys, dim=192, value_dim=128)
    out, lse = lib.sageattn(q, k, v, is_causal=True, scale=0.1, return_lse=True)
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril()
    assert_matches(out.transpose(1, 2), lse, *(x.transpose(1, 2) for x in (q, k, v)), scale=0.1, mask=mask)


@pytest.mark.gpu
def test_sageattn_is_exact_on_short_sequences_and_quantizes_long_ones(lib):
    short, long = (make_hnd("cuda", 1, length, length, 16, 16, 128) for length in (200, 16384))
    assert torch.equal(
        lib.sageattn(*(x.transpose(1, 2) for x in short), "NHD"), lib.attention(*(x.transpose(1, 2) for x in short))
    )
    assert torch.equal(lib.sageattn(*long), getattr(lib, SM90)(*long))


@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize("compiled", [False, True])
def test_sageattn_hands_a_bias_or_a_full_mask_to_the_exact_kernel(lib, device, layout, compiled):
    q, k, v = make_hnd(device, 2, 130, 300)
    function = (
        torch.compile(lib.sageattn, fullgraph=True, dynamic=True, backend="aot_eager") if compiled else lib.sageattn
    )
    for mask, causal in ((randn(device, 2, 1, 130, 300) > 0, True), (randn(device, 300), False)):
        out = function(*(in_layout(x, layout) for x in (q, k, v)), layout, causal, attn_mask=mask)
        expected = lib.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True)
        assert torch.equal(in_layout(out, layout), expected)
