"""Masks, windows, softcap, sinks and float32, together."""

import math
import random

import pytest
import torch
from oracle import assert_matches, check, make_qkv, randn


@pytest.mark.edge
@pytest.mark.usefixtures("each_family")
@pytest.mark.seeds(40)
def test_random_combinations(lib, device, seed):
    rng = random.Random(seed)
    queries, keys = (rng.choice([1, 40, 257, 600, 1100]) for _ in range(2))
    dtype = rng.choice([torch.bfloat16, torch.float16, torch.float32])
    q, k, v = make_qkv(device, 2, queries, keys, dim=24, value_dim=16, dtype=dtype)
    mask_shape = [rng.choice([1, size]) for size in (2, 4, queries, keys)][rng.randrange(5) :]
    bias = randn(device, *mask_shape, dtype=dtype)
    check(
        lib,
        q,
        k,
        v,
        causal=rng.random() < 0.5,
        mask=rng.choice([None, bias, bias > 0, bias.masked_fill(bias < 0, -math.inf)]),
        window=rng.choice([None, (rng.choice([-1, 0, 30, 700, 2**40]), rng.choice([-1, 0, 30, 700, 2**40]))]),
        softcap=rng.choice([None, 0.7, 30.0]),
        sinks=rng.choice([None, randn(device, 4, dtype=dtype)]),
    )


@pytest.mark.usefixtures("each_family")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("keys", [0, 2])
def test_a_row_with_no_key_has_its_sink_as_lse(lib, device, dtype, keys):
    sinks = torch.tensor([0.5, -3.0, 1e30, -math.inf], device=device)
    inputs = make_qkv(device, queries=5, keys=keys, dtype=dtype)
    out, lse = lib.attention(*inputs, causal=True, sinks=sinks, return_lse=True)
    assert (out[:, :3] == 0).all()
    assert torch.equal(lse[..., :3], sinks[:, None].expand(2, 4, 3))


@pytest.mark.usefixtures("each_family")
def test_a_hidden_score_above_the_softcap_changes_no_bit(lib, device):
    """It sends its whole tile the longer way to the tanh."""
    q, k, v = make_qkv(device, 2, 300, 300)
    options = {"softcap": 20.0, "mask": torch.arange(300, device=device) != 200}
    expected, _ = check(lib, q, k, v, **options)
    k[:, 200] *= 100
    assert torch.equal(check(lib, q, k, v, **options)[0], expected)


@pytest.mark.parametrize("softcap", [2e-38, 1e-3, 1e4, 3e38])
def test_any_softcap(lib, device, softcap):
    q, k, v = make_qkv(device)
    out, lse = lib.attention(q, k, v, softcap=softcap, return_lse=True)
    assert_matches(out, lse, q, k, v, softcap=softcap if softcap < 1e38 else None)


@pytest.mark.usefixtures("each_family")
@pytest.mark.parametrize("scale", [0.0, -0.125, 4.0, -1e30])
def test_any_scale_with_options(lib, device, scale):
    q, k, v = make_qkv(device, queries=200, keys=333)
    check(lib, q.round(), k.round(), v, scale=scale, window=(150, 3), mask=randn(device, 200, 333) > 0)


def test_the_reference_runs_on_any_device(lib, device):
    q, k, v = make_qkv(device)
    options = {"mask": randn(device, 70, 150), "window": (40, 9), "softcap": 5.0, "sinks": randn(device, 4)}
    assert_matches(*lib.attention(q, k, v, return_lse=True, strategy="reference", **options), q, k, v, **options)


def test_an_unbounded_window_is_no_window(lib, device):
    q, k, v = make_qkv(device)
    assert torch.equal(lib.attention(q, k, v, window=(-1, -1)), lib.attention(q, k, v))


def test_the_reference_holds_one_block_of_scores(lib, internal):
    class LargestTensor(torch.utils._python_dispatch.TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    sizes = []
    for length in (1024, 4096):
        q, k, v = make_qkv("cpu", 1, length, length, 1, 1, 8)
        with LargestTensor() as largest:
            call = internal("exact.call").Call(q, k, v, mask=torch.ones(length))
            internal("exact.reference").attend(call, torch.empty_like(q), None)
        sizes.append(largest.size)
    assert 0 < sizes[0] == sizes[1] < 1024**2
