"""Throughput and memory of quantized attention, and the bandwidth of the quantization ops."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .peers import BASELINE, Contender, available_peers, sage_peers
from .shapes import Shape
from .timing import THROUGHPUT_ROUNDS, Calls, microseconds, throughputs

# Each function, and the relative error that its worst row may have.
FUNCTIONS = {
    "FP8": ("sageattn_qk_int8_pv_fp8_cuda_sm90", 0.08),
    "fp16": ("sageattn_qk_int8_pv_fp16_cuda", 0.03),
    "sageattn": ("sageattn", 0.08),
}


def measure(lib: ModuleType, shape: Shape) -> dict[str, Any]:
    contenders = {
        label: Contender(partial(_in_nhd, getattr(lib, name)), row_error=error, has_recipe=True)
        for label, (name, error) in FUNCTIONS.items()
    }
    contenders["exact"] = Contender(lambda q, k, v, causal: lib.attention(q, k, v, causal=causal))
    contenders[BASELINE] = available_peers()[BASELINE]
    return {**asdict(shape), "tflops": throughputs(contenders | sage_peers(), shape)}


def guard_costs(lib: ModuleType, shape: Shape) -> dict[str, Any]:
    """Microseconds with and without the guard, as a varlen call, and on two inputs that make all heads exact."""
    q, k, v = shape.inputs()
    loud, offsets = q * 60, torch.arange(shape.batch + 1, dtype=torch.int32, device="cuda") * shape.length
    packed = (*(x.flatten(0, 1) for x in (q, k, v)), offsets, offsets, shape.length, shape.length, shape.causal)
    sunk = _with_sink(q, k, v)
    guarded = {
        "sageattn": partial(lib.sageattn, q, k, v, "NHD", shape.causal),
        "varlen": partial(lib.sageattn_varlen, *packed),
        "large scores": partial(lib.sageattn, loud, k, v, "NHD", shape.causal),
        "sink": partial(lib.sageattn, *sunk, "NHD", shape.causal),
    }
    shares = [call(return_quantized=True)[1].float().mean().item() for call in guarded.values()]
    if shares != [1, 1, 0, 0]:
        raise RuntimeError(f"on {shape}, the quantized shares of {list(guarded)} are {shares}")
    calls: Calls = {
        "FP8": partial(_in_nhd, getattr(lib, FUNCTIONS["FP8"][0]), q, k, v, shape.causal),
        **guarded,
        "exact, large scores": partial(lib.attention, loud, k, v, causal=shape.causal),
        "exact, sink": partial(lib.attention, *sunk, causal=shape.causal),
    }
    return {**asdict(shape), "us": microseconds(calls, rounds=THROUGHPUT_ROUNDS)}


def bandwidths(lib: ModuleType) -> dict[str, float]:
    """The bytes of each op's tensors, once each, over its time; in TB/s."""
    batch, heads, tokens, dim = 8, 32, 8192, 128
    rows = torch.randn(batch, heads, tokens, dim, device="cuda", dtype=torch.bfloat16)
    columns = torch.randn(batch, heads, dim, tokens, device="cuda", dtype=torch.bfloat16)
    int8, fp8 = torch.empty_like(rows, dtype=torch.int8), torch.empty_like(columns, dtype=torch.float8_e4m3fn)
    floats = partial(torch.zeros, batch, heads, device="cuda")
    arguments = {
        "quant_per_block_int8_cuda": (rows, int8, floats(tokens // 128), 0.1, 128),
        "quant_per_block_int8_fuse_sub_mean_cuda": (rows, floats(dim).to(rows), int8, floats(tokens // 64), 64),
        "quant_per_warp_int8_cuda": (rows, int8, floats(tokens // 32), 128, 32),
        "sub_mean_cuda": (rows, floats(dim).to(rows), rows.half()),
        "transpose_pad_permute_cuda": (rows, columns),
        "scale_fuse_quant_cuda": (columns, fp8, floats(dim), tokens, 448.0),
        "mean_scale_fuse_quant_cuda": (columns, fp8, floats(dim), floats(dim), tokens, 448.0),
    }
    times = microseconds({name: partial(getattr(lib.ops, name), *given, 1) for name, given in arguments.items()})
    return {
        name: sum(x.nbytes for x in given if isinstance(x, Tensor)) / times[name] / 1e6
        for name, given in arguments.items()
    }


def scratch(lib: ModuleType) -> dict[str, float]:
    """Peak memory beyond the inputs and the output, in bytes for each element of K."""
    q, k, v = Shape(1, 32768, 16, 16, 128, 128, True).inputs()
    result = {}
    for label in ("FP8", "fp16"):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        _in_nhd(getattr(lib, FUNCTIONS[label][0]), q, k, v, True)
        result[label] = (torch.cuda.max_memory_allocated() - before - q.nbytes) / k.numel()
    return result


def _with_sink(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Key 0 scores 12 for every query, and its value is zero. Only the guard's test of the output fails on this."""
    q, k, v = q.clone(), k.clone(), v.clone()
    q[..., 0], k[..., 0], k[:, 0], v[:, 0] = q.shape[3] ** 0.5, 0, 0, 0
    k[:, 0, :, 0] = 12
    return q, k, v


def _in_nhd(function: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return function(q, k, v, "NHD", causal)
