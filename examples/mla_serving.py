"""Serving three requests from a paged MLA cache: one prefill, then decode steps."""

import os
from pathlib import Path

import kernels
import torch

os.environ.setdefault("LOCAL_KERNELS", f"org/attention={Path(__file__).resolve().parent.parent / 'build'}")
lib = kernels.get_kernel("org/attention", version=1)
device = "cuda" if torch.cuda.is_available() else "cpu"
HEADS, PAGE_SIZE, PAGES_EACH = 16, 16, 4


def integers(values: object) -> torch.Tensor:
    return torch.as_tensor(values, dtype=torch.int32, device=device)


def randn(*shape: int) -> torch.Tensor:
    """Stands in for the model's projections."""
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


cache = torch.empty(64, PAGE_SIZE, 576, device=device, dtype=torch.bfloat16)
ckv_cache, kpe_cache = cache.split([512, 64], 2)
# Each request has its pages from the start; kv_lens says how much of them is filled.
table = integers(torch.randperm(64)[: 3 * PAGES_EACH]).view(3, PAGES_EACH)
kv_indptr, lengths = integers([0, 1, 2, 3]) * PAGES_EACH, [0, 0, 0]


def append(counts: list[int]) -> tuple[torch.Tensor, ...]:
    """Write the new tokens into the cache, and return their queries."""
    for request, count in enumerate(counts):
        places = torch.arange(lengths[request], lengths[request] + count, device=device)
        cache[table[request, places // PAGE_SIZE], places % PAGE_SIZE] = randn(count, 576)
        lengths[request] += count
    return randn(sum(counts), HEADS, 512), randn(sum(counts), HEADS, 64)


paged = (ckv_cache, kpe_cache)
out, lse = lib.mla_paged_prefill(
    *append([5, 40, 17]), *paged, integers([0, 5, 45, 62]), kv_indptr, table.flatten(), kv_lens=integers(lengths)
)
print(f"prefill: lengths {lengths}, output {tuple(out.shape)}")
for step in (1, 2, 3):
    out, lse = lib.mla_paged_decode(*append([1, 1, 1]), *paged, kv_indptr, table.flatten(), kv_lens=integers(lengths))
    print(f"step {step}: lengths {lengths}, output {tuple(out.shape)}")
