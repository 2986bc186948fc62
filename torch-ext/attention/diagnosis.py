"""A quick check of each family of kernels on this machine, whose report belongs in a bug report."""

from __future__ import annotations

import platform
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .api.flash import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from .api.mla import mla_paged_decode
from .api.sage import sageattn_qk_int8_pv_fp8_cuda, sageattn_qk_int8_pv_fp16_cuda
from .api.sdpa import scaled_dot_product_attention
from .api.topk import topk_attention
from .exact.call import E4M3
from .rotary import apply_rotary_emb
from .runtime.device import NAMESPACE, Capability, extension, gpu_of
from .runtime.instances import ARCHS, Merge
from .runtime.torch_private import builtin_sdpa

# Relative L2 errors: twice what rounding or quantizing gives on these inputs.
HALF_ERROR, FLOAT32_ERROR, QUANTIZED_ERROR = 2**-7, 4e-6, 0.08
PAGE, TIMED_CALLS = 16, 5


class Check(NamedTuple):
    """Both functions take and return (B, H, S, D) tensors. In float64, `theirs` is also the reference."""

    name: str
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    shapes: Sequence[tuple[int, int, int, int]]
    allowed: float = HALF_ERROR
    dtype: torch.dtype = torch.bfloat16
    in_fp8: Sequence[int] = ()  # the inputs that `ours` gets in e4m3


def diagnose(device: torch.device | str | None = None) -> bool:
    """Print the machine and the build, check each family of kernels against float64, and time it beside torch.

    This takes a few seconds on `device`, which is by default the current GPU, or else the CPU. It returns whether all
    checks passed.
    """
    device = torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    for name, value in _machine(device).items():
        print(f"{name:<8} {value}")
    print(f"\n{'check':<26} {'result':<6} {'error':>8} {'ours, us':>10} {'torch, us':>10}")
    passed = True
    for check in _checks(device):
        try:
            error, ours, theirs = _measure(check, device)
            good, report = error <= check.allowed, f"{error:8.1e} {ours:10.0f} {theirs:10.0f}"
        except Exception as failure:
            good, report = False, f"{type(failure).__name__}: {failure}"
        print(f"{check.name:<26} {'ok' if good else 'FAILED':<6} {report}", flush=True)
        passed &= good
    return passed


def _machine(device: torch.device) -> dict[str, str]:
    gpu = gpu_of(device)
    built = [x for x in ARCHS.values() if extension and extension.find_kernel(Merge(x).name) >= 0] or ["the CPU"]
    found = "the CPU, on which no kernel runs"
    if gpu is not None:
        found = f"{torch.cuda.get_device_name(device)}, compute capability {gpu.capability}, {gpu.multiprocessors} SMs"
    return {
        "device": found,
        "build": f"{NAMESPACE}, for {', '.join(built)}",
        "torch": f"{torch.__version__}, CUDA {torch.version.cuda}",
        "python": f"{platform.python_version()} on {platform.platform()}",
    }


def _checks(device: torch.device) -> Iterator[Check]:
    gpu = gpu_of(device)
    batch, heads, length = (4, 8, 2048) if gpu else (2, 2, 128)
    rows, causal = (batch, heads, length, 128), partial(builtin_sdpa, is_causal=True)
    kept = torch.arange(length, device=device)[None] < length * 2 // 3
    both = (scaled_dot_product_attention, builtin_sdpa)

    yield Check("exact", *both, [rows] * 3)
    if gpu:
        yield Check("exact, mma.sync", _by_rows(flash_attn_func, causal=True, strategy="sm80"), causal, [rows] * 3)
    yield Check("masked", *(partial(f, attn_mask=kept) for f in both), [rows] * 3)  # type: ignore[call-arg, arg-type]
    yield Check("training", *(partial(_gradients, f) for f in both), [rows] * 4)  # type: ignore[call-arg, arg-type]
    yield Check("float32", *both, [(batch, heads, length, 64)] * 3, FLOAT32_ERROR, torch.float32)
    yield Check("head size 512", *both, [(batch, 2, length, 512)] * 3)
    yield Check("short sequences", *both, [(length, heads, 16, 64)] * 3)
    offsets = torch.arange(batch + 1, device=device, dtype=torch.int32) * length
    yield Check("varlen", _by_rows(partial(_varlen, offsets)), causal, [rows] * 3)
    cache, pages = (batch, heads, 4 * length, 128), torch.arange(batch * 4 * length // PAGE, device=device).int()
    decode = _by_rows(partial(_paged_decode, pages.view(batch, -1)))
    step = [(batch, heads, 1, 128), cache, cache]
    yield Check("paged decode", decode, builtin_sdpa, step)
    yield Check("FP8 cache", decode, builtin_sdpa, step, in_fp8=(1, 2))
    yield Check("FP8", _by_rows(flash_attn_func), builtin_sdpa, [rows] * 3, QUANTIZED_ERROR * 2 / 3, in_fp8=(0, 1, 2))
    yield Check("INT8, float16 V", sageattn_qk_int8_pv_fp16_cuda, builtin_sdpa, [rows] * 3, QUANTIZED_ERROR / 3)
    if gpu is None or gpu.capability >= Capability(8, 9):
        yield Check("INT8, FP8 V", sageattn_qk_int8_pv_fp8_cuda, builtin_sdpa, [rows] * 3, QUANTIZED_ERROR)
    latent = partial(_mla, offsets * 4 // PAGE, pages)
    yield Check("MLA decode", latent, _mla_in_torch, [(batch, 1, 16, 576), (batch, 1, 4 * length, 576)])
    even = torch.arange(0, length, 2, device=device).expand(batch, 64, -1)
    both_topk = partial(_topk, even), lambda q, k: _mla_in_torch(q, k[:, :, ::2].expand(-1, q.shape[1], -1, -1))
    yield Check("top-k", *both_topk, [(batch, 16, 64, 576), (batch, 1, length, 576)])
    angles = torch.arange(length * 64.0, device=device).view(length, 64)
    tables = {"cos": angles.cos().bfloat16(), "sin": angles.sin().bfloat16()}
    yield Check("rotary", _by_rows(apply_rotary_emb, **tables), partial(_rotary_in_torch, **tables), [rows])


def _measure(check: Check, device: torch.device) -> tuple[float, float, float]:
    """Return the worst error in the last head of the last sequence, and both times in microseconds."""
    generator = torch.Generator(device).manual_seed(0)
    drawn = (torch.randn(b, s, h, d, device=device, generator=generator) for b, h, s, d in check.shapes)
    stored = [x.to(E4M3 if index in check.in_fp8 else check.dtype).transpose(1, 2) for index, x in enumerate(drawn)]
    inputs = [x.to(check.dtype) for x in stored]
    found, exact = check.ours(*stored), check.theirs(*(x[-1:, -1:].double() for x in inputs))
    pairs = zip(found, exact) if isinstance(found, tuple) else [(found, exact)]
    error = torch.stack([(x[-1:, -1:] - y).norm() / y.norm() for x, y in pairs]).max().item()
    return error, _microseconds(check.ours, stored), _microseconds(check.theirs, inputs)


def _microseconds(function: Callable[..., Any], inputs: list[Tensor]) -> float:
    def finished(calls: int) -> float:
        for _ in range(calls):
            function(*inputs)
        if inputs[0].is_cuda:
            torch.cuda.synchronize(inputs[0].device)
        return time.perf_counter()

    start = finished(2)
    return 1e6 * (finished(TIMED_CALLS) - start) / TIMED_CALLS


def _by_rows(function: Callable[..., Any], **options: Any) -> Callable[..., Tensor]:
    return lambda *inputs: function(*(x.transpose(1, 2) for x in inputs), **options).transpose(1, 2)


def _gradients(function: Callable[..., Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    with torch.enable_grad():
        return torch.autograd.grad(function(*leaves, is_causal=True), leaves, inputs[3])


def _varlen(offsets: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    sequences = (offsets, offsets, q.shape[1], k.shape[1])
    out: Any = flash_attn_varlen_func(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), *sequences, causal=True)
    return out.view(q.shape)


def _paged_decode(table: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Any:
    k_pages, v_pages = (x.view(-1, PAGE, *x.shape[2:]) for x in (k, v))
    return flash_attn_with_kvcache(q, k_pages, v_pages, cache_seqlens=k.shape[1], block_table=table)


def _mla(offsets: Tensor, pages: Tensor, q: Tensor, cache: Tensor) -> Tensor:
    """The heads share their keys, so torch can take them as queries."""
    (q_nope, q_pe), (latent, rotary) = q[:, 0].split(512, 2), cache.view(-1, PAGE, 576).split(512, 2)
    return mla_paged_decode(q_nope, q_pe, latent, rotary, offsets, pages, 576**-0.5)[0][:, None]


def _topk(indices: Tensor, q: Tensor, cache: Tensor) -> Tensor:
    return _by_rows(topk_attention, indices=indices)(q, cache, cache[..., :512])


def _mla_in_torch(q: Tensor, cache: Tensor) -> Tensor:
    return builtin_sdpa(q, cache, cache[..., :512])


def _rotary_in_torch(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)
