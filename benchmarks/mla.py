"""Times of paged MLA, each checked first by flashinfer-bench's rule, beside FlashInfer if it imports."""

import itertools
import json
import math
import random
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import timing
from .passes import compare
from .peers import FLASHINFER

_UNEVEN = random.Random(0).choices(range(100, 20000), k=64)
# Queries and keys of each request, heads, and page size.
SERVING = {
    "Decode, 128 x 8192 keys": ([1] * 128, [8192] * 128, 16, 1),
    "Decode, 1 x 65536 keys": ([1], [65536], 16, 1),
    "Chunks of 2048 after 16384, 2 requests": ([2048] * 2, [18432] * 2, 16, 1),
    "A chunk of 512 after 32768": ([512], [33280], 16, 64),
    "2048 after 8192, with 63 decodes of 4096": ([2048] + [1] * 63, [10240] + [4096] * 63, 16, 1),
    "64 decodes of 100 to 20000 keys": ([1] * 64, _UNEVEN, 16, 1),
    "128 heads, 2048 tokens": ([2048], [2048], 128, 1),
    "128 heads, 128 x 2 queries, 4096 keys": ([2] * 128, [4096] * 128, 128, 64),
    "128 heads, 700 after 12000, with 32 uneven decodes": ([700] + [1] * 32, [12700, *_UNEVEN[:32]], 128, 1),
}
# An element fails if its absolute and its relative error both exceed this.
TOLERANCE = 0.01
CHECKED_TOKENS = 128
PEER_WORKSPACE_BYTES = 2**27


def measure(lib: ModuleType) -> dict[str, Any]:
    data = json.loads((Path(__file__).parent / "data" / "mla_prefill_workloads.json").read_text())
    randn = partial(torch.randn, data["num_pages"] * 9 // 8, device="cuda", dtype=torch.bfloat16)
    run = partial(_run, lib, randn(512), randn(64), data["sm_scale"])
    return {
        "workloads": [
            run(row["q_lens"], row["kv_lens"], data["heads"], data["page_size"]) for row in data["workloads"]
        ],
        "serving": [{"name": name, **run(*sizes, timing.THROUGHPUT_ROUNDS)} for name, sizes in SERVING.items()],
    }


def _run(
    lib: ModuleType,
    ckv: Tensor,
    kpe: Tensor,
    scale: float,
    q_lens: list[int],
    kv_lens: list[int],
    heads: int,
    page_size: int,
    rounds: int = timing.ROUNDS,
) -> dict[str, Any]:
    pages, device = len(ckv) // page_size, ckv.device
    caches = [x[: pages * page_size].view(pages, page_size, -1) for x in (ckv, kpe)]
    counts = [keys // page_size for keys in kv_lens]
    offsets = [torch.tensor([0, *itertools.accumulate(x)], device=device).int() for x in (q_lens, counts)]
    indices = torch.randperm(pages, device=device)[: sum(counts)].int()
    queries = [torch.randn(sum(q_lens), heads, width, device=device, dtype=ckv.dtype) for width in (512, 64)]
    calls: timing.Calls = {"ours": partial(lib.mla_paged_prefill, *queries, *caches, *offsets, indices, scale)}

    out, lse = calls["ours"]()
    for q, own, *results in zip(
        torch.cat(queries, 2).split(q_lens), indices.split(counts), out.split(q_lens), lse.split(q_lens)
    ):
        _check(results, q.float(), torch.cat([x[own] for x in caches], 2).flatten(0, 1).float(), scale)
    if find_spec("flashinfer"):
        calls[FLASHINFER] = _planned_by_flashinfer(queries, caches, offsets, indices, scale)
        compare(f"MLA on {len(q_lens)} requests", calls, FLASHINFER)
    times = timing.microseconds(calls, rounds=rounds)
    pairs = sum(queries * keys - queries * (queries - 1) // 2 for queries, keys in zip(q_lens, kv_lens))
    return {
        "requests": len(q_lens),
        "queries": sum(q_lens),
        "keys": sum(kv_lens),
        "us": times,
        "tflops": 2 * heads * (576 + 512) * pairs / times["ours"] / 1e6,
        "cache_tb_per_s": sum(kv_lens) * 576 * 2 / times["ours"] / 1e6,
    }


def _planned_by_flashinfer(
    queries: list[Tensor], caches: list[Tensor], offsets: list[Tensor], indices: Tensor, scale: float
) -> Callable[[], Any]:
    workspace = indices.new_empty(PEER_WORKSPACE_BYTES, dtype=torch.uint8)
    wrapper = import_module("flashinfer.mla").BatchMLAPagedAttentionWrapper(workspace, backend="fa3")
    wrapper.plan(
        qo_indptr=offsets[0],
        kv_indptr=offsets[1],
        kv_indices=indices,
        kv_len_arr=offsets[1].diff() * caches[0].shape[1],
        num_heads=queries[0].shape[1],
        head_dim_ckv=caches[0].shape[2],
        head_dim_kpe=caches[1].shape[2],
        page_size=caches[0].shape[1],
        causal=True,
        sm_scale=scale,
        q_data_type=queries[0].dtype,
        kv_data_type=caches[0].dtype,
        lse_mode="base2",
    )
    return partial(wrapper.run, *queries, *caches, return_lse=True)


def _check(results: list[Tensor], q: Tensor, keys: Tensor, scale: float) -> None:
    """Every element of one request, against float32."""
    ends = torch.arange(len(keys) - len(q) + 1, len(keys) + 1, device=q.device)
    for start in range(0, len(q), CHECKED_TOKENS):
        rows = slice(start, start + CHECKED_TOKENS)
        scores = q[rows] @ keys.T * scale
        scores.masked_fill_(torch.arange(len(keys), device=q.device) >= ends[rows, None, None], -math.inf)
        for result, exact in zip(results, (scores.softmax(2) @ keys[:, :512], scores.logsumexp(2) / math.log(2))):
            if not ((result[rows] - exact).abs() <= TOLERANCE * exact.abs().clamp(min=1)).all():
                raise RuntimeError(f"MLA is wrong on a request of {len(q)} queries and {len(keys)} keys")
