"""Dropout. Equal scores and a V of ones on its diagonal show which weights a seed keeps."""

from functools import partial

import pytest
import torch
from gradient_oracle import assert_gradients
from oracle import assert_close_to, make_qkv, plain_attention, randn
from torch.utils.checkpoint import checkpoint


def seeded(function, *inputs, **options):
    torch.manual_seed(7)
    return function(*inputs, **options)


def revealed(lib, device, batch, queries, keys, heads, share):
    """(B, H, Sq, Sk), from the PyTorch implementation."""
    q, k, _ = make_qkv(device, batch, queries, keys, heads, 1, 8, dtype=torch.float32)
    v = torch.eye(keys, device=device)[None, :, None].expand(batch, -1, -1, -1)
    return seeded(lib.flash_attn_func, q * 0, k, v, share, strategy="reference").transpose(1, 2) > 0


@pytest.mark.edge
@pytest.mark.parametrize(
    ("queries", "keys", "dim", "options"),
    [
        (140, 200, 64, {}),
        (70, 250, 128, {"causal": True, "window_size": (90, -1)}),
        (2, 250, 128, {"window_size": (200, -1), "num_splits": 2}),
        (70, 70, 256, {"num_splits": 1, "softcap": 4.0}),
    ],
)
def test_both_passes_drop_the_same_weights(trainer, queries, keys, dim, options):
    inputs = make_qkv(trainer.device, 2, queries, keys, 2, 1, dim)
    factors = revealed(trainer.lib, trainer.device, 2, queries, keys, 2, 0.25).float() / 0.75
    ours = partial(seeded, trainer.lib.flash_attn_func, dropout_p=0.25, return_attn_probs=True, **options)
    ours = partial(ours, strategy=trainer.strategy)
    named = {"causal": "causal" in options, "window": options.get("window_size"), "softcap": options.get("softcap")}
    plain = partial(plain_attention, dropout=factors, **named)
    assert_close_to(ours(*inputs)[0], plain(*(x.double() for x in inputs))[0], plain(*inputs)[0])
    assert_gradients(ours, plain, inputs)


@pytest.mark.edge
def test_varlen_drops_what_a_batch_would(trainer):
    q, k, v = make_qkv(trainer.device, 2, 70, 100, 2, 1)
    factors = revealed(trainer.lib, trainer.device, 2, 70, 100, 2, 0.5).float() * 2

    def ours(q, k, v):
        offsets = [trainer.ints([0, size, 2 * size]) for size in (70, 100)]
        inputs = (*(x.flatten(0, 1) for x in (q, k, v)), *offsets, 70, 100, 0.5)
        return [seeded(trainer.lib.flash_attn_varlen_func, *inputs, strategy=trainer.strategy).view(q.shape)]

    plain = partial(plain_attention, dropout=factors)
    assert_close_to(ours(q, k, v)[0], plain(q.double(), k.double(), v.double())[0], plain(q, k, v)[0])
    assert_gradients(ours, plain, (q, k, v), through_lse=False)


@pytest.mark.parametrize("dtype", [torch.half, torch.float])
def test_the_drop_in_with_a_mask(lib, flash, dtype):
    inputs, mask = make_qkv(flash.device, 2, 70, 150, 2, 2, dtype=dtype), randn(flash.device, 2, 1, 1, 150) > 0
    factors = revealed(lib, flash.device, 2, 70, 150, 2, 0.5).float() * 2

    def ours(*inputs):
        return [
            seeded(lib.scaled_dot_product_attention, *(x.transpose(1, 2) for x in inputs), mask, 0.5).transpose(1, 2)
        ]

    assert_gradients(
        ours, partial(plain_attention, mask=mask, dropout=factors), inputs, False, flash.place == "emulated"
    )


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_weights_are_dropped_independently(lib, share):
    kept = revealed(lib, "cpu", 8, 256, 256, 8, share).double()
    deviations = (kept - (1 - share)) / (share * (1 - share)) ** 0.5
    shifted = [deviations.roll(step, dim) for dim in range(4) for step in (1, 2, 4)]
    # The four corners of a rectangle share their rows' and their columns' words.
    shifted.append(deviations.roll(1, 2) * deviations.roll(1, 3) * deviations.roll((1, 1), (2, 3)))
    for other in (1, deviations.roll((1, 1), (2, 3)), deviations.roll((1, -1), (2, 3)), *shifted):
        assert abs((deviations * other).sum()) < 4.5 * kept.numel() ** 0.5
    for dim in (2, 3):
        lines = deviations.movedim(dim, 2)
        assert (lines @ lines.mT).triu(1).square().sum() / (64 * 128 * 255 * 256) == pytest.approx(1, abs=0.02)
        assert deviations.sum(dim).var() / 256 == pytest.approx(1, abs=0.05)


def test_follows_the_generator_and_keeps_the_lse(lib, device):
    attend = partial(lib.flash_attn_func, *make_qkv(device), return_attn_probs=True)
    first, second = seeded(attend, 0.2), attend(0.2)
    assert torch.equal(seeded(attend, 0.2)[0], first[0])
    assert not torch.equal(second[0], first[0])
    torch.testing.assert_close(first[1], attend(0.0)[1])
    assert not attend(1.0)[0].any()


def test_repeated_calls_of_the_drop_in_follow_the_generator(lib, device):
    inputs = [x.transpose(1, 2).requires_grad_() for x in make_qkv(device, 2, 70, 100, 2, 2)]

    def step():
        out = lib.scaled_dot_product_attention(*inputs, dropout_p=0.3)
        return out, *torch.autograd.grad(out.sum(), inputs[1:])

    first, second, again = seeded(step), step(), seeded(step)
    assert all(map(torch.equal, first, again))
    assert not any(map(torch.equal, first, second))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(lib, device, reentrant):
    inputs, found = make_qkv(device), []
    for wrap in (lambda function, *x: function(*x), partial(checkpoint, use_reentrant=reentrant)):
        leaves = [x.clone().requires_grad_() for x in inputs]
        seeded(wrap, lib.flash_attn_func, *leaves, 0.3).square().sum().backward()
        found.append([x.grad for x in leaves])
    assert all(map(torch.equal, *found))


def test_compiled_calls_draw_anew_and_keep_their_seed_for_the_backward_pass(lib, device, fresh_compiler):
    q, k, _ = make_qkv(device, 1, 32, 64, 1, 1)
    v = torch.eye(64).to(q)[None, :, None].requires_grad_()
    compiled = torch.compile(partial(lib.flash_attn_func, dropout_p=0.5), fullgraph=True)
    first, second = compiled(q * 0, k, v), compiled(q * 0, k, v)
    assert not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), v)[0][0, :, 0, 0], first.sum(1)[0, 0])


@pytest.mark.parametrize("budget", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("entry", ["flash", "varlen", "drop-in", "checkpointed"])
def test_a_memory_budget_does_not_draw_again(lib, device, fresh_compiler, entry, budget):
    q, k, _ = make_qkv(device, 1, 32, 64, 1, 1)
    values = [torch.eye(64).to(q)[None, :, None].requires_grad_() for _ in range(2)]
    offsets = [torch.tensor([0, size], dtype=torch.int32, device=device) for size in (32, 64)]
    attend = {
        "flash": lambda *x: lib.flash_attn_func(*x, 0.5),
        "varlen": lambda *x: lib.flash_attn_varlen_func(*(y[0] for y in x), *offsets, 32, 64, 0.5)[None],
        "drop-in": lambda *x: lib.scaled_dot_product_attention(*(y.transpose(1, 2) for y in x), None, 0.5).transpose(
            1, 2
        ),
        "checkpointed": lambda *x: checkpoint(lib.flash_attn_func, *x, 0.5, use_reentrant=False),
    }[entry]

    def two_layers(q, k, values):
        # torch's own dropout comes first, since the compiler draws all of its seeds with the first one's settings.
        zeros = torch.nn.functional.dropout(q, 0.5) * 0
        return [attend(zeros, k, v * 1) for v in values]

    with torch._functorch.config.patch(activation_memory_budget=budget):
        outs = torch.compile(two_layers, fullgraph=True)(q, k, values)
        grads = torch.autograd.grad(sum(out.sum() for out in outs), values)
    assert not torch.equal(*outs)
    assert all(torch.equal(grad[0, :, 0, 0], out.sum(1)[0, 0]) for grad, out in zip(grads, outs))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_draws_anew(lib, fresh_compiler, strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return lib.flash_attn_func(q, k, v, 0.5)

    inputs = make_qkv("cpu")
    program = torch.export.export(Layer(), inputs, strict=strict).module()
    assert torch.equal(seeded(program, *inputs), seeded(Layer(), *inputs))
    assert not torch.equal(program(*inputs), program(*inputs))


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_anew(lib):
    q, k, _ = make_qkv("cuda", 1, 32, 64, 1, 1)
    graph, outs = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        v = torch.eye(64, device="cuda", dtype=q.dtype)[None, :, None].requires_grad_()
        out = lib.flash_attn_func(q * 0, k, v, 0.5)
        (grad,) = torch.autograd.grad(out.sum(), v)
    for _ in range(2):
        graph.replay()
        assert torch.equal(grad[0, :, 0, 0], out.sum(1)[0, 0])
        outs.append(out.clone())
    assert not torch.equal(*outs)
