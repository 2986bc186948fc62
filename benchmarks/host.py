"""The host's time for tiny calls, beside torch's SDPA on the nearest job."""

import gc
import random
import resource
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .shapes import Shape

Call = Callable[[], object]
scaled_dot_product_attention: Callable[..., Tensor] = torch.nn.functional.scaled_dot_product_attention

ROUNDS = 9
# So few that the launch queue never fills and holds the host back.
CALLS = 250
MANY_LENGTHS = 100_000


def measure(lib: ModuleType) -> dict[str, Any]:
    rows = []
    for name, pair in contenders(lib, "cuda").items():
        torch.testing.assert_close(pair[0](), pair[1](), rtol=0.05, atol=0.05)
        rounds = [[_microseconds([call] * CALLS) for call in pair] for _ in range(ROUNDS)]
        rows.append({"name": name, **dict(zip(("ours", "sdpa"), map(statistics.median, zip(*rounds))))})
    count = ROUNDS * CALLS
    lengths = {"growing": range(513, 513 + count), "scattered": random.Random(0).sample(range(4000, 100_000), count)}
    new_lengths = {name: _new_lengths(lib, own) for name, own in lengths.items()}
    return {"calls": rows, "new_lengths_us": new_lengths, **_many_lengths(lib)}


def contenders(lib: ModuleType, device: str) -> dict[str, tuple[Call, Call]]:
    """Pair each call of ours with torch's. All results are (B, S, H, D), or gradients."""
    q, k, v, grad = (torch.randn(1, 128, 8, 64, device=device, dtype=torch.bfloat16) for _ in range(4))
    step, k_cache, v_cache = (torch.randn(2, rows, 8, 64).to(q) for rows in (1, 512, 512))
    offsets, lengths = (torch.tensor(x, device=device, dtype=torch.int32) for x in ([0, 128], [512, 512]))
    mask, leaves = torch.rand(128, 128, device=device) < 0.9, [x.clone().requires_grad_() for x in (q, k, v)]
    prompt, decode = ([x.transpose(1, 2) for x in own] for own in ((q, k, v), (step, k_cache, v_cache)))
    torch_leaves, packed = [x.detach().requires_grad_() for x in prompt], (q[0], k[0], v[0])

    def sdpa(*arguments: Tensor, function: Callable[..., Tensor] = scaled_dot_product_attention) -> Call:
        return lambda: function(*arguments).transpose(1, 2)

    def torch_s_gradient() -> Tensor:
        out = scaled_dot_product_attention(*torch_leaves).transpose(1, 2)
        return torch.autograd.grad(out, torch_leaves, grad)[0].transpose(1, 2)

    drop_in, plain, decoding = lib.scaled_dot_product_attention, sdpa(*prompt), sdpa(*decode)
    return {
        "attention": (lambda: lib.attention(q, k, v), plain),
        "The drop-in": (sdpa(*prompt, function=drop_in), plain),
        "The drop-in with a mask": (sdpa(*prompt, mask, function=drop_in), sdpa(*prompt, mask)),
        "flash_attn_func": (lambda: lib.flash_attn_func(q, k, v), plain),
        "Varlen": (
            lambda: lib.flash_attn_varlen_func(*packed, offsets, offsets, 128, 128),
            lambda: scaled_dot_product_attention(*prompt).transpose(1, 2)[0],
        ),
        "One query": (lambda: lib.attention(step, k_cache, v_cache), decoding),
        "kvcache": (lambda: lib.flash_attn_with_kvcache(step, k_cache, v_cache, cache_seqlens=lengths), decoding),
        "sageattn": (lambda: lib.sageattn(q, k, v, "NHD"), plain),
        "Forward and backward": (
            lambda: torch.autograd.grad(lib.attention(*leaves), leaves, grad)[0],
            torch_s_gradient,
        ),
    }


def _microseconds(calls: Sequence[Call]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - start) / len(calls) * 1e6


def _new_lengths(lib: ModuleType, lengths: Sequence[int]) -> float:
    """Time one decode at each length. There is one head of keys, so that the GPU keeps up."""
    q, k, v = Shape(1, max(lengths), 8, 1, 64, 64, False).inputs()
    calls = [partial(lib.attention, q[:, :1], k[:, :length], v[:, :length]) for length in lengths]
    return statistics.median(_microseconds(calls[start : start + CALLS]) for start in range(0, len(calls), CALLS))


def _many_lengths(lib: ModuleType) -> dict[str, float]:
    """Decode at ever new lengths. The first tenth fills whatever is cached."""
    q, k, v = Shape(1, MANY_LENGTHS, 4, 1, 64, 64, False).inputs()
    moments, before = [0.0, 0.0], 0

    def note(*_: object) -> None:
        moments.append(time.perf_counter())

    gc.callbacks.append(note)
    for length in range(1, MANY_LENGTHS + 1):
        lib.attention(q[:, :1], k[:, :length], v[:, :length])
        if length == MANY_LENGTHS // 10:
            before = _resident_bytes()
    gc.callbacks.remove(note)
    longest = max(end - start for start, end in zip(moments[::2], moments[1::2]))
    return {"growth_mb": (_resident_bytes() - before) / 1e6, "longest_collection_ms": 1e3 * longest}


def _resident_bytes() -> int:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()
