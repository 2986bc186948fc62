"""The flop counter, `torch.fx`, selective checkpointing and result layouts treat our functions like torch's SDPA."""

from functools import partial

import pytest
import torch
from oracle import make_qkv, randn
from torch._dynamo import compiled_autograd
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count


def heads_first(inputs):
    return [x.transpose(1, 2) for x in inputs]


def varlen(lib, q, k, v):
    offsets = (torch.arange(3, dtype=torch.int32, device=q.device) * x.shape[1] for x in (q, k))
    return lib.flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), *offsets, 70, 150)


WITH_GRADIENTS = {
    "attention": lambda lib, *x: lib.attention(*x, causal=True),
    "drop-in": lambda lib, *x: lib.scaled_dot_product_attention(*heads_first(x)),
    "flash": lambda lib, *x: lib.flash_attn_func(*x),
    "deterministic": lambda lib, *x: lib.flash_attn_func(*x, deterministic=True),
    "varlen": varlen,
}
WITHOUT_GRADIENTS = {
    "kvcache": lambda lib, *x: lib.flash_attn_with_kvcache(*x),
    "sageattn": lambda lib, *x: lib.sageattn(*heads_first(x)),
}


@pytest.mark.parametrize("name", WITH_GRADIENTS | WITHOUT_GRADIENTS)
def test_flops_are_counted_as_torch_counts_its_own(lib, device, name):
    inputs = [x.requires_grad_() for x in make_qkv(device, 2, 70, 150, 4, 4, 64, 32)]
    shapes = [x.shape for x in heads_first(inputs)]
    with FlopCounterMode(display=False) as counter:
        out = (WITH_GRADIENTS | WITHOUT_GRADIENTS)[name](lib, *inputs)
    assert counter.get_total_flops() == sdpa_flop_count(*shapes)
    if name in WITH_GRADIENTS:
        with FlopCounterMode(display=False) as counter:
            out.sum().backward()
        assert counter.get_total_flops() == sdpa_backward_flop_count((2, 4, 70, 32), *shapes)


def test_varlen_flops_follow_the_offsets(lib):
    q, offsets = randn("cpu", 30, 2, 8), torch.tensor([0, 10, 30], dtype=torch.int32)
    with FlopCounterMode(display=False) as counter:
        lib.flash_attn_varlen_func(q, q, q, offsets, offsets, 20, 20)
    assert counter.get_total_flops() == 4 * 2 * 8 * (10**2 + 20**2)


def merged(lib, q, k, v):
    parts = [lib.attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(50), slice(50, None))]
    return lib.merge_attention_states([x[0] for x in parts], [x[1] for x in parts])[0]


TRACED = {
    **WITH_GRADIENTS,
    **WITHOUT_GRADIENTS,
    "merged": merged,
    "kvpacked": lambda lib, q, k, v: lib.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), causal=True),
    "matrices": lambda lib, *x: lib.softmax_attention(*(y[0, :, 0].float() for y in x), 0.1),
    "named": lambda lib, *x: lib.sageattn_qk_int8_pv_fp16_cuda(*x, "NHD"),
}


@pytest.mark.parametrize("name", TRACED)
def test_fx_traces_it(lib, device, name):
    def function(q, k, v):
        return TRACED[name](lib, q, k, v) * 2

    inputs = make_qkv(device, 2, 70, 150, 4, 4)
    assert torch.equal(torch.fx.symbolic_trace(function)(*inputs), function(*inputs))


@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_a_selective_checkpoint_saves_the_result(lib, device, exact_calls, name):
    leaves = [x.requires_grad_() for x in make_qkv(device, 2, 70, 150, 4, 4)]

    def block(*inputs):
        return WITH_GRADIENTS[name](lib, *(x.sin() for x in inputs)).cos().sum()

    expected = torch.autograd.grad(block(*leaves), leaves)
    policies = [(lib.forward_ops(), 1), ([], 2)] + [([lib.ops.attention.default], 1)] * (name == "flash")
    for saved, runs in policies:
        exact_calls.clear()
        contexts = partial(create_selective_checkpoint_contexts, saved)
        found = torch.autograd.grad(checkpoint(block, *leaves, use_reentrant=False, context_fn=contexts), leaves)
        assert len(exact_calls) == runs
        assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("leading", [(), (4,), (2, 4), (3, 2, 4)])
def test_the_drop_in_s_result_is_laid_out_like_its_query(lib, fresh_compiler, device, leading, compiled):
    function = lib.scaled_dot_product_attention
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    q, k = (randn(device, *leading, rows, 64, dtype=torch.bfloat16).requires_grad_() for rows in (70, 150))
    out = function(q, k, k)
    assert out.is_contiguous()
    assert torch.autograd.grad(out, q, out)[0].is_contiguous()
    if len(leading) == 2:
        for other in (q.transpose(1, 2).contiguous().transpose(1, 2), torch.cat([q, q], 2)[:, :, :70]):
            side_by_side = function(other, k, k)
            assert side_by_side.transpose(1, 2).is_contiguous()
            assert torch.equal(side_by_side, out)


@pytest.mark.parametrize("name", ["attention", "varlen"])
def test_compiled_autograd_takes_an_eager_forward_pass(lib, fresh_compiler, name):
    leaves = [x.requires_grad_() for x in make_qkv("cpu", 2, 70, 150, 4, 4)]
    expected = torch.autograd.grad(WITH_GRADIENTS[name](lib, *leaves).sum(), leaves)
    with compiled_autograd._enable(torch.compile(backend="eager")):
        WITH_GRADIENTS[name](lib, *leaves).sum().backward()
    assert all(torch.equal(x.grad, y) for x, y in zip(leaves, expected))
