"""Top-k attention, the indexer and FlashMLA's functions, beside FlashMLA itself if it imports."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .passes import compare
from .peers import FLASHMLA
from .timing import THROUGHPUT_ROUNDS, Calls, microseconds

QUERIES, PAGE_SIZE, LATENT = 4096, 64, 512
# Heads, channels, keys, and how many of them are selected.
PREFILLS = [(heads, 576, keys, 2048) for heads in (64, 128) for keys in (8192, 65536)] + [
    (64, 512, 32768, 512),
    (128, 512, 32768, 1024),
]
# Requests, queries, heads, channels and selected keys.
SPARSE_DECODES = [(128, 2, 128, 576, 2048), (128, 1, 64, 576, 2048), (128, 2, 64, 512, 640), (8, 2, 128, 576, 2048)]
# Requests, queries, heads and keys.
DECODES = [(128, 1, heads, keys) for heads in (16, 128) for keys in (4096, 8192)] + [
    (128, 2, 128, 4096),
    (128, 1, 64, 4096),
    (8, 1, 16, 32768),
    (8, 1, 128, 32768),
]
# Sequences, queries and keys, with 64 heads of 128.
INDEXERS = [(1, 4096, 32768), (128, 2, 32768)]

_randn = partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def measure(lib: ModuleType) -> dict[str, Any]:
    modules = {"ours": lib.flash_mla} | ({FLASHMLA: import_module("flash_mla")} if find_spec("flash_mla") else {})
    return {
        "prefill": [_prefill(modules, *sizes) for sizes in PREFILLS],
        "backward": [_backward(lib, *PREFILLS[0])],
        "sparse_decode": [_sparse_decode(modules, *sizes) for sizes in SPARSE_DECODES],
        "decode": [_decode(modules, *sizes) for sizes in DECODES],
        "indexer": [_indexer(lib, *sizes) for sizes in INDEXERS],
    }


def _row(name: str, calls: Calls, operations: int, cache_bytes: int) -> dict[str, Any]:
    if FLASHMLA in calls:
        compare(name, {label: lambda call=call: call()[0] for label, call in calls.items()}, FLASHMLA)  # type: ignore[misc]
    return {
        "name": name,
        "operations": operations,
        "cache_bytes": cache_bytes,
        "us": microseconds(calls, rounds=THROUGHPUT_ROUNDS),
    }


def _selected(rows: int, keys: int, count: int) -> Tensor:
    return torch.rand(rows, keys, device="cuda").topk(count).indices.int()


def _prefill(modules: dict[str, Any], heads: int, channels: int, keys: int, count: int) -> dict[str, Any]:
    inputs = (_randn(QUERIES, heads, channels), _randn(keys, 1, channels), _selected(QUERIES, keys, count)[:, None])
    calls: Calls = {name: partial(x.flash_mla_sparse_fwd, *inputs, channels**-0.5) for name, x in modules.items()}
    operations = 2 * QUERIES * heads * count * (channels + LATENT)
    return _row(f"{heads} heads of {channels}, {count} of {keys} keys", calls, operations, 2 * keys * channels)


def _backward(lib: ModuleType, heads: int, channels: int, keys: int, count: int) -> dict[str, Any]:
    q, k = (_randn(1, *x, channels).requires_grad_() for x in ((QUERIES, heads), (keys, 1)))
    out = lib.topk_attention(q, k, k[..., :LATENT], _selected(QUERIES, keys, count)[None])
    calls: Calls = {"ours": lambda: torch.autograd.grad(out, (q, k), out, retain_graph=True)[0]}
    name, operations = (
        f"{heads} heads of {channels}, {count} of {keys} keys",
        5 * out.numel() // LATENT * count * (channels + LATENT),
    )
    return {"name": name, "operations": operations, "cache_bytes": 2 * k.numel(), "us": microseconds(calls, rounds=1)}


def _decodes(modules: dict[str, Any], *inputs: Tensor | None, **options: Any) -> Calls:
    """FlashMLA plans in its first call, which is not timed."""
    return {
        name: partial(x.flash_mla_with_kvcache, *inputs, LATENT, *x.get_mla_metadata(), **options)
        for name, x in modules.items()
    }


def _sparse_decode(
    modules: dict[str, Any], requests: int, queries: int, heads: int, channels: int, count: int
) -> dict[str, Any]:
    keys, size = 16384, 656 if channels > LATENT else 584
    # FlashMLA wants the pages of the second format a multiple of 576 bytes apart.
    spacing = PAGE_SIZE * size + (-PAGE_SIZE * size % 576 if size == 584 else 0)
    pages = torch.empty(requests * keys // PAGE_SIZE, spacing, device="cuda", dtype=torch.uint8)
    cache = pages[:, : PAGE_SIZE * size].view(-1, PAGE_SIZE, 1, size)
    slots = torch.arange(requests * keys, device="cuda", dtype=torch.int32)
    modules["ours"].write_fp8_cache(cache, _randn(len(slots), channels), slots)
    indices = _selected(requests * queries, keys, count).view(requests, queries, count) + slots[::keys, None, None]
    calls = _decodes(
        modules, _randn(requests, queries, heads, channels), cache, None, None, is_fp8_kvcache=True, indices=indices
    )
    name, listed = f"{requests} x {queries} queries, {heads} heads of {channels}, {count} keys", indices.numel()
    return _row(name, calls, 2 * listed * heads * (channels + LATENT), listed * size)


def _decode(modules: dict[str, Any], requests: int, queries: int, heads: int, keys: int) -> dict[str, Any]:
    cache = _randn(requests * keys // PAGE_SIZE, PAGE_SIZE, 1, 576)
    table = torch.randperm(len(cache), device="cuda", dtype=torch.int32).view(requests, -1)
    calls = _decodes(
        modules, _randn(requests, queries, heads, 576), cache, table, table.new_full((requests,), keys), causal=True
    )
    operations = 2 * requests * queries * heads * keys * (576 + LATENT)
    return _row(f"{requests} x {queries} queries, {heads} heads, {keys} keys", calls, operations, 2 * cache.numel())


def _indexer(lib: ModuleType, sequences: int, queries: int, keys: int) -> dict[str, Any]:
    q, stored = (_randn(sequences, *x, 128).to(torch.float8_e4m3fn) for x in ((queries, 64), (keys,)))
    scales, weights = (torch.rand(x, device="cuda") for x in (stored.shape[:2], q.shape[:3]))
    ends = torch.full(q.shape[:2], keys, device="cuda", dtype=torch.int32)
    calls: Calls = {"ours": partial(lib.indexer_logits, q, stored, scales, weights, None, ends)}
    return _row(f"{sequences} x {queries} queries, {keys} keys", calls, 2 * q.numel() * keys, stored.numel())
