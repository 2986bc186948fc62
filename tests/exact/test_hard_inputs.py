"""Small inputs of the kinds that break other attention libraries, with their right results."""

import math

import pytest
import torch
from oracle import check, make_qkv, per_key, randn

pytestmark = pytest.mark.usefixtures("each_family")


def assert_rows(out, values):
    """Every channel of query i holds values[i]."""
    torch.testing.assert_close(out, per_key(values, out), rtol=0, atol=0)


def test_zero_channel_and_zero_queries(lib, device):
    q, k, v = make_qkv(device, 1, 512, 512, 2, 2, 128)
    v[..., 5] = 0
    out, _ = check(lib, q, k, v)
    assert (out[..., 5] == 0).all()
    out = lib.attention(torch.zeros_like(q), k, v)
    torch.testing.assert_close(out, v.double().mean(1, keepdim=True).to(out).expand_as(out))


@pytest.mark.parametrize(("dtype", "value"), [(torch.float16, 2000), (torch.bfloat16, 131072)])
def test_sums_past_float16(lib, device, dtype, value):
    q, k, v = make_qkv(device, 1, 4096, 4096, 1, 1, dtype=dtype)
    assert (lib.attention(q.zero_(), k, v.fill_(value)) == value).all()


@pytest.mark.edge
def test_very_negative_scores_still_count(lib, device, dtype):
    q, k, v = make_qkv(device, 1, 1, 65, 1, 1, 128, dtype=dtype)
    out = lib.attention(q.fill_(1), k.fill_(-8192), v)
    torch.testing.assert_close(out, v.double().mean(1, keepdim=True).to(out))


@pytest.mark.edge
@pytest.mark.parametrize("keys", [1, 65, 256, 257])
def test_keys_past_the_end_do_not_count(lib, device, keys):
    q, k, v = make_qkv(device, keys=keys)
    out, lse = lib.attention(q.zero_(), k, v.fill_(1), return_lse=True)
    assert (out == 1).all()
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(keys)))


@pytest.mark.edge
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", [60, 64, 128, 256])
def test_garbage_past_the_end(lib, device, dim, causal):
    clean = make_qkv(device, 2, 503, 503, dim=dim)
    dirty = [x.new_full((2, 640, x.shape[2], 264), math.nan)[:, :503, :, :dim].copy_(x) for x in clean]
    assert torch.equal(lib.attention(*dirty, causal=causal), lib.attention(*clean, causal=causal))


@pytest.mark.edge
def test_causal_aligns_bottom_right(lib, device):
    q, k, v = make_qkv(device, queries=2, keys=5)
    assert_rows(lib.attention(q.zero_(), k, per_key(range(5), v), causal=True), [1.5, 2])


@pytest.mark.edge
@pytest.mark.parametrize("queries", [5, 300])
def test_rows_with_no_key(lib, device, queries):
    q, k, v = make_qkv(device, queries=queries, keys=2)
    out, lse = lib.attention(q.zero_(), k, per_key([1, 3], v), causal=True, return_lse=True)
    assert_rows(out, [0] * (queries - 2) + [1, 2])
    torch.testing.assert_close(lse, torch.tensor([0] * (queries - 2) + [1, 2]).log().to(lse).expand_as(lse))


@pytest.mark.edge
@pytest.mark.parametrize("shape", [(0, 5, 7, 4, 2), (2, 0, 7, 4, 2), (2, 5, 0, 4, 2), (2, 5, 7, 0, 2), (2, 5, 7, 0, 0)])
def test_empty_input(lib, device, shape):
    batch, queries, _, heads, _ = shape
    out, lse = lib.attention(*make_qkv(device, *shape, value_dim=32), causal=True, return_lse=True)
    assert torch.equal(out, out.new_zeros(batch, queries, heads, 32))
    assert torch.equal(lse, lse.new_full((batch, heads, queries), -math.inf))


def test_halves_merged_by_lse_equal_one_call(lib, device):
    q, k, v = make_qkv(device, keys=256)
    whole, whole_lse = lib.attention(q, k, v, return_lse=True)
    outs, lses = zip(*(lib.attention(q, *half, return_lse=True) for half in zip(k.chunk(2, 1), v.chunk(2, 1))))
    merged, lse = lib.merge_attention_states(outs, lses)
    torch.testing.assert_close(lse, whole_lse)
    torch.testing.assert_close(merged, whole, rtol=0, atol=torch.finfo(whole.dtype).eps * whole.abs().max().item())


@pytest.mark.edge
@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (7, 1)])
def test_grouped_heads(lib, device, heads, kv_heads):
    q, k, v = make_qkv(device, heads=heads, kv_heads=kv_heads)
    v[:] = torch.arange(1, kv_heads + 1)[:, None]
    expected = (torch.arange(heads) // (heads // kv_heads) + 1)[:, None].to(q).expand_as(q)
    torch.testing.assert_close(lib.attention(q, k, v), expected)


@pytest.mark.parametrize(("kept", "expected"), [([1, 0, 0, 0], 0), ([1, 0, 0, 1, 1], 7 / 3)])
def test_masks_are_honoured(lib, device, kept, expected):
    q, k, v = make_qkv(device, queries=3, keys=len(kept))
    mask = torch.tensor(kept, dtype=torch.bool, device=device)
    out = lib.attention(q.zero_(), k, per_key(range(len(kept)), v), mask=mask)
    assert_rows(out, [expected] * 3)


@pytest.mark.edge
def test_offsets_past_32_bits(lib, device):
    """The buffer is 8 GiB, of which only the used pages are ever touched."""
    compact = make_qkv(device, 1, 260, 260, 2, 2, 128)
    buffer = torch.empty(260, 2**24, dtype=torch.bfloat16, device=device)
    q, k, v, out = (buffer[None, :, 256 * i : 256 * (i + 1)].unflatten(2, (2, 128)) for i in range(4))
    for view, values in zip((q, k, v), compact):
        view.copy_(values)
    assert torch.equal(lib.attention(q, k, v, out=out), lib.attention(*compact))


@pytest.mark.gpu
def test_output_offsets_past_32_bits_without_tma(lib):
    q, k, v = make_qkv("cuda", 1, 260, 260, 1, 1, 256)
    out = torch.empty(1, 260, 1, 2**24, dtype=q.dtype, device="cuda")[..., :256]
    assert torch.equal(lib.attention(q, k, v, out=out), lib.attention(q, k, v))


@pytest.mark.parametrize(("batch", "heads"), [(70000, 1), (1, 65536)])
def test_more_than_65535_sequences_or_heads(lib, device, batch, heads):
    check(lib, *make_qkv(device, batch, 2, 2, heads, heads, 16), causal=True)


@pytest.mark.edge
def test_misaligned_views(lib, device):
    shifted = [randn(device, 1 + 2 * 70 * 2 * 64)[1:].view(2, 70, 2, 64) for _ in range(3)]
    narrowed = [randn(device, 2, 70, 2, 65)[..., :64] for _ in range(3)]
    for q, k, v in (shifted, narrowed, make_qkv(device)):
        check(lib, q, k, v)


@pytest.mark.edge
def test_a_plan_is_not_reused_for_another_layout(lib, device):
    for _ in range(2):
        check(lib, *(randn(device, 2, 96, 96, 64) for _ in range(3)))
        check(lib, *(randn(device, 2, 96, 96, 64).transpose(1, 2) for _ in range(3)))
        check(lib, *(randn(device, 1 + 2 * 96 * 96 * 64)[1:].view(2, 96, 96, 64) for _ in range(3)))
