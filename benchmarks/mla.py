"""Times of paged MLA, each checked first by flashinfer-bench's rule."""

import itertools
import json
import math
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import timing

# Queries and keys of each request, heads, and page size.
SERVING = {
    "Decode, 128 x 8192 keys": ([1] * 128, [8192] * 128, 16, 1),
    "Decode, 1 x 65536 keys": ([1], [65536], 16, 1),
    "Chunks of 2048 after 16384, 2 requests": ([2048] * 2, [18432] * 2, 16, 1),
    "A chunk of 512 after 32768": ([512], [33280], 16, 64),
    "2048 after 8192, with 63 decodes of 4096": ([2048] + [1] * 63, [10240] + [4096] * 63, 16, 1),
    "128 heads, 2048 tokens": ([2048], [2048], 128, 1),
    "128 heads, 128 x 2 queries, 4096 keys": ([2] * 128, [4096] * 128, 128, 64),
}
# An element fails if its absolute and its relative error both exceed this.
TOLERANCE = 0.01
CHECKED_TOKENS = 128


def measure(lib: ModuleType) -> dict[str, Any]:
    data = json.loads((Path(__file__).parent / "data" / "mla_prefill_workloads.json").read_text())
    randn = partial(torch.randn, data["num_pages"] * 9 // 8, device="cuda", dtype=torch.bfloat16)
    run = partial(_run, lib, randn(512), randn(64), data["sm_scale"])
    return {
        "workloads": [
            {
                **run(row["q_lens"], row["kv_lens"], data["heads"], data["page_size"]),
                "peer_us": row["flashinfer_h100_us"],
            }
            for row in data["workloads"]
        ],
        "serving": [{"name": name, **run(*sizes)} for name, sizes in SERVING.items()],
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
) -> dict[str, float]:
    pages = len(ckv) // page_size
    caches = [x[: pages * page_size].view(pages, page_size, -1) for x in (ckv, kpe)]
    counts = [keys // page_size for keys in kv_lens]
    offsets = [torch.tensor([0, *itertools.accumulate(x)], device="cuda").int() for x in (q_lens, counts)]
    indices = torch.randperm(pages, device="cuda")[: sum(counts)].int()
    queries = [torch.randn(sum(q_lens), heads, width, device="cuda", dtype=ckv.dtype) for width in (512, 64)]
    call = partial(lib.mla_paged_prefill, *queries, *caches, *offsets, indices, scale)

    out, lse = call()
    for q, own, *results in zip(
        torch.cat(queries, 2).split(q_lens), indices.split(counts), out.split(q_lens), lse.split(q_lens)
    ):
        _check(results, q.float(), torch.cat([x[own] for x in caches], 2).flatten(0, 1).float(), scale)
    microseconds = timing.microseconds({"ours": call})["ours"]
    pairs = sum(queries * keys - queries * (queries - 1) // 2 for queries, keys in zip(q_lens, kv_lens))
    return {
        "requests": len(q_lens),
        "queries": sum(q_lens),
        "keys": sum(kv_lens),
        "us": microseconds,
        "tflops": 2 * heads * (576 + 512) * pairs / microseconds / 1e6,
        "cache_tb_per_s": sum(kv_lens) * 576 * 2 / microseconds / 1e6,
    }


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
