"""Mask tensors in both passes and in a decode, on each family of kernels."""

import math
import random
from functools import partial

import pytest
import torch
from gradient_oracle import assert_gradients, check_gradients, gradients
from mask_oracle import as_mask, check_both_passes, check_forward, patchy
from oracle import in_random_layout, make_qkv, plain_attention, randn

MASK_DTYPES = [torch.bool, torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.edge
@pytest.mark.seeds(12)
def test_random_masks(trainer, listing, seed):
    rng = random.Random(seed)
    queries, keys = (rng.choice([256, 320, rng.randint(40, 330)]) for _ in range(2))
    q, k, v = make_qkv(trainer.device, 2, queries, keys, 2, rng.choice([1, 2]), rng.choice([40, 64, 128, 160]))
    shape = [rng.choice([1, size, size, size]) for size in (2, 2, queries, keys)]
    mask = as_mask(patchy(rng, q.device, shape), MASK_DTYPES[seed % 4])
    if mask.is_floating_point() and seed % 3 == 0:
        mask += randn(q.device, *shape).mul(4).round().div(4)
    mask = rng.choice([mask, mask.mT.contiguous().mT, in_random_layout(rng, mask)])
    check_both_passes(trainer, q, k, v, mask, **rng.choice([{}, {}, {"causal": True}, {"window": (100, 30)}]))


@pytest.mark.edge
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("length", [192, 197])
@pytest.mark.parametrize("mask_dtype", MASK_DTYPES[1:], ids=str)
@pytest.mark.parametrize("heads", [1, 4], ids=["in place", "copied"])
def test_a_bias_along_either_dimension(flash, mask_dtype, length, transposed, heads):
    bias = randn(flash.device, length, length).mul(4).round().div(4).to(mask_dtype)
    check_both_passes(flash, *make_qkv(flash.device, 1, length, length, heads, 1), bias.T if transposed else bias)


@pytest.mark.edge
@pytest.mark.parametrize("mask_dtype", MASK_DTYPES[:2], ids=str)
def test_neither_pass_reads_hidden_tiles(trainer, always_listed, patch_plans, mask_dtype):
    # The packed kernels have one list for all queries.
    patch_plans("exact.plan", "beats_dense", lambda *_: False)
    if trainer.place == "cpu":
        pytest.skip("the reference reads all of a mask tensor")
    inputs = q, _, _ = make_qkv(trainer.device, 1, 500, 520, 2, 1)
    kept = torch.ones(500, 520, dtype=torch.bool, device=q.device)
    # All kernels' tiles end at 384.
    kept[:384], kept[:, :384] = False, False
    attend = partial(trainer.lib.attention, mask=as_mask(kept, mask_dtype), return_lse=True, strategy=trainer.strategy)
    grads = [torch.randn_like(q)]
    expected = [attend(*inputs)[0], *gradients(attend, inputs, grads)]
    for x in inputs:
        x[:, :384] = math.nan
    for found, wanted in zip([attend(*inputs)[0], *gradients(attend, inputs, grads)], expected):
        torch.testing.assert_close(found, wanted)
        assert not found[:, :384].any()


@pytest.mark.edge
@pytest.mark.parametrize(
    "shape", [(1, 4, 70, 130), (3, 4, 70, 130), (3, 1, 1, 130), (4, 70, 1), (70, 130), (130,), (4, 1, 1), ()], ids=str
)
def test_a_learned_mask_of_any_shape(flash, listing, shape):
    q, k, v = make_qkv(flash.device, 3, 70, 130, 4, 2, 72, 136)
    # With a sink, a value that a whole row shares has a gradient too.
    options = {"sinks": randn(q.device, 4) + 4, "causal": len(shape) % 2 == 0}
    check_gradients(flash, q, k, v, ["mask"], mask=randn(q.device, *shape) if shape else q.new_zeros(()), **options)


def test_a_learned_mask_s_gradient_repeats_and_is_the_kernels(flash_kernels, patch_plans):
    patch_plans("exact.backward.reference", "differentiate", None)
    inputs = [*make_qkv(flash_kernels.device, 5, 100, 100, 2, 2), randn(flash_kernels.device, 2, 100, 100)]

    def attend(q, k, v, bias):
        return [flash_kernels.lib.attention(q, k, v, mask=bias, strategy=flash_kernels.strategy)]

    grads = [torch.randn_like(inputs[0])]
    first = gradients(attend, inputs, grads)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert all(map(torch.equal, gradients(attend, inputs, grads), first))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.edge
@pytest.mark.parametrize("learned", [False, True])
def test_dropout_with_skipped_tiles(lib, trainer, always_listed, learned):
    q, k, v = make_qkv(trainer.device, 2, 200, 250, 2, 1)
    kept = patchy(random.Random(1), q.device, (2, 1, 200, 250))
    options = {"dropout_p": 0.25, "seed": torch.tensor([7], device=q.device), "return_lse": True}
    identity = torch.eye(250, device=q.device)[None, :, None].expand(2, -1, -1, -1)
    weights = lib.ops.attention(q.float() * 0, k.float(), identity, strategy="reference", **options)[0]
    factors = (weights.transpose(1, 2) > 0) / 0.75

    def ours(q, k, v, mask=kept):
        return lib.ops.attention(q, k, v, mask=mask, strategy=trainer.strategy, **options)

    def plain(q, k, v, mask=kept):
        return plain_attention(q, k, v, mask=mask, dropout=factors)

    assert_gradients(ours, plain, [q, k, v, *[as_mask(kept, q.dtype) + randn(q.device, 200, 250)] * learned])


@pytest.mark.edge
@pytest.mark.seeds(24)
def test_few_queries(flash, seed):
    """With "sm90" they would stay on the dense kernel."""
    rng, flash.strategy = random.Random(seed), flash.strategy.replace("sm90", "auto")
    queries, keys, kv_heads = rng.choice([1, 1, 2, 5, 13]), rng.choice([1024, rng.randint(1, 1500)]), rng.choice([1, 2])
    dtype = torch.float32 if seed % 6 == 5 else torch.bfloat16
    q, k, v = make_qkv(flash.device, 2, queries, keys, 4, kv_heads, rng.choice([64, 128, 256]), dtype=dtype)
    shape = [*(rng.choice([1, size]) for size in (2, 4, queries)), keys]
    mask = as_mask(patchy(rng, q.device, shape), MASK_DTYPES[seed % 4])
    if mask.is_floating_point():
        mask += randn(q.device, *shape).mul(4).round().div(4)
    options = rng.choice([{}, {"causal": True}, {"window": (300, 0)}, {"softcap": 3.0, "sinks": randn(q.device, 4)}])
    if flash.place != "cpu" and dtype != torch.float32 and queries * 4 // kv_heads <= 32:
        assert "heads together" in str(
            flash.lib.explain(q, k, v, mask=mask, strategy=flash.strategy, capability=(9, 0))
        )
    check_forward(flash, q, k, v, mask, **options)
    check_forward(flash, q, k, v, flash.lib.prepare_mask(mask), mask, **options)


@pytest.mark.edge
@pytest.mark.parametrize("mask_dtype", MASK_DTYPES[:2], ids=str)
def test_a_decode_reads_only_the_filled_part_of_a_static_cache(flash_kernels, mask_dtype):
    flash_kernels.strategy = flash_kernels.strategy.replace("sm90", "auto")
    q, k, v = make_qkv(flash_kernels.device, 3, 1, 2048, 8, 2, 128)
    kept = torch.arange(2048, device=q.device) < flash_kernels.ints([0, 70, 600])[:, None, None, None]
    mask = as_mask(kept, mask_dtype)
    expected = check_forward(flash_kernels, q, k, v, mask)
    for index, filled in enumerate((0, 128, 640)):
        k[index, filled:], v[index, filled:] = math.nan, math.nan
    assert torch.equal(flash_kernels.lib.attention(q, k, v, mask=mask, strategy=flash_kernels.strategy), expected)
