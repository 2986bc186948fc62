"""Each fault in a `flash_attn_*` call gets an error that names it, and leaves the cache as it was."""

import math

import pytest
import torch
from oracle import make_qkv, randn


def ints(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def varlen_call(device):
    q, k, v = (x[0] for x in make_qkv(device, 1, 9, 20))
    offsets = {"cu_seqlens_q": ints(device, [0, 4, 9]), "cu_seqlens_k": ints(device, [0, 5, 20])}
    return {"q": q, "k": k, "v": v, **offsets, "max_seqlen_q": 5, "max_seqlen_k": 15}


def cache_call(device):
    q, k, v = make_qkv(device, 2, 3, 3)
    caches = {name: randn(device, 4, 16, 2, 64) for name in ("k_cache", "v_cache")}
    tables = {name: randn(device, 20, 8) for name in ("rotary_cos", "rotary_sin")}
    return {"q": q, "k": k, "v": v, **caches, **tables, "cache_seqlens": ints(device, [13, 5])}


def changed(call, changes):
    """A function changes a value, and a list stands for an index tensor."""
    device = call["q"].device
    return call | {
        name: new(call.get(name, call["q"])) if callable(new) else ints(device, new) if isinstance(new, list) else new
        for name, new in changes.items()
    }


def each(faults):
    return pytest.mark.parametrize(("changes", "error", "message"), faults, ids=[fault[2] for fault in faults])


@pytest.fixture(autouse=True)
def checked_indices(monkeypatch):
    monkeypatch.setenv("ATTENTION_CHECK", "1")


@each(
    [
        ({"q": None}, TypeError, "q is a NoneType"),
        ({"q": lambda x: x[0]}, ValueError, r"q has shape \(70, 4, 64\); it must be \(B, S, H, D\)"),
        ({"k": lambda x: x[:1]}, ValueError, "k has batch size 1; it must be 2"),
        ({"k": lambda x: x.to("meta")}, ValueError, "k is on meta"),
        ({"v": lambda x: x.half()}, TypeError, "v is float16; it must be bfloat16"),
        ({"q": lambda x: x[:, :, :3]}, ValueError, "2 heads; that must divide q's 3"),
        ({"dropout_p": -0.1}, ValueError, "dropout_p is -0.1"),
        ({"softmax_scale": math.inf}, ValueError, "softmax_scale is inf"),
        ({"causal": "no"}, TypeError, "causal is 'no'"),
        ({"window_size": 5}, TypeError, "window_size is 5"),
        ({"window_size": (3, -2)}, ValueError, r"window_size is \(3, -2\)"),
        ({"softcap": -1.0}, ValueError, "softcap is -1.0"),
        ({"softcap": math.nan}, ValueError, "softcap is nan"),
        ({"alibi_slopes": lambda q: q.new_ones(3, 4)}, ValueError, r"alibi_slopes has shape \(3, 4\)"),
        ({"alibi_slopes": [1, 1, 1, 1]}, TypeError, "alibi_slopes is int32"),
        ({"s_aux": lambda q: q.new_ones(2)}, ValueError, r"s_aux has shape \(2,\); it must be \(4,\)"),
        ({"s_aux": 1.0}, TypeError, "s_aux is a float"),
        ({"num_splits": 257}, ValueError, "num_splits is 257"),
        ({"num_splits": 2**70}, ValueError, "num_splits is"),
        ({"num_splits": 1.0}, TypeError, "num_splits is 1.0"),
        ({"strategy": "fast"}, ValueError, "strategy is 'fast'"),
    ]
)
def test_func(lib, device, changes, error, message):
    with pytest.raises(error, match=message):
        lib.flash_attn_func(**changed(dict(zip("qkv", make_qkv(device))), changes))


@each(
    [
        ({"k": lambda x: x[None]}, ValueError, r"k has shape .* \(total, H, D\)"),
        ({"cu_seqlens_q": None}, TypeError, "cu_seqlens_q is a NoneType"),
        ({"cu_seqlens_q": lambda x: x.long()}, TypeError, "cu_seqlens_q is int64; it must be int32"),
        ({"cu_seqlens_q": []}, ValueError, r"cu_seqlens_q has shape \(0,\)"),
        ({"cu_seqlens_k": [0, 20]}, ValueError, r"cu_seqlens_k has shape \(2,\); it must be \(3,\)"),
        ({"cu_seqlens_q": [0, 4, 10]}, ValueError, r"cu_seqlens_q\[2\] is 10"),
        ({"cu_seqlens_k": [6, 5, 20]}, ValueError, r"cu_seqlens_k\[1\] is 5"),
        ({"max_seqlen_q": 5.0}, TypeError, "max_seqlen_q is 5.0"),
        ({"max_seqlen_k": -7}, ValueError, "max_seqlen_k is -7"),
        ({"block_table": [[0], [0]]}, ValueError, r"k has shape .* \(pages, page_size, H, D\)"),
        (
            {"k": lambda x: x.view(2, 10, 2, 64), "v": lambda x: x.view(2, 10, 2, 64), "block_table": [[0], [1]]},
            ValueError,
            r"cu_seqlens_k\[2\] gives a length of 15; block_table has room for 10",
        ),
    ]
)
def test_varlen(lib, device, changes, error, message):
    with pytest.raises(error, match=message):
        lib.flash_attn_varlen_func(**changed(varlen_call(device), changes))


@each(
    [
        ({"v": None}, TypeError, "v is a NoneType"),
        ({"k": lambda x: x[0]}, ValueError, r"k has shape \(3, 2, 64\)"),
        ({"v": lambda x: x[:, :2]}, ValueError, r"v has shape \(2, 2, 2, 64\); it must be \(2, 3, 2, 64\)"),
        ({"k": lambda x: x.float()}, TypeError, "k is float32"),
        ({"v_cache": lambda x: x[:3]}, ValueError, "v_cache has 3 slots"),
        ({"k_cache": lambda x: x[:1], "v_cache": lambda x: x[:1]}, ValueError, "k_cache has 1 slots"),
        ({"v_cache": lambda x: x[:1].expand_as(x)}, ValueError, "v_cache has strides"),
        ({"v_cache": lambda x: x.clone().requires_grad_()}, ValueError, "v_cache requires gradients"),
        ({"k": None, "v": None}, ValueError, "rotary_cos and rotary_sin were given without k and v"),
        ({"rotary_sin": None}, ValueError, "only one of rotary_cos and rotary_sin"),
        ({"rotary_sin": lambda x: x[:, :4]}, ValueError, r"rotary_sin has shape \(20, 4\)"),
        ({"rotary_cos": lambda x: x.repeat(1, 5)}, ValueError, r"rotary_cos has shape \(20, 40\)"),
        ({"rotary_cos": lambda x: x[:15], "rotary_sin": lambda x: x[:15]}, ValueError, "rotary_cos needs 16 rows"),
        ({"cache_seqlens": None}, ValueError, "cache_seqlens is None"),
        ({"cache_seqlens": 2**31}, ValueError, "cache_seqlens is 2147483648"),
        ({"cache_seqlens": 14}, ValueError, "cache_seqlens.* is 14"),
        ({"cache_seqlens": [5, 14]}, ValueError, r"cache_seqlens\[1\] is 14; .* 0 to 13, the room beside 3 new keys"),
        ({"cache_seqlens": [5, -2]}, ValueError, r"cache_seqlens\[1\] is -2"),
        ({"cache_leftpad": [0, 6]}, ValueError, r"cache_leftpad\[1\] is 6"),
        ({"cache_batch_idx": [0, 4]}, ValueError, r"cache_batch_idx\[1\] is 4; the cache has 4 slots"),
        ({"block_table": [0, 1]}, ValueError, r"block_table has shape \(2,\)"),
        ({"block_table": [[0], [4]]}, ValueError, r"block_table\[1, 0\] is 4; the cache has 4 pages"),
        ({"softmax_scale": math.nan}, ValueError, "softmax_scale is nan"),
    ]
)
def test_kvcache(lib, device, changes, error, message):
    call = cache_call(device)
    caches = (call["k_cache"], call["v_cache"])
    before = [x.clone() for x in caches]
    with pytest.raises(error, match=message):
        lib.flash_attn_with_kvcache(**changed(call, changes))
    assert all(map(torch.equal, caches, before))
    assert lib.flash_attn_with_kvcache(**call).isfinite().all()


def test_packed_forms(lib, device):
    with pytest.raises(ValueError, match=r"qkv has shape \(2, 5, 2, 4, 8\); it must be \(B, S, 3, H, D\)"):
        lib.flash_attn_qkvpacked_func(randn(device, 2, 5, 2, 4, 8))
