"""Times of exact attention with masks and windows, and in float32, beside PyTorch's routes."""

from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .shapes import Shape
from .timing import Calls, check_head, microseconds

MASKED = Shape(4, 4096, 16, 16, 128, 128, False)
WINDOW = 1024
WINDOWED = [Shape(2, 16384, 2048 // dim, 2048 // dim, dim, dim, True) for dim in (64, 128, 256)]
# Queries, keys and head size.
FLOAT32 = [(512, 512, 64), (4096, 4096, 64), (4096, 4096, 128), (16384, 16384, 128), (128, 65536, 128)]
# Two each of: one query, few keys, a head size of 32, and one of 96.
FLOAT32_ODD = [
    (1, 4096, 64),
    (1, 65536, 128),
    (65536, 16, 64),
    (16384, 77, 128),
    (1000, 1000, 32),
    (4096, 4096, 32),
    (1000, 1000, 96),
    (3000, 5000, 96),
]


def measure(lib: ModuleType) -> dict[str, Any]:
    return {
        "masks": [{"name": name, **_masked(lib, mask)} for name, mask in make_masks().items()],
        "windows": [{"head_dim": shape.head_dim, **_windowed(lib, shape)} for shape in WINDOWED],
        "float32": [_float32(lib, *sizes) for sizes in FLOAT32],
        "float32_odd": [_float32(lib, *sizes) for sizes in FLOAT32_ODD],
    }


def make_masks() -> dict[str, Tensor]:
    batch, length = MASKED.batch, MASKED.length
    position = torch.arange(length, device="cuda")
    document = position // (length // 8)
    return {
        "Random, (B, 1, S, S)": torch.rand(batch, 1, length, length, device="cuda") < 0.5,
        "Half padding, (B, 1, 1, S)": (position < length // 2).repeat(batch, 1, 1, 1),
        "8 documents, (1, 1, S, S)": (document[:, None] == document)[None, None],
        "bfloat16 bias, (1, H, S, S)": torch.randn(
            1, MASKED.heads, length, length, device="cuda", dtype=torch.bfloat16
        ),
    }


def masked_operations(mask: Tensor) -> float:
    return MASKED.operations * (mask.float().mean().item() if mask.dtype == torch.bool else 1)


def windowed_operations(shape: Shape) -> float:
    """The causal triangle, less the triangle of keys behind the window."""
    return shape.operations - replace(shape, length=shape.length - WINDOW - 1).operations


def _masked(lib: ModuleType, mask: Tensor) -> dict[str, float]:
    q, k, v = (x.transpose(1, 2) for x in MASKED.inputs())
    ours, peer = (partial(f, q, k, v, mask) for f in (lib.scaled_dot_product_attention, scaled_dot_product_attention))
    check_head(ours()[-1, -1], q[-1, -1], k[-1, -1], v[-1, -1], mask[-1, -1])
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return {"operations": masked_operations(mask), **microseconds({"ours": ours, "cuDNN": peer})}


def _windowed(lib: ModuleType, shape: Shape) -> dict[str, float]:
    q, k, v = shape.inputs()
    causal = partial(lib.attention, q, k, v, causal=True)
    windowed = partial(causal, window=(WINDOW, 0))
    behind = torch.arange(shape.length - 256, shape.length, device="cuda")[:, None] - torch.arange(shape.length).cuda()
    check_head(
        windowed()[-1, -256:, -1], q[-1, -256:, -1], k[-1, :, -1], v[-1, :, -1], (behind >= 0) & (behind <= WINDOW)
    )
    return {"operations": windowed_operations(shape), **microseconds({"window": windowed, "causal": causal})}


def _float32(lib: ModuleType, queries: int, keys: int, dim: int) -> dict[str, Any]:
    q, k, v = (torch.randn(rows, dim, device="cuda") for rows in (queries, keys, keys))
    scale = dim**-0.5
    calls: Calls = {
        "ours": partial(lib.softmax_attention, q, k, v, scale),
        "efficient": partial(scaled_dot_product_attention, q[None, None], k[None, None], v[None, None]),
        "matmuls": lambda: (q * scale @ k.T).softmax(1) @ v,
    }
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = calls["ours"]()
    scratch = torch.cuda.max_memory_allocated() - before - out.nbytes
    error = check_head(out[:256], q[:256], k, v)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        return {"sizes": [queries, keys, dim], "error": error, "scratch": scratch, **microseconds(calls)}
