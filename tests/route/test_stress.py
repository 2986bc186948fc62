"""Each family of kernels, on calls that fill a GPU: repeated, from several threads, and after bad input."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from typing import NamedTuple

import pytest
import torch
from fp8_oracle import E4M3
from mla_oracle import for_decode, make_batch
from oracle import make_qkv, poisoned_memory, randn
from ragged_oracle import Flash, paged
from sage_oracle import FP8_MMA, FP16, SM90
from topk_oracle import draw_indices, draw_records

pytestmark = pytest.mark.stress

THREADS = 4


class Call(NamedTuple):
    function: Callable
    # By name. The first is the queries, and the second the keys, or the queries' other part.
    tensors: dict

    def __call__(self, **changed):
        result = self.function(**self.tensors | changed)
        return result if isinstance(result, tuple) else (result,)

    def repeats(self, expected):
        """As a tensor, so that the host need not wait and the calls run back to back."""
        return torch.stack([(x == y).all() for x, y in zip(self(), expected, strict=True)]).all()


def dense(name, flash, size, queries=None, dtype=torch.bfloat16, **options):
    qkv = make_qkv(flash.device, 3, queries or size, size + 7, 16, 4, 128, dtype=dtype)
    return Call(lambda q, k, v: getattr(flash.lib, name)(q, k, v, **options), dict(zip("qkv", qkv)))


def masked(flash, size):
    mask = (randn(flash.device, size, size + 7) > 0).tril(size // 3)
    return dense("attention", flash, size, mask=mask, strategy=flash.strategy)


def blocks(flash, size):
    counts = (-(-length // 64) for length in (size, size + 7))
    mask = flash.lib.prepare_mask(randn(flash.device, 16, *counts) > 0.5, block_size=64)
    return dense("attention", flash, size, mask=mask, strategy=flash.strategy)


def masked_decode(flash, size):
    mask = torch.arange(size + 7, device=flash.device) < flash.ints([1, size, size // 3])[:, None, None, None]
    return dense("attention", flash, size, queries=1, mask=mask, strategy=flash.strategy)


def learned_mask(flash, size):
    bias = randn(flash.device, size, size + 7).masked_fill(randn(flash.device, size, 1) > 1, -1e9)

    def gradients(**tensors):
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in (*tensors.values(), bias)]
        out = flash.lib.attention(*leaves[:3], mask=leaves[3], strategy=flash.strategy)
        return torch.autograd.grad(out, leaves, out.detach())

    return Call(gradients, dense("attention", flash, size).tensors)


def backward(flash, size):
    def gradients(**tensors):
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors.values()]
        out = flash.lib.flash_attn_func(*leaves, causal=True, deterministic=True, strategy=flash.strategy)
        return torch.autograd.grad(out, leaves, out.detach())

    return Call(gradients, dense("attention", flash, size).tensors)


def varlen(name, flash, size, **options):
    qs, ks, vs = flash.sequences([(2 * size, 2 * size), (1, 3 * size), (size // 3, size), (0, 5)], 16, 4, 128)
    tensors = dict(zip("qkv", map(torch.cat, (qs, ks, vs))))
    function = partial(getattr(flash.lib, name), max_seqlen_q=2 * size, max_seqlen_k=3 * size, **options)
    return Call(function, tensors | {"cu_seqlens_q": flash.offsets(qs), "cu_seqlens_k": flash.offsets(ks)})


def kvcache(flash, size):
    lengths = [1, 9 * size, size, 2 * size + 1]
    qs, ks, vs = flash.sequences([(1, length) for length in lengths], 16, 4, 128)
    tensors = {"q": torch.stack(qs), **dict(zip(("k_cache", "v_cache", "block_table"), paged(ks, vs, 16)))}
    function = partial(flash.lib.flash_attn_with_kvcache, strategy=flash.strategy)
    return Call(function, tensors | {"cache_seqlens": flash.ints(lengths)})


def in_fp8(flash, size, dim, queries=None, q_dtype=torch.bfloat16):
    q, k, v = make_qkv(flash.device, 3, queries or size, size + 7, 16, 4, dim)
    attend = partial(flash.lib.attention, causal=True, strategy=flash.strategy)
    return Call(lambda q, k, v: attend(q, k, v), {"q": q.to(q_dtype), "k": k.to(E4M3), "v": v.to(E4M3)})


def chunks(flash, size):
    call = varlen("flash_attn_varlen_func", flash, size)
    used = {"seqused_q": flash.ints([size, 1, 0, 0]), "seqused_k": flash.ints([2 * size, size, 3, 5])}
    attend = partial(flash.lib.flash3.flash_attn_varlen_func, attention_chunk=size // 2, **call.function.keywords)
    return Call(attend, call.tensors | used)


def mla_prefill(flash, size):
    batch = make_batch(flash.device, [size, 1, 17], [size, 9 * size, 3 * size])
    return Call(partial(flash.lib.mla_paged_prefill, strategy=flash.strategy), batch)


def mla_decode(flash, size):
    batch = make_batch(flash.device, [1] * 9, [size * count + 1 for count in range(9)], page_size=16)
    return Call(partial(flash.lib.mla_paged_decode, strategy=flash.strategy), for_decode(batch))


def topk(flash, size):
    q, k, _ = make_qkv(flash.device, 2, size // 4, size, 20, 1, 576)
    tensors = {"q": q, "k": k, "indices": draw_indices(flash.device, 2, size // 4, size // 3, size)}
    return Call(
        lambda q, k, indices: flash.lib.topk_attention(q, k, k[..., :512], indices, strategy=flash.strategy), tensors
    )


def sparse_decode(flash, size):
    cache, rows = draw_records(flash.device, size, 4, 576)
    q, indices = (
        randn(flash.device, size // 10, 2, 70, 576),
        draw_indices(flash.device, size // 10, 2, size // 3, len(rows)),
    )
    options = {"block_table": None, "cache_seqlens": None, "head_dim_v": 512, "is_fp8_kvcache": True}
    attend = partial(flash.lib.flash_mla.flash_mla_with_kvcache, **options, strategy=flash.strategy)
    return Call(lambda **tensors: attend(**tensors)[0], {"q": q, "k_cache": cache.view(E4M3), "indices": indices})


def mla_pages(flash, size, dtype):
    batch = make_batch(flash.device, [size // 10, 1, 2], [size, 9 * size, 3 * size], heads=72, page_size=64)
    batch |= {name: batch[name].to(dtype) for name in ("ckv_cache", "kpe_cache")}
    return Call(partial(flash.lib.mla_paged_prefill, strategy=flash.strategy), batch)


def exact(flash, size, **options):
    return dense("attention", flash, size, strategy=flash.strategy, **options)


WITH_STRATEGY = {
    "causal": partial(exact, causal=True),
    "window": partial(exact, window=(100, 9), softcap=30.0),
    "float32": partial(exact, dtype=torch.float32),
    "few queries": partial(exact, queries=2),
    "mask": masked,
    "blocks": blocks,
    "masked decode": masked_decode,
    "learned mask": learned_mask,
    "backward": backward,
    "varlen": lambda flash, size: varlen("flash_attn_varlen_func", flash, size, causal=True, strategy=flash.strategy),
    "kvcache": kvcache,
    "FP8 decode": partial(in_fp8, dim=128, queries=1),
    "FP8 cache": partial(in_fp8, dim=128),
    "FP8": partial(in_fp8, dim=256, q_dtype=E4M3),
    "MLA prefill": mla_prefill,
    "MLA decode": mla_decode,
    "MLA on whole pages": partial(mla_pages, dtype=torch.bfloat16),
    "MLA on an FP8 cache": partial(mla_pages, dtype=E4M3),
    "top-k": topk,
    "sparse decode": sparse_decode,
}
QUANTIZED = {name: partial(dense, name, tensor_layout="NHD", is_causal=True) for name in (FP16, FP8_MMA, SM90)}
CALLS = WITH_STRATEGY | QUANTIZED | {"chunks": chunks, "sageattn_varlen": partial(varlen, "sageattn_varlen")}
CASES = [
    *((name, "cpu", "auto") for name in CALLS),
    *(pytest.param((name, "cuda", "auto"), marks=pytest.mark.gpu) for name in CALLS),
    *(pytest.param((name, "cuda", "sm80"), marks=pytest.mark.gpu) for name in WITH_STRATEGY),
]


@pytest.fixture(params=CASES, ids="-".join)
def call(request, lib):
    name, place, strategy = request.param
    return CALLS[name](Flash(lib, place, strategy), 1500 if place == "cuda" else 20)


def test_repeats_bit_for_bit(call, pytestconfig):
    with poisoned_memory():
        expected = call()
    assert all(x.isfinite().all() for x in expected)
    repeats = 1000 if pytestconfig.getoption("stress") else 10
    assert torch.stack([call.repeats(expected) for _ in range(repeats)]).all()


def test_threads_on_their_own_streams(call):
    queries, first = next(iter(call.tensors.items()))
    calls = [
        Call(call.function, call.tensors | {queries: torch.randn_like(first, dtype=torch.float).to(first.dtype)})
        for _ in range(THREADS)
    ]
    expected = [own() for own in calls]
    if first.is_cuda:
        torch.cuda.synchronize()

    def work(own, right):
        with torch.cuda.stream(torch.cuda.Stream()) if first.is_cuda else nullcontext():
            return torch.stack([own.repeats(right) for _ in range(5)]).all().item()

    with ThreadPoolExecutor(THREADS) as pool:
        assert all(pool.map(work, calls, expected))


def test_a_good_call_after_bad_ones(call):
    expected = call()
    (queries, first), (keys, second), *_ = call.tensors.items()
    for changed in ({queries: first.to(torch.int16)}, {queries: first[..., None]}, {keys: second[..., :-1]}):
        with pytest.raises((TypeError, ValueError)):
            call(**changed)
        assert call.repeats(expected)

    for name, indices in call.tensors.items():
        if not indices.is_floating_point():
            for wrong in (-1 - indices, indices.flip(0), indices + 2**30, torch.full_like(indices, 2**31 - 1)):
                # A GPU's indices are not read by the host, so there only the result is spoilt.
                with suppress(ValueError):
                    call(**{name: wrong})
                assert call.repeats(expected)
