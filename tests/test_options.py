"""Masks, windows, softcap, sinks and float32: the PyTorch implementation runs them, and the kernel refuses them."""

import math
import random

import pytest
import torch
from oracle import check, make_qkv, randn


@pytest.mark.parametrize("case", range(40))
def test_random_combinations(lib, device, case):
    rng = random.Random(case)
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
        strategy="auto" if device == "cpu" else "reference",
        causal=rng.random() < 0.5,
        mask=rng.choice([None, bias, bias > 0, bias.masked_fill(bias < 0, -math.inf)]),
        window=rng.choice([None, (rng.choice([-1, 0, 30, 700, 2**40]), rng.choice([-1, 0, 30, 700, 2**40]))]),
        softcap=rng.choice([None, 0.7, 30.0]),
        sinks=rng.choice([None, randn(device, 4, dtype=dtype)]),
    )


@pytest.mark.parametrize("keys", [0, 2])
def test_a_row_with_no_key_has_its_sink_as_lse(lib, keys):
    sinks = torch.tensor([0.5, -3.0, 1e30, -math.inf])
    out, lse = lib.attention(*make_qkv("cpu", queries=5, keys=keys), causal=True, sinks=sinks, return_lse=True)
    assert (out[:, :3] == 0).all()
    assert torch.equal(lse[..., :3], sinks[:, None].expand(2, 4, 3))


@pytest.mark.parametrize("place", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_options_without_a_kernel_are_refused_by_name(lib, place):
    function = lib.explain if place == "meta" else lib.attention
    q, k, v = make_qkv(place)
    options = {"mask": randn(place, 150) > 0, "window": (8, 0), "softcap": 30.0, "sinks": randn(place, 4)}
    for name, value in options.items():
        with pytest.raises(NotImplementedError, match=f"no GPU kernel for {name}"):
            function(q, k, v, **{name: value})
    with pytest.raises(NotImplementedError, match="float32"):
        function(q.float(), k.float(), v.float())
    with pytest.raises(NotImplementedError, match="sm80"):
        function(q, k, v, strategy="sm80")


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
            internal("exact.ops").compute(internal("exact.problem").Call(q, k, v, mask=torch.ones(length)))
        sizes.append(largest.size)
    assert 0 < sizes[0] == sizes[1] < 1024**2
