"""`attention` on the kernels that pack heads and split keys."""

import math
import random

import pytest
import torch
from oracle import assert_matches, in_random_layout, make_qkv, poisoned_memory, randn


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        return "cuda"
    request.getfixturevalue("emulated")
    return "cpu"


def check(lib, q, k, v, **options):
    assert "ragged" in str(lib.explain(q, k, v, capability=(9, 0), **options))
    with poisoned_memory():
        out, lse = lib.attention(q, k, v, return_lse=True, **options)
    assert_matches(out, lse, q, k, v, emulated=True, **options)
    return out


@pytest.mark.edge
@pytest.mark.seeds(30)
def test_random_calls(lib, device, seed):
    rng = random.Random(seed)
    queries, keys = rng.choice([(1, 1), (1, 900), (4, 3), (4, 333), (9, 1300)])
    kv_heads, group, dtype = (
        rng.randint(1, 2),
        rng.choice([2, 7]),
        rng.choice([torch.bfloat16, torch.half, torch.float]),
    )
    dim, value_dim = (rng.choice([64, 128, 256, rng.randint(1, 256)]) for _ in "dv")
    shape = (rng.randint(1, 2), queries, keys, kv_heads * group, kv_heads, dim, value_dim)
    q, k, v = (in_random_layout(rng, x) for x in make_qkv(device, *shape, dtype=dtype))
    extras = {"causal": True, "window": (rng.choice([0, 600, 2**40]), 1), "softcap": 3.0, "sinks": q[0, 0, :, 0]}
    options = {name: value for name, value in extras.items() if rng.random() < 0.4}
    if queries > 4:
        options.pop("window", None)
    expected = check(lib, q, k, v, **options)

    out = in_random_layout(rng, torch.full_like(expected, math.nan))
    assert lib.attention(q, k, v, out=out, **options) is out
    assert torch.equal(out, expected)
    assert (~out._base.isnan()).sum() == out.numel(), "wrote outside of out"


@pytest.mark.edge
def test_many_queries_of_one_head_split_a_long_sequence(lib, device):
    check(lib, *make_qkv(device, 1, 200, 2100, 1, 1), causal=True)


def test_one_plan_serves_any_scale(lib, device, dtype):
    q, k, v = make_qkv(device, 1, 2, 700, dtype=dtype)
    for scale in (0.0, 1e-42, -0.125, 4.0, -50.0):
        check(lib, q.round(), k.round(), v, scale=scale, causal=True)


@pytest.mark.parametrize("slope", [-2.0, 0.01, 0.11, 2.0, 40.0])
def test_scores_that_drift_along_the_keys(lib, device, dtype, slope):
    q, k, v = make_qkv(device, 1, 2, 1000, dtype=dtype)
    q[..., 0] = 8
    k[..., 0] = torch.arange(1000, device=device)[:, None] * slope
    check(lib, q, k, v)


def test_whole_splits_score_minus_infinity(lib, device):
    q, k, v = make_qkv(device, 1, 2, 900)
    q[..., 0] = 1
    k[:, :800, :, 0] = -math.inf
    check(lib, q, k, v)


@pytest.mark.parametrize("operand", range(3))
def test_nan_reaches_exactly_the_rows_that_read_it(lib, device, operand):
    tensors = make_qkv(device, 2, 3, 600)
    tensors[operand][1, -2, 1, 5] = math.nan
    assert check(lib, *tensors).isnan().any()


@pytest.mark.edge
@pytest.mark.parametrize("dim", range(3))
def test_expanded_inputs(lib, device, dim):
    check(lib, *(x.narrow(dim, 0, 1).expand_as(x) for x in make_qkv(device, 2, 3, 300)), causal=True)


def test_the_drop_in_keeps_its_causal_mask_top_left(lib, device):
    q, k, v = (randn(device, 1, 2, length, 64) for length in (1, 600, 600))
    assert torch.equal(lib.scaled_dot_product_attention(q, k, v, is_causal=True), v[:, :, :1])
    expected = check(lib, *(x.transpose(1, 2) for x in (q, k, v)))
    assert torch.equal(lib.scaled_dot_product_attention(q, k, v), expected.transpose(1, 2))
