"""Heads of more than 256 columns, which take the deep kernels."""

import math
import random
from functools import partial

import pytest
import torch
from gradient_oracle import assert_gradients, check_gradients
from mask_oracle import as_mask, check_both_passes, check_forward, patchy
from oracle import assert_close_to, in_random_layout, make_qkv, plain_attention, randn
from ragged_oracle import expected, padded, random_options, turned

pytestmark = pytest.mark.edge
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("dim", "value_dim"), [(512, 512), (576, 512), (1280, 1280), (300, 20), (64, 700)])
def test_both_passes(flash, dim, value_dim, dtype):
    inputs = make_qkv(flash.device, 1, 40, 100, 2, 1, dim, value_dim, dtype)
    check_forward(flash, *inputs, None, causal=True)
    check_gradients(flash, *inputs, causal=True)


@pytest.mark.seeds(9)
def test_random_options(flash, listing, seed):
    rng = random.Random(seed)
    queries, keys, dim = rng.choice([3, 70, 150]), rng.randint(40, 200), rng.choice([257, 384, 512, 520])
    q, k, v = make_qkv(flash.device, 1, queries, keys, 2, 1, dim, rng.choice([dim, 400]), DTYPES[seed % 3])
    kept = patchy(rng, q.device, (1, rng.choice([1, 2]), queries, keys))
    mask = rng.choice([kept, as_mask(kept, q.dtype) + randn(q.device, keys, dtype=q.dtype)])
    options = rng.choice([{}, {"window": (50, 10)}, {"softcap": 3.0, "sinks": randn(q.device, 2), "causal": True}])
    check_both_passes(flash, *(in_random_layout(rng, x) for x in (q, k, v)), mask, **options)


@pytest.mark.parametrize("name", ["q", "v"])
def test_float32_channels_far_apart_in_one_slice(flash, name):
    q, k, v = make_qkv(flash.device, 1, 20, 70, 1, 1, 400, dtype=torch.float32)
    if name == "q":
        q[..., 200], k[..., 200], q[..., 201], k[..., 201] = 1e9, 0, 0, 1e9
    else:
        v[..., 300] *= 1e-12
    out, exact = (
        flash.lib.attention(q, k, v, strategy=flash.strategy),
        plain_attention(q.double(), k.double(), v.double())[0],
    )
    assert ((out - exact).norm(dim=1) / exact.norm(dim=1)).max() < 1e-5


@pytest.mark.parametrize(("dim", "value_dim", "keys"), [(130, 70, 450), (190, 190, 64), (640, 600, 70), (768, 8, 130)])
def test_float32_teams_and_clusters_of_each_size(flash_kernels, dim, value_dim, keys):
    """A team takes whole rounds of steps and a short last one, and then further tiles."""
    if flash_kernels.strategy == "sm80":
        pytest.skip("only Hopper has them")
    inputs = make_qkv(flash_kernels.device, 1, 140, keys, 3 if dim < 200 else 1, 1, dim, value_dim, torch.float32)
    check_forward(flash_kernels, *inputs, None, window=(300, 20))
    check_gradients(flash_kernels, *inputs, window=(300, 20))


@pytest.mark.parametrize("masked", [False, True])
def test_each_pass_over_v_draws_all_tiles_from_the_counter(flash_kernels, patch_plans, masked):
    patch_plans("exact.dense.plan", "_is_uneven", lambda *_: True)
    inputs = make_qkv(flash_kernels.device, 150 if flash_kernels.device == "cuda" else 14, 100, 100, 1, 1, 64, 512)
    check_forward(flash_kernels, *inputs, randn(flash_kernels.device, 100, 100) > -1 if masked else None, causal=True)


def test_a_learned_mask(flash):
    inputs = make_qkv(flash.device, 2, 40, 70, 1, 1, 320)
    check_gradients(flash, *inputs, ["mask"], mask=randn(flash.device, 40, 70))


@pytest.mark.parametrize("dtype", DTYPES[::2], ids=str)
def test_dropout(lib, flash, dtype):
    q, k, v = inputs = make_qkv(flash.device, 1, 70, 100, 2, 1, 320, dtype=dtype)
    options = {"dropout_p": 0.25, "seed": torch.tensor([7], device=q.device), "return_lse": True}
    identity = torch.eye(100, device=q.device)[None, :, None]
    weights = lib.ops.attention(q.float() * 0, k.float(), identity, strategy="reference", **options)[0]
    ours = partial(lib.ops.attention, strategy=flash.strategy, **options)
    plain = partial(plain_attention, dropout=(weights.transpose(1, 2) > 0) / 0.75)
    emulated = flash.place == "emulated"
    assert_close_to(ours(*inputs)[0], plain(q.double(), k.double(), v.double())[0], plain(*inputs)[0], emulated)
    assert_gradients(ours, plain, inputs, emulated=emulated)


@pytest.mark.seeds(9)
def test_varlen_and_caches(flash, seed):
    rng = random.Random(seed)
    dim, value_dim = rng.choice([(512, 512), (512, 512), (264, 72), (576, 520)])
    page_size, splits, queries = rng.choice([None, 5, 16]), rng.choice([0, 0, 3]), rng.choice([1, 1, 20])
    options, sizes = random_options(rng, flash.device, 3, 2), (2, 1, dim, value_dim, DTYPES[seed % 3])
    flash.check_varlen(*flash.sequences([(1, 150), (140, 90), (3, 0)], *sizes), page_size, splits, **options)
    flash.check_kvcache(*flash.sequences([(queries, x) for x in (5, 300, 0)], *sizes), page_size, splits, **options)


def test_varlen_gradients(flash):
    lengths = [(70, 90), (5, 3), (33, 33)]
    parts = flash.sequences(lengths, 2, 1, 400)
    offsets, sizes = [flash.offsets(x) for x in parts[:2]], [[pair[side] for pair in lengths] for side in (0, 1, 1)]

    def plain(*inputs):
        return expected(*(x.split(own) for x, own in zip(inputs, sizes)), causal=True)

    assert_gradients(lambda *x: flash.varlen(*x, *offsets, 70, 90, causal=True), plain, [*map(torch.cat, parts)])


def test_appends_and_turns_every_column(flash):
    (q,), (k,), (v,) = flash.sequences([(1, 20)], 2, 1, 1280, 1100)
    angles = torch.rand(20, 640, device=flash.device) * 6
    k_cache, v_cache = padded([k[:-1]]), padded([v[:-1]])
    rotary = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": False}
    flash.kvcache(q[None], k_cache, v_cache, k[None, -1:], v[None, -1:], cache_seqlens=19, **rotary)
    torch.testing.assert_close(k_cache[0, 19:20], turned(k[-1:], angles.cos(), angles.sin(), [19], False).to(k.dtype))
    assert torch.equal(v_cache[0, :20], v)


def test_all_slices_choose_the_same_key(flash):
    """Scores so large that their rounding picks the key must round alike for every column of the output."""
    q, k, v = make_qkv(flash.device, 1, 130, 64, 1, 1, 1024)
    k = torch.stack([k[0, 0, :, torch.randperm(1024)] for _ in range(64)])[None]
    v = torch.arange(64.0).to(v)[None, :, None, None].expand_as(v).contiguous()
    out = flash.lib.attention(q[..., :1].expand_as(q).contiguous(), k * 1.3, v, 1e9, strategy=flash.strategy)
    assert torch.equal(out, out[..., :1].expand_as(out))
    assert not math.isnan(out.sum())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES[::2], ids=str)
@pytest.mark.parametrize("dim", [192, 512, 1024, 1280])
def test_repeats_bit_for_bit_on_a_full_gpu(lib, dim, dtype):
    inputs = [x.requires_grad_() for x in make_qkv("cuda", 2, 1100, 1300, 8, 2, dim, dtype=dtype)]

    def both_passes():
        out = lib.flash_attn_func(*inputs, causal=True, deterministic=True)
        return out, *torch.autograd.grad(out, inputs, inputs[0])

    first = both_passes()
    with torch.no_grad():
        assert_close_to(
            first[0],
            *(plain_attention(*(x.to(y) for x in inputs), causal=True)[0] for y in (torch.double, dtype)),
        )
    for _ in range(5):
        assert all(map(torch.equal, both_passes(), first))
