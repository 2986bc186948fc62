"""`attention` against the oracle, over shapes, layouts and values."""

import math
import random

import pytest
import torch
from oracle import assert_matches, check, in_random_layout, make_qkv, poisoned_memory, randn

pytestmark = pytest.mark.usefixtures("each_family")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256)])
def test_native_head_sizes(lib, device, dtype, dim, value_dim, causal):
    check(lib, *make_qkv(device, 2, 333, 601, dim=dim, value_dim=value_dim, dtype=dtype), causal=causal)


@pytest.mark.edge
@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [(1, 1), (7, 3), (8, 256), (32, 32), (40, 72), (65, 64), (80, 80), (100, 129), (160, 40), (255, 249), (256, 1)],
)
def test_other_head_sizes(lib, device, dim, value_dim):
    check(lib, *make_qkv(device, dim=dim, value_dim=value_dim), causal=True)


@pytest.mark.gpu
def test_every_head_size(lib):
    for dim in range(1, 257):
        check(lib, *make_qkv("cuda", dim=dim, value_dim=dim * 77 % 256 + 1))


@pytest.mark.edge
@pytest.mark.seeds(60)
def test_random_calls(lib, device, seed):
    rng = random.Random(seed)
    queries, keys = (rng.choice([1, 2, 63, 64, 65, 128, 129, 192, 257, rng.randint(1, 700)]) for _ in range(2))
    dim, value_dim = (rng.choice([64, 96, 128, 192, 256, 8 * rng.randint(1, 32), rng.randint(1, 256)]) for _ in "dv")
    kv_heads, dtype = rng.randint(1, 3), rng.choice([torch.bfloat16, torch.float16])
    shape = (rng.randint(1, 3), queries, keys, kv_heads * rng.randint(1, 3), kv_heads, dim, value_dim)
    q, k, v = (in_random_layout(rng, x) for x in make_qkv(device, *shape, dtype=dtype))
    options = {"causal": rng.random() < 0.5, "scale": rng.choice([None, None, 0.02, -0.3, 1.0])}
    expected, _ = check(lib, q, k, v, **options)

    out = in_random_layout(rng, torch.full_like(expected, math.nan))
    with poisoned_memory():
        assert lib.attention(q, k, v, out=out, **options) is out
    assert torch.equal(out, expected)
    assert (~out._base.isnan()).sum() == out.numel(), "wrote outside of out"


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("scale", [0.0, -0.0, 1e-42, 1e-30, -0.125, 4.0, -50.0])
def test_any_scale(lib, device, dtype, scale, causal):
    check(lib, *make_qkv(device, queries=200, keys=333, dtype=dtype), scale=scale, causal=causal)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("size", "scale"), [(1.0, 1e6), (1.0, -1e30), (2.0**20, None), (2.0**59, 1.0), (2.0**-66, 3e38)]
)
def test_huge_scores(lib, device, size, scale, causal):
    """Small integers make the products exact, so the right keys must win, ties included."""
    q, k, v = make_qkv(device, queries=200, keys=333)
    q, k = q.round() * size, k.round() * size
    out, lse = lib.attention(q, k, v, scale, causal=causal, return_lse=True)
    assert out.isfinite().all()
    if abs(scale or 1) < 1e38:
        assert_matches(out, lse, q, k, v, scale=scale, causal=causal)


@pytest.mark.parametrize("slope", [-2.0, -0.05, 0.01, 0.05, 0.11, 0.2, 2.0, 40.0])
def test_scores_that_drift_along_the_keys(lib, device, dtype, slope):
    """The kernel's softmax keeps its reference until a weight gets too large; these cross that line at every pace."""
    q, k, v = make_qkv(device, 1, 130, 1000, dtype=dtype)
    q[..., 0] = 8
    k[..., 0] = torch.arange(1000, device=device)[:, None] * slope
    check(lib, q, k, v)


@pytest.mark.parametrize("height", [6, 10, 11, 16, 17, 90, 5000])
@pytest.mark.parametrize("position", [0, 40, 500, 999])
def test_one_key_towers_over_the_rest(lib, device, dtype, position, height):
    q, k, v = make_qkv(device, 1, 130, 1000, dtype=dtype)
    q[:, ::3, :, 0] = 8
    k[..., 0] = 0
    k[:, position, :, 0] = height
    check(lib, q, k, v)


def test_first_keys_score_minus_infinity(lib, device):
    q, k, v = make_qkv(device, keys=600)
    q[..., 0] = 1
    k[:, :520, :, 0] = -math.inf
    check(lib, q, k, v)


@pytest.mark.parametrize("operand", range(3))
def test_nan_reaches_exactly_the_rows_that_read_it(lib, device, operand):
    tensors = make_qkv(device, queries=300, keys=300)
    tensors[operand][1, 200, 1, 5] = math.nan
    out, _ = check(lib, *tensors)
    assert out.isnan().any()


@pytest.mark.edge
@pytest.mark.parametrize("dim", range(3))
def test_expanded_inputs(lib, device, dim):
    q, k, v = (x.narrow(dim, 0, 1).expand_as(x) for x in make_qkv(device))
    check(lib, q, k, v, causal=True)


@pytest.mark.edge
def test_two_dimensional_inputs(lib, device):
    q, k, v = randn(device, 50, 32), randn(device, 90, 32), randn(device, 90, 48)
    out, lse = lib.attention(q, k, v, causal=True, return_lse=True)
    assert (out.shape, lse.shape) == ((50, 48), (50,))
    assert_matches(out[None, :, None], lse[None, None], *(x[None, :, None] for x in (q, k, v)), causal=True)
    target = torch.empty_like(out)
    assert lib.attention(q, k, v, causal=True, out=target) is target
    assert torch.equal(target, out)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_long_keys(lib, dtype, dim):
    check(lib, *make_qkv("cuda", 1, 200, 131072, 2, 1, dim, dtype=dtype), causal=True)
