"""Ragged batches, built from separate sequences, and judged one sequence at a time by plain attention."""

import itertools
import math
import random
from dataclasses import dataclass

import torch
from oracle import LSE_TOLERANCE, assert_close_to, plain_attention, poisoned_memory, randn


@dataclass
class Flash:
    lib: object
    place: str  # "cpu", "emulated" or "cuda"
    strategy: str

    @property
    def device(self):
        return "cuda" if self.place == "cuda" else "cpu"

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def offsets(self, tensors):
        return self.ints([0, *itertools.accumulate(map(len, tensors))])

    def sequences(self, lengths, heads=4, kv_heads=2, dim=64, value_dim=None, dtype=torch.bfloat16):
        """For (queries, keys) pairs: lists of each sequence's Q, K and V."""
        shapes = ((0, heads, dim), (1, kv_heads, dim), (1, kv_heads, value_dim or dim))
        return [[randn(self.device, pair[side], *rest, dtype=dtype) for pair in lengths] for side, *rest in shapes]

    def dense(self, *arguments, **options):
        with poisoned_memory():
            return self.lib.flash_attn_func(*arguments, return_attn_probs=True, strategy=self.strategy, **options)[:2]

    def varlen(self, *arguments, **options):
        with poisoned_memory():
            function = self.lib.flash_attn_varlen_func
            return function(*arguments, return_attn_probs=True, strategy=self.strategy, **options)[:2]

    def kvcache(self, *arguments, **options):
        with poisoned_memory():
            function = self.lib.flash_attn_with_kvcache
            return function(*arguments, return_softmax_lse=True, strategy=self.strategy, **options)

    def varlen_of(self, qs, ks, vs, page_size=None, **options):
        k, v, table = paged(ks, vs, page_size) if page_size else (torch.cat(ks), torch.cat(vs), None)
        lengths = (self.offsets(qs), self.offsets(ks), max(map(len, qs)), max(map(len, ks)))
        return self.varlen(torch.cat(qs), k, v, *lengths, block_table=table, **options)

    def kvcache_of(self, qs, ks, vs, page_size=None, **options):
        k, v, table = paged(ks, vs, page_size) if page_size else (padded(ks), padded(vs), None)
        lengths = self.ints([len(x) for x in ks])
        return self.kvcache(torch.stack(qs), k, v, cache_seqlens=lengths, block_table=table, **options)

    def assert_right(self, result, qs, ks, vs, **options):
        out, lse = result
        assert out.is_contiguous()
        assert lse.dtype == torch.float32
        if out.dim() == 4:
            out, lse = out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
        exact, exact_lse = expected(*([x.double() for x in part] for part in (qs, ks, vs)), **options)
        assert_close_to(out, exact, expected(qs, ks, vs, **options)[0], self.place == "emulated")
        torch.testing.assert_close(lse.double(), exact_lse, rtol=LSE_TOLERANCE, atol=LSE_TOLERANCE)

    def check_varlen(self, qs, ks, vs, page_size=None, num_splits=0, **options):
        result = self.varlen_of(qs, ks, vs, page_size, num_splits=num_splits, **options)
        self.assert_right(result, qs, ks, vs, **options)

    def check_kvcache(self, qs, ks, vs, page_size=None, num_splits=0, **options):
        result = self.kvcache_of(qs, ks, vs, page_size, num_splits=num_splits, **options)
        self.assert_right(result, qs, ks, vs, **options)


def expected(
    qs, ks, vs, softmax_scale=None, causal=False, window_size=None, softcap=0.0, alibi_slopes=None, s_aux=None
):
    """(total, H, Dv) and (H, total)."""
    outs, lses = [], []
    for index, (q, k, v) in enumerate(zip(qs, ks, vs, strict=True)):
        bias = None
        if alibi_slopes is not None:
            ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
            bias = -alibi_slopes.expand(len(qs), -1)[index, :, None, None].double() * ahead.abs().to(q.device)
        options = {"causal": causal, "mask": bias, "window": window_size, "softcap": softcap or None, "sinks": s_aux}
        out, lse = plain_attention(q[None], k[None], v[None], softmax_scale, **options)
        outs.append(out[0])
        lses.append(lse[0])
    return torch.cat(outs), torch.cat(lses, 1)


def padded(tensors, room=5, starts=None):
    """A cache with NaN wherever it holds no key."""
    starts = starts or [0] * len(tensors)
    capacity = max(start + len(x) for start, x in zip(starts, tensors, strict=True)) + room
    cache = tensors[0].new_full((len(tensors), capacity, *tensors[0].shape[1:]), math.nan)
    for slot, start, x in zip(cache, starts, tensors, strict=True):
        slot[start : start + len(x)] = x
    return cache


def paged(ks, vs, page_size):
    """Shuffled pages, NaN in all spare room, and nonsense in the unused entries of the table."""
    counts = [-(-len(k) // page_size) for k in ks]
    free = random.Random(0).sample(range(sum(counts) + 2), sum(counts))
    caches = [x[0].new_full((len(free) + 2, page_size, *x[0].shape[1:]), math.nan) for x in (ks, vs)]
    table = torch.full((len(ks), max(counts) + 2), -1, dtype=torch.int32)
    table[:, -1] = 2**31 - 1
    for row, count, *own in zip(table, counts, ks, vs, strict=True):
        row[:count] = torch.tensor([free.pop() for _ in range(count)])
        positions = torch.arange(len(own[0]))
        for cache, x in zip(caches, own, strict=True):
            cache[row[positions // page_size].long(), positions % page_size] = x
    return *caches, table.to(ks[0].device)


def turned(x, cos, sin, positions, interleaved):
    """Rotary embedding of (S, H, D), as a product of complex numbers."""
    pairs, result = cos.shape[1], x.double()
    real = torch.arange(pairs) * 2 if interleaved else torch.arange(pairs)
    imaginary = real + (1 if interleaved else pairs)
    angles = torch.complex(cos.double(), sin.double())[positions, None]
    product = torch.complex(result[..., real], result[..., imaginary]) * angles
    result[..., real], result[..., imaginary] = product.real, product.imag
    return result


def random_options(rng, device, batch, heads):
    options = {"causal": rng.random() < 0.6, "softmax_scale": rng.choice([None, None, 0.3, -0.1])}
    extras = {
        "window_size": (rng.choice([-1, 0, 17, 150]), rng.choice([-1, 0, 40])),
        "softcap": 3.0,
        "alibi_slopes": torch.rand(rng.choice([(heads,), (batch, heads)]), device=device) / 4,
        "s_aux": randn(device, heads) * 3,
    }
    return options | {name: value for name, value in extras.items() if rng.random() < 0.3}
