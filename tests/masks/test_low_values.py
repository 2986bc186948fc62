"""Masks of 0 and a large negative number: they skip tiles only where that changes nothing."""

import math
import random
from functools import partial

import pytest
import torch
from gradient_oracle import gradients
from mask_oracle import as_mask, check_both_passes, patchy
from oracle import make_qkv, plain_attention, randn, relative_l2

LOWS = [(torch.bfloat16, torch.finfo(torch.bfloat16).min), (torch.float32, -1e9), (torch.float16, -1e4)]
each_low = pytest.mark.parametrize(("mask_dtype", "low"), LOWS, ids=["finfo.min", "-1e9", "-1e4"])
pytestmark = [pytest.mark.edge, pytest.mark.usefixtures("always_listed")]


def assert_like_float64(flash, inputs, mask, given=None, **options):
    """Plain attention in 16 bits would lose the scores beside such values, so it sets no bar here."""
    given = mask if given is None else given
    ours = partial(flash.lib.attention, mask=given, return_lse=True, strategy=flash.strategy, **options)
    plain, grads = partial(plain_attention, mask=mask, **options), [torch.randn_like(inputs[0])]
    (out, lse), (exact, exact_lse) = ours(*inputs), plain(*(x.double() for x in inputs))
    rounding = torch.finfo(out.dtype).eps
    assert relative_l2(out, exact) < max(rounding, 2e-6)
    torch.testing.assert_close(lse.double(), exact_lse, rtol=2e-5, atol=2e-5)
    for found, wanted in zip(gradients(ours, inputs, grads), gradients(plain, inputs, grads, torch.double)):
        assert relative_l2(found, wanted) < max(rounding, 2e-6)


@each_low
@pytest.mark.parametrize("prepared", [False, True])
def test_tiles_of_low_values_are_not_read(trainer, mask_dtype, low, prepared):
    q, k, v = make_qkv(trainer.device, 1, 260, 520, 2, 1)
    kept = (torch.arange(520, device=q.device) >= 384) & (randn(q.device, 260, 520) > -1)
    mask = as_mask(kept, mask_dtype, low)
    mask = trainer.lib.prepare_mask(mask) if prepared else mask
    check_both_passes(trainer, q, k, v, mask, kept)
    if trainer.place != "cpu":
        v[:, :384] = math.nan
        attend = partial(trainer.lib.attention, mask=mask, return_lse=True, strategy=trainer.strategy)
        assert all(x.isfinite().all() for x in (*attend(q, k, v), *gradients(attend, (q, k, v), [q])))


@each_low
@pytest.mark.parametrize("causal", [False, True])
def test_a_row_that_is_wholly_low(trainer, mask_dtype, low, causal):
    """Left padding: as rows of a full mask, or as keys that are all that a causal row sees."""
    places = torch.arange(300, device=trainer.device)
    kept = places >= 140 if causal else (places >= 140) & (places <= places[:, None])
    inputs, mask = make_qkv(trainer.device, 1, 300, 300, 2, 1), as_mask(kept, mask_dtype, low)
    assert_like_float64(trainer, inputs, mask, causal=causal)
    assert_like_float64(trainer, inputs, mask, trainer.lib.prepare_mask(mask), causal=causal)


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_wholly_low_rows_in_other_kernels(flash, dtype, queries):
    flash.strategy = flash.strategy.replace("sm90", "auto")
    inputs = make_qkv(flash.device, 4, queries, 700, 2, 1, dtype=dtype)
    levels = torch.tensor([0, -1e4, -1e9, torch.finfo(torch.float64).min], dtype=torch.float64, device=flash.device)
    mask = levels[:3, None, None, None].float().expand(3, 1, 1, 700)
    assert_like_float64(flash, [x[:3] for x in inputs], mask)
    out = flash.lib.attention(*inputs, mask=levels[:, None, None, None], strategy=flash.strategy)
    torch.testing.assert_close(out[3], inputs[2][3].double().mean(0).expand_as(out[3]).to(dtype), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("mask_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_rows_at_the_lowest_number_keep_their_gradients(flash, dtype, mask_dtype):
    """Left padding, as transformers masks it."""
    places = torch.arange(150, device=flash.device)
    mask = as_mask((places >= 40) & (places <= places[:, None]), mask_dtype, torch.finfo(mask_dtype).min)
    assert_like_float64(flash, make_qkv(flash.device, 1, 150, 150, 2, 1, dtype=dtype), mask)


@pytest.mark.seeds(6)
def test_random_low_masks_in_float32(flash, seed):
    rng = random.Random(seed)
    queries, keys, (mask_dtype, low) = rng.randint(130, 300), rng.randint(130, 300), LOWS[seed % len(LOWS)]
    inputs = make_qkv(flash.device, 1, queries, keys, 2, 1, rng.choice([40, 128]), dtype=torch.float32)
    kept = patchy(rng, flash.device, (1, 2, queries, keys)) & patchy(rng, flash.device, (1, 2, queries, 1))
    mask = as_mask(kept, mask_dtype, low).masked_fill(~patchy(rng, flash.device, kept.shape), -math.inf)
    assert_like_float64(flash, inputs, mask, **rng.choice([{}, {"causal": True}, {"window": (100, 30)}]))


@each_low
@pytest.mark.parametrize("keys", [20, 152])
def test_a_short_call_lists_no_tiles_and_keeps_wholly_low_rows(flash, patch_plans, mask_dtype, low, keys):
    patch_plans("exact.masks.plan", "MIN_WORK_TO_SKIP", math.inf)
    places = torch.arange(keys, device=flash.device)
    mask = as_mask((places >= keys // 4) & (places <= places[:, None]), mask_dtype, low)
    dtype = torch.bfloat16 if mask_dtype == torch.float32 else mask_dtype
    assert_like_float64(flash, make_qkv(flash.device, 2, keys, keys, 2, 1, dtype=dtype), mask)


def test_a_sink_outweighs_a_wholly_low_row(flash):
    inputs, mask = make_qkv(flash.device), as_mask(randn(flash.device, 70, 1) > 0, torch.float32, -1e9)
    assert_like_float64(flash, inputs, mask, sinks=randn(flash.device, 4))


def test_a_learned_mask_with_wholly_low_rows(flash):
    inputs = [*make_qkv(flash.device, 2, 70, 150, 2, 1), as_mask(randn(flash.device, 70, 1) > 0, torch.float32, -1e9)]
    inputs[3], grads = inputs[3].repeat(1, 150), [torch.randn_like(inputs[0])]
    found = gradients(lambda *x: [flash.lib.attention(*x[:3], mask=x[3], strategy=flash.strategy)], inputs, grads)
    exact = gradients(lambda *x: plain_attention(*x[:3], mask=x[3]), inputs, grads, torch.double)
    assert relative_l2(found[3], exact[3]) < 2**-7


def test_a_score_that_outweighs_a_low_value_counts(trainer):
    q, k, v = make_qkv(trainer.device, 1, 260, 520, 2, 1)
    q[:, 5], k[:, 100] = 40, 40
    mask = as_mask(torch.arange(520, device=q.device) >= 384, torch.float32, -1e4)
    out = trainer.lib.attention(q, k, v, mask=mask, strategy=trainer.strategy)
    torch.testing.assert_close(out[0, 5], v[0, 100].expand(2, -1))
    attend = partial(trainer.lib.attention, mask=mask, return_lse=True, strategy=trainer.strategy)
    grad_v = gradients(attend, (q, k, v), [torch.ones_like(q)])[2]
    torch.testing.assert_close(grad_v[0, 100], torch.full_like(grad_v[0, 100], 2))
