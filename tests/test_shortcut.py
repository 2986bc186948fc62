"""Eager calls without options take a shorter way, which must not show."""

import random
from functools import partial

import pytest
import torch
from oracle import in_random_layout, make_qkv, poisoned_memory
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.gpu


def both_passes(function, inputs, grad):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return function(*inputs), out, *torch.autograd.grad(out, leaves, grad)


@pytest.mark.edge
@pytest.mark.seeds(30)
def test_it_gives_the_op_s_bits(lib, internal, monkeypatch, seed):
    rng = random.Random(seed)
    sizes = [rng.choice(x) for x in ([1, 2], [0, 1, 70, 300], [90, 300], [4], [1, 2, 4], [64, 128, 40], [64, 24])]
    inputs = make_qkv("cuda", *sizes, rng.choice([torch.bfloat16, torch.half, torch.float]))
    inputs = [in_random_layout(rng, x) if rng.random() < 0.2 else x for x in inputs]
    causal, scale = rng.choice([False, True]), rng.choice([None, 0.3])
    function = partial(lib.attention, causal=causal, scale=scale)
    if seed % 3 == 1:
        function = partial(lib.flash_attn_func, causal=causal, softmax_scale=scale)
    if seed % 3 == 2:
        inputs = [x.transpose(1, 2) for x in inputs]
        function = partial(lib.scaled_dot_product_attention, is_causal=causal, scale=scale, enable_gqa=True)
    grad = torch.randn_like(function(*inputs))
    grad = rng.choice([grad, grad.contiguous(), in_random_layout(rng, grad)])
    with poisoned_memory():
        short = both_passes(function, inputs, grad)
        for module in ("exact.api", "exact.sdpa", "ragged.api"):
            monkeypatch.setattr(internal(module), "attend_plainly", lambda *arguments: None)
        long = both_passes(function, inputs, grad)
    assert all(map(torch.equal, short, long))


def test_both_passes_take_it(lib, internal, monkeypatch):
    inputs = make_qkv("cuda", 2, 70, 70, 4, 4, 64)
    for module in ("exact.api", "exact.sdpa", "ragged.api"):
        monkeypatch.setattr(internal(module), "dispatch", None)
    monkeypatch.setattr(internal("backward.plain"), "_through_op", None)
    for function in (lib.attention, lib.flash_attn_func, lib.scaled_dot_product_attention):
        assert len(both_passes(function, inputs, torch.randn_like(inputs[0]))) == 5


@pytest.mark.parametrize(
    "unpack",
    [lambda x: x.mT.contiguous().mT, lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)],
    ids=["transposed", "misaligned"],
)
def test_saved_tensors_may_come_back_in_another_layout(lib, unpack):
    inputs = make_qkv("cuda", 2, 70, 70, 4, 4, 64)
    run = partial(both_passes, lib.attention, inputs, torch.randn_like(inputs[0]))
    expected = run()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), unpack):
        assert all(map(torch.equal, run(), expected))


@pytest.mark.parametrize("name", ["attention", "flash_attn_func", "scaled_dot_product_attention"])
def test_a_checkpoint_may_be_recomputed_the_long_way(lib, name):
    """With as many heads as rows, only the values would show a transposed tensor."""
    leaves, function = [x.requires_grad_() for x in make_qkv("cuda", 1, 16, 16, 16, 16)], getattr(lib, name)
    grad, out = torch.randn_like(leaves[0]), checkpoint(function, *leaves, use_reentrant=False)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        found = torch.autograd.grad(out, leaves, grad)
    assert all(map(torch.equal, found, torch.autograd.grad(function(*leaves), leaves, grad)))


@pytest.mark.parametrize("given", [torch.bfloat16, torch.half, torch.float])
def test_autocast_still_casts(lib, given):
    inputs = make_qkv("cuda", dtype=given)
    lib.attention(*inputs)
    with torch.autocast("cuda", torch.bfloat16):
        out = lib.attention(*inputs)
    assert out.dtype == torch.bfloat16
    assert torch.equal(out, lib.attention(*(x.bfloat16() for x in inputs)))


def test_known_layouts_do_not_excuse_bad_arguments(lib):
    q, k, v = make_qkv("cuda", 1, 8, 8, 4, 2, 64)
    lib.attention(q, k, v, 1.0, causal=True)
    for arguments, options, error in (
        ((q, k, v, True), {"causal": True}, TypeError),
        ((q, k, v, 1.0), {"causal": 1.0}, TypeError),
        ((q, k.cpu(), v, 1.0), {"causal": True}, ValueError),
        ((q, k, v.to_sparse(), 1.0), {"causal": True}, TypeError),
    ):
        with pytest.raises(error, match="it must be"):
            lib.attention(*arguments, **options)
    heads_first = [x.transpose(1, 2) for x in (q, k, v)]
    lib.scaled_dot_product_attention(*heads_first, enable_gqa=True)
    with pytest.raises(ValueError, match="must broadcast"):
        lib.scaled_dot_product_attention(*heads_first)
