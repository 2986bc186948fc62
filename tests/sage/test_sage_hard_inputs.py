"""Small inputs of the kinds that break other quantized attention, with their right results."""

import math

import pytest
import torch
from oracle import randn
from sage_oracle import BUDGET, FP16, exact_attention, head_errors, make_hnd, relative_l1


@pytest.fixture(params=BUDGET)
def name(request):
    return request.param


@pytest.fixture
def attend(lib, name):
    return getattr(lib, name)


def test_zero_channel_and_zero_queries(attend, name, device):
    q, k, v = make_hnd(device, 1, 512, 512, 2, 2, 128)
    v[..., 5] = 0
    out = attend(q, k, v)
    assert (out[..., 5] == 0).all()
    assert relative_l1(out, exact_attention(q, k, v)[0]) <= BUDGET[name]
    for zeroed in ((torch.zeros_like(q), k), (q, torch.zeros_like(k))):
        assert relative_l1(attend(*zeroed, v), v.double().mean(2, keepdim=True).expand_as(v)) <= BUDGET[name]


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.float16, 2000), (torch.bfloat16, 131072), (torch.bfloat16, 2.0**100)]
)
def test_values_and_sums_past_float16(attend, device, dtype, value):
    q, k, v = make_hnd(device, 1, 64, 4096, 1, 1, dtype=dtype)
    assert (attend(q.zero_(), k, v.fill_(value)) == value).all()


def test_channels_of_any_size(attend, name, device):
    q, k, v = make_hnd(device)
    sizes = 2.0 ** torch.linspace(-94, 95, 64, device=device)
    assert relative_l1(attend(q, k, (v * sizes).to(v.dtype)) / sizes, exact_attention(q, k, v)[0]) <= BUDGET[name]


@pytest.mark.edge
@pytest.mark.parametrize("smooth_k", [False, True])
def test_very_negative_scores_still_count(attend, name, device, dtype, smooth_k):
    q, k, v = make_hnd(device, 1, 1, 65, 1, 1, 128, dtype=dtype)
    out = attend(q.fill_(1), k.fill_(-8192), v, smooth_k=smooth_k)
    assert relative_l1(out, v.double().mean(2, keepdim=True)) <= BUDGET[name]


@pytest.mark.parametrize("place", [0, 5000, 16383])
def test_keys_far_below_a_sink_still_count(attend, device, place):
    q, k, v = (torch.zeros(1, 1, length, 128, dtype=torch.bfloat16, device=device) for length in (70, 16384, 16384))
    q[..., 0], k[:, :, place, 0], v[:, :, 1::8] = 1, 11, 1
    out = attend(q, k, v, sm_scale=1)
    torch.testing.assert_close(out, torch.full_like(out, 0.02686), rtol=0.04, atol=0)


@pytest.mark.parametrize(("height", "mean"), [(12, 0.5), (12, 8), (20, 0.5)])
def test_a_sink_over_131072_noisy_keys(attend, device, height, mean):
    q, k, v = make_hnd(device, 1, 32, 131072, 1, 1, 128)
    q[..., 0], k[..., 0], k[:, :, 0] = 128**0.5, 0, 0
    k[:, :, 0, 0] = height
    v += mean
    v[:, :, 0] = 0
    assert head_errors(attend(q, k, v), exact_attention(q, k, v)[0]) < 0.08


def test_a_key_of_one_channel_is_rounded_like_any_other(attend, device):
    """If all its columns were rounded one way, its score would be off by up to 0.2."""
    q, k, v = make_hnd(device, 1, 16, 128, 32, 32, 128)
    q[..., 0], k[..., 0], k[:, :, 0] = 128**0.5, 0, 0
    k[:, :, 0, 0] = torch.linspace(10, 25, 32)
    errors = attend(q, k, v, return_lse=True)[1] - exact_attention(q, k, v)[1]
    assert errors.mean(2).abs().max() < 0.05


def test_a_channel_that_dwarfs_the_others(attend, device):
    """Without the rotation, Q's other channels would be rounded to steps of 0.39, and the error would be 0.11."""
    q, k, v = make_hnd(device, 1, 256, 256, 1, 1, 128)
    q[..., 7], k[..., 7] = 50, 0
    assert head_errors(attend(q, k, v), exact_attention(q, k, v)[0]) < 0.08


@pytest.mark.parametrize("scale", [30, 1e4, 1e12, 1e30, -1e36])
def test_huge_scores_pick_the_best_key(attend, name, device, scale):
    _, k, v = make_hnd(device, 1, 300, 300, 2, 2)
    k = (8 * k / k.float().norm(dim=3, keepdim=True)).to(k.dtype)
    out, lse = attend(k * math.copysign(1, scale), k, v, sm_scale=scale, return_lse=True)
    assert relative_l1(out, v.double()) <= BUDGET[name]
    torch.testing.assert_close(lse, torch.full_like(lse, 64 * abs(scale)), rtol=0.01, atol=0)


@pytest.mark.edge
@pytest.mark.parametrize("keys", [1, 65, 256, 257])
def test_keys_past_the_end_do_not_count(attend, device, keys):
    q, k, v = make_hnd(device, keys=keys)
    out, lse = attend(q.zero_(), k, v.fill_(1), return_lse=True)
    assert (out == 1).all()
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(keys)))


@pytest.mark.edge
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", [60, 64, 128])
def test_garbage_past_the_end(attend, device, dtype, dim, causal):
    clean = make_hnd(device, 2, 503, 503, dim=dim, dtype=dtype)
    dirty = [x.new_full((2, x.shape[1], 640, 136), math.nan)[:, :, :503, :dim].copy_(x) for x in clean]
    assert torch.equal(attend(*dirty, is_causal=causal), attend(*clean, is_causal=causal))


@pytest.mark.edge
def test_causal_aligns_top_left_and_ignores_later_keys(attend, device):
    q, k, v = make_hnd(device, queries=2, keys=5)
    v[:] = torch.tensor([0, 1, 2, math.nan, math.inf])[:, None]
    out = attend(q.zero_(), k, v, is_causal=True)
    torch.testing.assert_close(out, torch.tensor([[0], [0.5]]).to(out).expand_as(out), rtol=0, atol=1e-6)


@pytest.mark.parametrize("operand", range(3))
def test_nan_shows_in_its_own_head_only(attend, device, operand):
    inputs = make_hnd(device, heads=2)
    inputs[operand][0, 1, 3, 7] = math.nan
    assert attend(*inputs).isnan().flatten(2).any(2).tolist() == [[False, True], [False, False]]


@pytest.mark.edge
@pytest.mark.parametrize("shape", [(0, 5, 7, 4, 2), (2, 0, 7, 4, 2), (2, 5, 0, 4, 2), (2, 5, 7, 0, 2), (2, 5, 7, 0, 0)])
def test_empty_input(attend, device, shape):
    batch, queries, _, heads, _ = shape
    out, lse = attend(*make_hnd(device, *shape, value_dim=32), is_causal=True, return_lse=True)
    assert torch.equal(out, out.new_zeros(batch, heads, queries, 32))
    assert torch.equal(lse, lse.new_full((batch, heads, queries), -math.inf))


def test_halves_merged_by_lse_equal_one_call(attend, name, device):
    q, k, v = make_hnd(device, keys=256)
    k[:, :, :128] += 0.5
    outs, lses = zip(*(attend(q, *half, return_lse=True) for half in zip(k.chunk(2, 2), v.chunk(2, 2))))
    merged = sum(out * (lse - torch.logaddexp(*lses)).exp()[..., None] for out, lse in zip(outs, lses))
    assert relative_l1(merged, exact_attention(q, k, v)[0]) <= BUDGET[name]


@pytest.mark.edge
@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (7, 1)])
def test_grouped_heads(attend, device, heads, kv_heads):
    q, k, v = make_hnd(device, heads=heads, kv_heads=kv_heads)
    v[:] = torch.arange(1, kv_heads + 1)[:, None, None]
    expected = (torch.arange(heads) // (heads // kv_heads) + 1)[:, None, None].to(q).expand_as(q)
    torch.testing.assert_close(attend(q, k, v), expected)


def test_offsets_past_32_bits(attend, device, dtype):
    """The buffer is 8 GiB, of which only the used pages are ever touched."""
    compact = [x.transpose(1, 2) for x in make_hnd(device, 1, 260, 260, 2, 2, 128, dtype=dtype)]
    buffer = torch.empty(260, 2**24, dtype=dtype, device=device)
    views = [buffer[None, :, 256 * i : 256 * (i + 1)].unflatten(2, (2, 128)).copy_(x) for i, x in enumerate(compact)]
    assert torch.equal(attend(*views, "NHD"), attend(*compact, "NHD"))


@pytest.mark.parametrize(("batch", "heads"), [(70000, 1), (1, 65536)])
def test_more_than_65535_sequences_or_heads(attend, name, device, batch, heads):
    q, k, v = make_hnd(device, batch, 2, 2, heads, heads, 16)
    out, exact = attend(q, k, v), exact_attention(q, k, v)[0]
    assert max(relative_l1(out, exact), relative_l1(out[-1, -1], exact[-1, -1])) <= BUDGET[name]


@pytest.mark.edge
def test_any_layout_gives_the_same_bits(attend, device, dtype):
    views = [
        lambda: randn(device, 2, 96, 96, 64, dtype=dtype).transpose(1, 2)[:, :2],
        lambda: randn(device, 1 + 2 * 2 * 96 * 64, dtype=dtype)[1:].view(2, 2, 96, 64),
        lambda: randn(device, 2, 2, 96, 65, dtype=dtype)[..., :64],
        lambda: randn(device, 2, 2, 64, 96, dtype=dtype).mT,
        lambda: randn(device, 1, 1, 96, 64, dtype=dtype).expand(2, 2, 96, 64),
    ]
    for view in views * 2:
        inputs = [view() for _ in range(3)]
        compact = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
        assert torch.equal(attend(*inputs), attend(*compact))
        assert all(map(torch.equal, inputs, compact))


@pytest.mark.parametrize("accumulator", ["fp16", "fp16+fp32"])
def test_float16_sums_take_large_values(lib, device, accumulator):
    q, k, v = make_hnd(device, 1, 64, 256, 1, 1, dtype=torch.float16)
    assert (getattr(lib, FP16)(q.zero_(), k, v.fill_(32768), pv_accum_dtype=accumulator) == 32768).all()
