"""Each family of kernels at its usual size, and at ten times the tokens: time and memory should grow as the job."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .timing import microseconds

FACTOR, FP8 = 10, torch.float8_e4m3fn
Call = Callable[[], Any]

_randn = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
_arange = partial(torch.arange, device="cuda", dtype=torch.int32)


def _dense(function: Callable[..., Any], dim: int, dtype: torch.dtype, tokens: int, **options: Any) -> Call:
    return partial(function, *(_randn(1, tokens, 8, dim).to(dtype) for _ in range(3)), **options)


def _backward(lib: ModuleType, tokens: int) -> Call:
    inputs = [_randn(1, tokens, 8, 128).requires_grad_() for _ in range(3)]
    out = lib.attention(*inputs, causal=True)
    return partial(torch.autograd.grad, out, inputs, torch.randn_like(out), retain_graph=True)


def _padded(lib: ModuleType, tokens: int) -> Call:
    return _dense(lib.attention, 128, torch.bfloat16, tokens, mask=_arange(tokens) < tokens // 2)


def _varlen(lib: ModuleType, tokens: int) -> Call:
    offsets, inputs = _arange(0, tokens + 1, 1024), (_randn(tokens, 8, 128) for _ in range(3))
    return partial(lib.flash_attn_varlen_func, *inputs, offsets, offsets, 1024, 1024, causal=True)


def _decode(lib: ModuleType, tokens: int) -> Call:
    caches, table = (_randn(tokens // 16, 16, 8, 128) for _ in range(2)), _arange(tokens // 16).view(16, -1)
    lengths = table.new_full((16,), tokens // 16)
    return partial(
        lib.flash_attn_with_kvcache, _randn(16, 1, 32, 128), *caches, cache_seqlens=lengths, block_table=table
    )


def _mla(lib: ModuleType, tokens: int) -> Call:
    inputs, offsets = (_randn(tokens, *x, size) for x in ((16,), (1,)) for size in (512, 64)), _arange(2) * tokens
    return partial(lib.mla_paged_prefill, *inputs, offsets, offsets, _arange(tokens))


def _topk(lib: ModuleType, tokens: int) -> Call:
    q, k = (_randn(1, tokens, heads, 576) for heads in (64, 1))
    return partial(
        lib.topk_attention, q, k, k[..., :512], torch.randint(tokens, (1, tokens, 1024), device="cuda").int()
    )


def _indexer(lib: ModuleType, tokens: int) -> Call:
    q, keys = (_randn(tokens, *x, 128).to(FP8) for x in ((64,), ()))
    scales, weights = (torch.rand(x, device="cuda") for x in (keys.shape[:1], q.shape[:2]))
    return partial(lib.indexer_logits, q, keys, scales, weights, None, _arange(tokens).fill_(tokens))


def measure(lib: ModuleType) -> list[dict[str, Any]]:
    causal = partial(lib.attention, causal=True)
    # Each has its usual tokens, and the power of them with which its work grows.
    jobs: dict[str, tuple[Callable[[int], Call], int, int]] = {
        "Forward": (partial(_dense, causal, 128, torch.bfloat16), 16384, 2),
        "Backward": (partial(_backward, lib), 16384, 2),
        "A padding mask": (partial(_padded, lib), 16384, 2),
        "Head size 512": (partial(_dense, causal, 512, torch.bfloat16), 8192, 2),
        "float32": (partial(_dense, causal, 128, torch.float32), 8192, 2),
        "FP8": (partial(_dense, causal, 128, FP8), 16384, 2),
        "Quantized": (partial(_dense, lib.sageattn, 128, torch.bfloat16, tensor_layout="NHD"), 16384, 2),
        "Varlen, in documents of 1024": (partial(_varlen, lib), 65536, 1),
        "Paged decode": (partial(_decode, lib), 131072, 1),
        "MLA prefill": (partial(_mla, lib), 8192, 2),
        "Top-k of 1024": (partial(_topk, lib), 4096, 1),
        "The indexer": (partial(_indexer, lib), 4096, 2),
    }
    return [
        {"name": name, "tokens": tokens, "work": FACTOR**power, "costs": [_cost(make(x * tokens)) for x in (1, FACTOR)]}
        for name, (make, tokens, power) in jobs.items()
    ]


def _cost(call: Call) -> dict[str, float]:
    """The time, and the peak memory beyond the inputs and the results."""
    torch.cuda.reset_peak_memory_stats()
    found = call()
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    results: list[Tensor] = [found] if isinstance(found, Tensor) else list(found)
    if not all(x.isfinite().all() for x in results):
        raise RuntimeError(f"a result of shape {tuple(results[0].shape)} is not finite")
    return {"us": microseconds({"ours": call}, rounds=1)["ours"], "scratch_mb": scratch / 1e6}
