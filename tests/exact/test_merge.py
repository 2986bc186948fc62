"""`merge_attention_states`."""

import math
import random

import pytest
import torch
from oracle import make_qkv, plain_attention, randn


def parts_of(lib, q, k, v, sizes, sinks=None):
    pieces = zip(k.split(sizes, 1), v.split(sizes, 1), [sinks] + [None] * len(sizes))
    return zip(*(lib.attention(q, keys, values, sinks=own, return_lse=True) for keys, values, own in pieces))


@pytest.mark.seeds(8)
def test_any_division_of_the_keys_gives_the_whole(lib, device, seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, 50]) for _ in range(rng.randint(0, 4))] + [7]
    q, k, v = make_qkv(device, 2, 5, sum(sizes), dtype=torch.float32)
    sinks = rng.choice([None, randn(device, 4)])
    expected = plain_attention(q.double(), k.double(), v.double(), sinks=sinks)
    merged = lib.merge_attention_states(*parts_of(lib, q, k, v, sizes, sinks))
    torch.testing.assert_close(merged, tuple(x.float() for x in expected))


def test_varlen_and_two_dimensional_parts(lib, device):
    outs, lses = randn(device, 3, 1, 5, 4, 8), randn(device, 3, 1, 4, 5, dtype=torch.float32)
    out, lse = lib.merge_attention_states(outs, lses)
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(lib.merge_attention_states(outs[:, 0], lses[:, 0]), (out[0], lse[0]))
    torch.testing.assert_close(lib.merge_attention_states(outs[:, 0, :, 2], lses[:, 0, 2]), (out[0, :, 2], lse[0, 2]))


def test_empty_and_huge_parts(lib, device):
    outs = torch.tensor([[math.nan, math.nan, 1, 1], [3, math.inf, 3, 3]], device=device)[..., None].requires_grad_()
    lses = torch.tensor([[-math.inf, -math.inf, 3e38, 3e38], [2, -math.inf, 3e38, -3e38]], device=device)
    out, lse = lib.merge_attention_states(outs, lses.requires_grad_())
    assert out.flatten().tolist() == [3, 0, 2, 1]
    assert lse.tolist() == pytest.approx([2, -math.inf, 3e38, 3e38])
    out.sum().backward()
    assert outs.grad[..., 0].tolist() == [[0, 0, 0.5, 1], [1, 0, 0.5, 0]]
    assert lses.grad.tolist() == [[0, 0, -0.5, 0], [0, 0, 0.5, 0]]


def test_opcheck_and_compile(lib, device, fresh_compiler):
    compiled = torch.compile(lib.merge_attention_states, fullgraph=True, dynamic=True)
    for queries in (5, 9):
        outs, lses = map(list, parts_of(lib, *make_qkv(device, 2, queries, 30), [10, 20]))
        torch.testing.assert_close(compiled(outs, lses), lib.merge_attention_states(outs, lses))
    torch.library.opcheck(lib.ops.merge_attention_states, ([x.requires_grad_() for x in outs], lses))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda out, lse: ([], []), ValueError, "outs has 0 parts"),
        (lambda out, lse: ([out, out], [lse]), ValueError, "outs has 2 parts and lses 1"),
        (lambda out, lse: (None, [lse]), TypeError, "outs is a NoneType"),
        (lambda out, lse: ([out], [None]), TypeError, r"lses\[0\] is a NoneType"),
        (lambda out, lse: ([out, out[:1]], [lse, lse]), ValueError, r"outs\[1\] has shape \(1, 5, 4, 8\)"),
        (lambda out, lse: ([out, out.half()], [lse, lse]), TypeError, r"outs\[1\] is float16"),
        (lambda out, lse: ([out], [lse.mT]), ValueError, r"lses\[0\] has shape \(2, 5, 4\); it must be \(2, 4, 5\)"),
        (lambda out, lse: ([out], [lse.half()]), TypeError, r"lses\[0\] is float16"),
    ],
)
def test_bad_input(lib, change, error, message):
    with pytest.raises(error, match=message):
        lib.merge_attention_states(*change(randn("cpu", 2, 5, 4, 8), torch.zeros(2, 4, 5)))
