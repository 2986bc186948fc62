"""Times of decode, of paged caches and of sequences of different lengths."""

import itertools
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from .peers import BASELINE
from .timing import Calls, check_head, microseconds

Heads = tuple[int, int, int]  # of Q, of K and V, and their size
Lengths = Sequence[tuple[int, int]]  # each sequence's queries and keys

LLAMA: Heads = (32, 8, 128)
PAGE_SIZES = (16, 256)
CHECKED_ROWS = 64
# Sequences, their keys, and the heads.
DECODE = [(1, 4096, LLAMA), (1, 32768, LLAMA), (16, 8192, LLAMA), (128, 4096, LLAMA)]
DECODE_OTHERS = [
    (5, 3000, LLAMA),
    (256, 500, LLAMA),
    (4, 8192, (32, 32, 128)),
    (24, 6000, (28, 4, 128)),
    (32, 4096, (64, 8, 64)),
    (8, 16384, (16, 8, 256)),
]
EVEN = [(32768 // length, length, heads) for heads in ((32, 32, 64), LLAMA) for length in (1024, 4096, 16384)]
UNEVEN: dict[str, Lengths] = {
    "Prompts of 16384, 8192, ..., 1": [(2**power, 2**power) for power in range(14, -1, -1)],
    "200 prompts of 64, and one of 16384": [(64, 64)] * 200 + [(16384, 16384)],
    "100 decodes of 2048, and a chunk of 2048 in 8192": [(1, 2048)] * 100 + [(2048, 8192)],
    "31 decodes of 2048, and a chunk of 64 in 131072": [(1, 2048)] * 31 + [(64, 131072)],
    "63 decodes of 512, and one of 65536": [(1, 512)] * 63 + [(1, 65536)],
}


class Batch:
    """Causal sequences, laid end to end."""

    def __init__(self, lengths: Lengths, heads: Heads, device: str) -> None:
        self.lengths, self.sizes = lengths, tuple(zip(*lengths))
        self.q, self.k, self.v = (
            torch.randn(sum(self.sizes[side]), heads[side], heads[2], device=device, dtype=torch.bfloat16)
            for side in (0, 1, 1)
        )
        self.offsets = [self.integers([0, *itertools.accumulate(sizes)]) for sizes in self.sizes]
        self.longest = [max(sizes) for sizes in self.sizes]

    def integers(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.q.device)

    def dense(self) -> list[Tensor]:
        return [x.unflatten(0, (len(self.lengths), -1)) for x in (self.q, self.k, self.v)]

    def paged(self, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
        """K and V in shuffled pages, and their table."""
        counts = [-(-keys // page_size) for keys in self.sizes[1]]
        order = torch.randperm(sum(counts), device=self.q.device)
        table = pad_sequence(list(order.split(counts)), batch_first=True)
        positions = [torch.arange(keys, device=order.device) for keys in self.sizes[1]]
        rows = torch.cat([pages[x // page_size] * page_size + x % page_size for pages, x in zip(table, positions)])
        k, v = (x.new_zeros(len(order) * page_size, *x.shape[1:]).index_copy_(0, rows, x) for x in (self.k, self.v))
        return k.unflatten(0, (-1, page_size)), v.unflatten(0, (-1, page_size)), table.int()

    def work(self) -> dict[str, int]:
        pairs = sum(queries * keys - queries * (queries - 1) // 2 for queries, keys in self.lengths)
        _, heads, head_dim = self.q.shape
        return {"operations": 4 * pairs * heads * head_dim, "cache_bytes": self.k.nbytes + self.v.nbytes}

    def times(self, calls: Calls) -> dict[str, float]:
        """After checking the last sequence's last rows, in all heads of a group: one query is too few."""
        queries, keys = self.lengths[-1]
        rows, group = min(queries, CHECKED_ROWS), self.q.shape[1] // self.k.shape[1]
        seen = torch.ones(rows, keys, dtype=torch.bool, device=self.q.device).tril(keys - rows)
        for call in calls.values():
            out, q = (x.flatten(0, -3)[-rows:, -group:].flatten(0, 1) for x in (call(), self.q))
            check_head(out, q, self.k[-keys:, -1], self.v[-keys:, -1], seen.repeat_interleave(group, 0))
        return microseconds(calls)


def measure(lib: ModuleType) -> dict[str, Any]:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        results = {
            name: [_row(*shape, decode_calls, lib, queries=1) for shape in shapes]
            for name, shapes in (("decode", DECODE), ("decode_others", DECODE_OTHERS))
        }
    results["even"] = [_row(*shape, even_calls, lib, queries=shape[1]) for shape in EVEN]
    batches = ((name, Batch(lengths, LLAMA, "cuda")) for name, lengths in UNEVEN.items())
    results["uneven"] = [
        {
            "name": name,
            **batch.work(),
            "us": batch.times(varlen_calls(lib, batch) | {"FA2": partial(_torch_varlen, batch)}),
        }
        for name, batch in batches
    ]
    return results


def decode_calls(lib: ModuleType, batch: Batch) -> Calls:
    q, k, v = batch.dense()
    cached = partial(lib.flash_attn_with_kvcache, q, cache_seqlens=batch.integers(batch.sizes[1]))
    calls: Calls = {"attention": partial(lib.attention, q, k, v), "kvcache": partial(cached, k, v)}
    for page_size in PAGE_SIZES:
        *caches, table = batch.paged(page_size)
        calls[f"pages of {page_size}"] = partial(cached, *caches, block_table=table)
    peer = partial(scaled_dot_product_attention, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    return calls | {BASELINE: lambda: peer(enable_gqa=True).transpose(1, 2)}


def even_calls(lib: ModuleType, batch: Batch) -> Calls:
    return {"attention": partial(lib.attention, *batch.dense(), causal=True), **varlen_calls(lib, batch)}


def varlen_calls(lib: ModuleType, batch: Batch) -> Calls:
    attend, lengths = partial(lib.flash_attn_varlen_func, batch.q, causal=True), (*batch.offsets, *batch.longest)
    calls: Calls = {"varlen": partial(attend, batch.k, batch.v, *lengths)}
    for page_size in PAGE_SIZES:
        *caches, table = batch.paged(page_size)
        calls[f"pages of {page_size}"] = partial(attend, *caches, *lengths, block_table=table)
    return calls


def _torch_varlen(batch: Batch) -> Tensor:
    """The FlashAttention 2 that comes with torch."""
    arguments = (batch.q, batch.k, batch.v, *batch.offsets, *batch.longest, 0.0, True, False)
    out: Tensor = torch.ops.aten._flash_attention_forward(*arguments)[0]
    return out


def _row(sequences: int, keys: int, heads: Heads, calls: Any, lib: ModuleType, queries: int) -> dict[str, Any]:
    batch = Batch([(queries, keys)] * sequences, heads, "cuda")
    name = "{} x {}, {}/{} heads, D={}".format(sequences, keys, *heads)
    return {"name": name, **batch.work(), "us": batch.times(calls(lib, batch))}
