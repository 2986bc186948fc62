"""`sageattn_varlen`."""

import itertools
import math
import random

import pytest
import sage_oracle as oracle
import torch
from oracle import poisoned_memory, randn


def packed(device, query_offsets, key_offsets, dim=64, dtype=torch.bfloat16):
    q = randn(device, query_offsets[-1], 4, dim, dtype=dtype)
    k, v = (randn(device, key_offsets[-1], 2, dim, dtype=dtype) for _ in range(2))
    offsets = (torch.tensor(x, dtype=torch.int32, device=device) for x in (query_offsets, key_offsets))
    return q, k, v, *offsets, query_offsets[-1], key_offsets[-1]


def sequences(arguments):
    """Each one's number, its rows, and its Q, K and V as (1, H, S, D)."""
    q, k, v, *offsets = arguments[:5]
    for index, (rows, keys) in enumerate(
        zip(*(itertools.starmap(slice, itertools.pairwise(x.tolist())) for x in offsets))
    ):
        yield index, rows, [x.transpose(0, 1)[None] for x in (q[rows], k[keys], v[keys])]


def check(lib, capability, arguments, causal=False, scale=None, smooth_k=True):
    with poisoned_memory():
        out, quantized = lib.sageattn_varlen(*arguments, causal, scale, smooth_k, return_quantized=True)
    fp8, hopper = capability != (8, 0), capability == (9, 0)
    recipe = (fp8, 128, 3, 448) if hopper else (fp8, 64, 0, 2.25)
    options = {"causal": causal, "scale": scale, "smooth_k": smooth_k, "smooth_v": fp8, "small_mean": 1 / 4}
    expected = torch.zeros_like(out, dtype=torch.float64)
    for index, rows, inputs in sequences(arguments):
        filled = all(x.numel() for x in inputs)
        assert (quantized[index] == filled).all()
        if filled:
            expected[rows] = oracle.recipe(*inputs, *recipe, **options)[0][0].transpose(0, 1)
            exact = oracle.exact_attention(*inputs, scale, causal)[0]
            assert oracle.head_errors(out[None, rows].transpose(1, 2), exact).max() <= (0.08 if fp8 else 0.04)
    oracle.assert_follows_recipe(out, expected, fp8)
    assert (out[expected.abs().sum((1, 2)) == 0] == 0).all()


@pytest.mark.edge
@pytest.mark.seeds(6)
def test_random_problems(lib, guarded, device, seed):
    choose = random.Random(seed).choice
    lengths, count = [0, 1, 5, 64, 127, 128, 129, 300, 512, 513, 1100], choose([1, 3, 7])
    offsets = ([*itertools.accumulate([0, 200] + [choose(lengths) for _ in range(count)])] for _ in range(2))
    arguments = packed(device, *offsets, choose([20, 64, 96, 128]), choose([torch.float16, torch.bfloat16]))
    check(lib, guarded, arguments, choose([False, True]), choose([None, 0.07]), choose([False, True]))


@pytest.mark.edge
def test_empty_sequences(lib, guarded, device):
    check(lib, guarded, packed(device, [0, 0, 3, 5], [0, 4, 4, 9]))
    for offsets in (([0], [0]), ([0, 0], [0, 4]), ([0, 4], [0, 0])):
        out = lib.sageattn_varlen(*packed(device, *offsets))
        assert torch.equal(out, out.new_zeros(offsets[0][-1], 4, 64))


@pytest.mark.edge
def test_nothing_outside_a_sequence_reaches_it(lib, guarded, device):
    q, k, v, offsets, _, *lengths = packed(device, [0, 70, 700, 760, 800], [0, 70, 700, 760, 800])
    offsets = offsets[1:-1].long()
    clean = lib.sageattn_varlen(q, k, v, offsets, offsets, *lengths)
    for tensor in (q, k, v):
        tensor[:70] = tensor[700:] = math.nan
    out = lib.sageattn_varlen(q, k, v, offsets, offsets, *map(torch.tensor, lengths))
    assert torch.equal(out[:700], clean[:700])
    assert not torch.cat([out[:70], out[760:]]).any()


def test_a_zero_channel_and_values_past_float16(lib, guarded, device):
    q, k, v, *rest = packed(device, [0, 70, 700], [0, 600, 700])
    v.fill_(131072)[..., 5] = 0
    assert torch.equal(lib.sageattn_varlen(q.zero_(), k, v, *rest), v[:, :1].expand_as(q))


def test_offsets_past_32_bits(lib, guarded, device):
    """The buffer is 8 GiB, of which only the used pages are ever touched."""
    arguments = packed(device, [0, 200, 260], [0, 200, 260])
    buffer = torch.empty(260, 3, 2**24 // 3 // 8 * 8, dtype=torch.bfloat16, device=device)
    views = [buffer[:, i, : x[0].numel()].view(x.shape).copy_(x) for i, x in enumerate(arguments[:3])]
    assert torch.equal(lib.sageattn_varlen(*views, *arguments[3:]), lib.sageattn_varlen(*arguments))


@pytest.mark.gpu
def test_70000_sequences(lib):
    offsets = list(range(0, 140001, 2))
    q, k, v, *rest = packed("cuda", offsets, offsets)
    exact, _ = oracle.exact_attention(*(x.unflatten(0, (-1, 2)).transpose(1, 2) for x in (q, k, v)))
    out = lib.sageattn_varlen(q, k, v, *rest).unflatten(0, (-1, 2)).transpose(1, 2)
    assert max(oracle.relative_l1(out, exact), oracle.relative_l1(out[-1], exact[-1])) <= 0.012


BAD_OFFSETS = [[0, 900, 300], [-5, 10, 600], [0, 2**31 - 1, 600], [600, 0, 600], [0, -(2**31), 601]]


@pytest.mark.parametrize("offsets", BAD_OFFSETS)
def test_checked_offsets_name_the_entry(lib, monkeypatch, device, offsets):
    if device == "cuda":
        monkeypatch.setenv("ATTENTION_CHECK", "1")
    q, k, v, good, _, *lengths = packed(device, [0, 300, 600], [0, 300, 600])
    with pytest.raises(ValueError, match=r"cu_seqlens_k\[[01]\] is -?\d+; it must be from \d+ to 600"):
        lib.sageattn_varlen(q, k, v, good, good.new_tensor(offsets), *lengths)


@pytest.mark.gpu
@pytest.mark.edge
def test_unchecked_offsets_give_what_the_exact_function_does(lib, guarded):
    arguments = packed("cuda", [0, 300, 600], [0, 300, 600])
    padded = [0, 300, 600, -1, -1, -1]
    for offsets in [*itertools.product([[0, 300, 600], *BAD_OFFSETS], BAD_OFFSETS), (padded, padded)]:
        for sides in (offsets, offsets[::-1]):
            bad = (*arguments[:3], *map(arguments[3].new_tensor, sides), 600, 600)
            with poisoned_memory():
                out, quantized = lib.sageattn_varlen(*bad, return_quantized=True)
            torch.testing.assert_close(out, lib.flash_attn_varlen_func(*bad), rtol=0.01, atol=0.004, equal_nan=True)
            assert not quantized.any()
    check(lib, guarded, arguments)


@pytest.mark.edge
@pytest.mark.parametrize("causal", [False, True])
def test_each_sequence_has_its_own_verdicts(lib, guarded, device, causal):
    arguments = packed(device, [0, 300, 700, 900], [0, 500, 700, 1000], 128)
    arguments[0][300:700, 2:] *= 60
    arguments[1][999, 0] = 1000
    with poisoned_memory():
        out, quantized = lib.sageattn_varlen(*arguments, causal, return_quantized=True)
    assert quantized.int().tolist() == [[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1]]
    for index, rows, inputs in sequences(arguments):
        errors = oracle.head_errors(out[None, rows].transpose(1, 2), oracle.exact_attention(*inputs, None, causal)[0])
        assert (errors <= torch.where(quantized[index], 0.08, 0.004)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_many_tiles_for_each_block(lib, guarded, causal):
    offsets = [*itertools.accumulate([0, 3000, 1, 0, 192, 2500, 700] * 3)]
    check(lib, guarded, packed("cuda", offsets, offsets, 128), causal)


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "quantizes"), [(256, False), (16384, True)])
def test_it_quantizes_only_long_sequences(lib, length, quantizes):
    offsets = list(range(0, 65537, length))
    arguments = (*packed("cuda", offsets, offsets, 128)[:5], length, length)
    out, quantized = lib.sageattn_varlen(*arguments, return_quantized=True)
    exact = lib.flash_attn_varlen_func(*arguments)
    assert (quantized == quantizes).all()
    assert 0.01 < oracle.relative_l1(out.float(), exact) < 0.04 if quantizes else torch.equal(out, exact)


def test_wide_heads_are_exact(lib, device):
    arguments = packed(device, [0, 70, 200], [0, 70, 200], 192)
    out, quantized = lib.sageattn_varlen(*arguments, True, attn_mask=None, return_quantized=True)
    assert torch.equal(out, lib.flash_attn_varlen_func(*arguments, causal=True))
    assert not quantized.any()


@pytest.mark.parametrize(
    ("index", "change", "error", "message"),
    [
        (0, lambda x: x[None], ValueError, r"q has shape .* \(total, H, D\)"),
        (3, lambda x: x.float(), TypeError, "cu_seqlens_q is float32; it must be int32 or int64"),
        (3, lambda x: x.tolist(), TypeError, "cu_seqlens_q is a list"),
        (4, lambda x: x[1:], ValueError, r"cu_seqlens_k has shape \(2,\); it must be \(3,\)"),
        (5, lambda x: None, TypeError, "max_seqlen_q is None; it must be an integer"),
    ],
)
def test_bad_input(lib, device, index, change, error, message):
    arguments = list(packed(device, [0, 3, 6], [0, 3, 6]))
    arguments[index] = change(arguments[index])
    with pytest.raises(error, match=message):
        lib.sageattn_varlen(*arguments)


def test_opcheck_compile_and_gradients(lib, device):
    torch.compiler.reset()
    compiled = torch.compile(lib.sageattn_varlen, fullgraph=True, dynamic=True, backend="aot_eager")
    for offsets in ([0, 30, 130], [0, 7, 100, 333]):
        q, *others = packed(device, offsets, offsets)
        options = ("sageattn_varlen", False, True, None, True, False, True, "per_thread", "", False, *others[4:])
        torch.library.opcheck(lib.ops.sageattn, (q, *others[:2], None, *others[2:4], None, None, *options, None))
        out = compiled(q.requires_grad_(), *others)
        assert torch.equal(out, lib.sageattn_varlen(q, *others))
        with pytest.raises(NotImplementedError, match="sageattn has no backward"):
            out.sum().backward()


@pytest.mark.gpu
def test_graph_replays_on_new_offsets(lib, guarded, monkeypatch):
    monkeypatch.setenv("ATTENTION_CHECK", "1")
    arguments, graph = packed("cuda", [0, 30, 900], [0, 700, 900]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = lib.sageattn_varlen(*arguments)
    arguments[3][1], arguments[4][1] = 600, 100
    graph.replay()
    assert torch.equal(out, lib.sageattn_varlen(*arguments))
