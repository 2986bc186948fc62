"""Every Hopper instance, whichever the plan would choose."""

import pytest
import torch
from oracle import check, make_qkv

from cute_kernels.instances import SM90_FORWARD

pytestmark = pytest.mark.gpu


@pytest.fixture(params=SM90_FORWARD, ids=lambda instance: instance.name)
def inputs(request, internal, monkeypatch):
    """Leaves the plan one instance, and makes inputs of its dtype and head sizes."""
    instance = request.param
    monkeypatch.setattr(internal("exact.sm90"), "SM90_FORWARD", (instance,))
    internal("exact.plan").make_plan.cache_clear()
    dtype = getattr(torch, instance.dtype)
    yield lambda *shape: make_qkv("cuda", *shape, instance.head_dim, instance.value_dim, dtype)
    internal("exact.plan").make_plan.cache_clear()


@pytest.mark.edge
@pytest.mark.parametrize("blocks", [1, 5])
def test_many_tiles_a_block(lib, internal, monkeypatch, inputs, blocks):
    """A GPU made to look small takes small problems through every turn of the tile order."""
    small = internal("_gpu").Gpu((9, 0), multiprocessors=blocks, l2_bytes=2**21)
    monkeypatch.setattr(internal("exact.ops"), "gpu_of", lambda device: small)
    for queries, keys in [(1, 1), (1, 900), (700, 1), (513, 513), (600, 130), (260, 777), (768, 640)]:
        for causal in (False, True):
            check(lib, *inputs(1, queries, keys, 7, 7), causal=causal)
    check(lib, *inputs(3, 300, 500, 4, 2), causal=True, scale=-3.0)


@pytest.mark.parametrize("causal", [False, True])
def test_repeats_bit_for_bit_on_a_full_gpu(lib, inputs, causal):
    q, k, v = inputs(6, 1100, 1300, 24, 8)
    out, lse = check(lib, q, k, v, causal=causal)
    for _ in range(20):
        again, lse_again = lib.attention(q, k, v, causal=causal, return_lse=True)
        assert torch.equal(again, out)
        assert torch.equal(lse_again, lse)
