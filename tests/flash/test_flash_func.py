"""`flash_attn_func`, the packed forms, and values that are hard for the split kernels."""

import math
import random

import pytest
import torch
from oracle import in_random_layout, make_qkv, per_key, randn
from ragged_oracle import random_options


@pytest.mark.edge
@pytest.mark.seeds(16)
def test_random_calls(flash, seed):
    rng = random.Random(seed)
    batch, queries, keys = rng.randint(1, 3), rng.choice([1, 1, 3, 25, 150]), rng.choice([1, 65, 257, 600])
    heads, kv_heads = rng.choice([(6, 2), (7, 1), (2, 2)])
    dtype = rng.choice([torch.bfloat16, torch.float16])
    inputs = make_qkv(flash.device, batch, queries, keys, heads, kv_heads, rng.choice([33, 64, 128]), dtype=dtype)
    options = random_options(rng, flash.device, batch, heads)
    result = flash.dense(*(in_random_layout(rng, x) for x in inputs), num_splits=rng.choice([0, 0, 1, 5]), **options)
    flash.assert_right(result, *inputs, **options)


@pytest.mark.edge
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(2, 300), (200, 300), (200, 70)])
def test_alibi(flash, causal, queries, keys, dtype):
    inputs = make_qkv(flash.device, 2, queries, keys, dtype=dtype)
    slopes = torch.tensor([[0.5, 0.25, 0.01, 0], [1, 0.1, 0.7, 0.004]], device=flash.device)
    options = {"causal": causal, "alibi_slopes": slopes, "softcap": 5.0}
    flash.assert_right(flash.dense(*inputs, **options), *inputs, **options)


@pytest.mark.edge
@pytest.mark.parametrize("num_splits", [1, 7])
def test_hard_values(flash, num_splits):
    def call(q, k, v, **options):
        return flash.dense(q, k, v, num_splits=num_splits, **options)

    q, k, v = make_qkv(flash.device, 1, 1, 1000, 1, 1, 128, dtype=torch.float16)
    out, lse = call(q * 0, k, torch.full_like(v, 2000))
    assert (out == 2000).all()
    assert lse.item() == pytest.approx(math.log(1000))
    inputs = (torch.ones_like(q), torch.full_like(k, -8192), v)
    torch.testing.assert_close(call(*inputs)[0][0], v.float().mean(1).half())
    assert torch.equal(
        call(q, k, v, softmax_scale=1e30)[0][0, 0, 0], v[0, (k[0, :, 0].float() @ q[0, 0, 0].float()).argmax(), 0]
    )

    q, k, v = make_qkv(flash.device, 1, 5, 2, 1, 1)
    out, lse = call(q * 0, k, per_key([1, 3], v), causal=True)
    assert out[0, :, 0, 0].tolist() == [0, 0, 0, 1, 2]
    assert lse[0, 0, :3].tolist() == [-math.inf] * 3


def test_empty_inputs(flash):
    for sizes in ((0, 1, 5), (2, 0, 5), (2, 1, 0)):
        q, k, v = make_qkv(flash.device, *sizes)
        for out, lse in (flash.dense(q, k, v), flash.dense(q, k, v, alibi_slopes=randn(flash.device, 4))):
            assert torch.equal(out, torch.zeros_like(q))
            assert torch.equal(lse, torch.full((len(q), 4, q.shape[1]), -math.inf, device=flash.device))


def test_packed_forms(lib, device):
    qkv, q = randn(device, 2, 50, 3, 2, 64), randn(device, 2, 50, 4, 64)
    offsets = torch.tensor([0, 30, 100], dtype=torch.int32, device=device)
    options = (0.0, 0.2, True, (9, 0), 4.0, torch.rand(2, device=device), True, True)
    wide = (*options[:5], torch.rand(4, device=device), *options[6:])
    flat, lengths = qkv.flatten(0, 1), (offsets, offsets, 70, 70)
    sinks, wide_sinks = {"s_aux": randn(device, 2)}, {"s_aux": randn(device, 4)}
    pairs = [
        (lib.flash_attn_qkvpacked_func(qkv, *options, **sinks), lib.flash_attn_func(*qkv.unbind(2), *options, **sinks)),
        (
            lib.flash_attn_kvpacked_func(q, qkv[:, :, 1:], *wide, **wide_sinks),
            lib.flash_attn_func(q, *qkv.unbind(2)[1:], *wide, **wide_sinks),
        ),
        (
            lib.flash_attn_varlen_qkvpacked_func(flat, offsets, 70, *options, **sinks),
            lib.flash_attn_varlen_func(*flat.unbind(1), *lengths, *options, **sinks),
        ),
        (
            lib.flash_attn_varlen_kvpacked_func(q.flatten(0, 1), flat[:, 1:], *lengths, *wide, **wide_sinks),
            lib.flash_attn_varlen_func(q.flatten(0, 1), *flat.unbind(1)[1:], *lengths, *wide, **wide_sinks),
        ),
    ]
    for packed, apart in pairs:
        assert packed[2] is None
        torch.testing.assert_close(packed[:2], apart[:2], rtol=0, atol=0)
