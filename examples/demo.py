"""Runs compiled causal attention on the GPU, or else on the CPU: from this checkout's build, or as pip installed it."""

import importlib
import math
import os
import time
from pathlib import Path

import torch

on_gpu = torch.cuda.is_available()
build = Path(__file__).resolve().parent.parent / "build"
if build.is_dir() or "LOCAL_KERNELS" in os.environ:
    import kernels

    os.environ.setdefault("LOCAL_KERNELS", f"org/attention={build}")
    lib = kernels.get_kernel("org/attention", version=1, backend="cuda" if on_gpu else "cpu")
else:
    lib = importlib.import_module("attention")
print(f"loaded   {Path(lib.__file__).parent}")

device = "cuda" if on_gpu else "cpu"
batch, length, heads, head_dim = (4, 4096, 16, 128) if on_gpu else (1, 1024, 4, 128)
torch.manual_seed(0)
q, k, v = (torch.randn(batch, length, heads, head_dim, device=device, dtype=torch.bfloat16) for _ in range(3))

print(lib.explain(q, k, v, causal=True))
attention = torch.compile(lib.attention, fullgraph=True)
out = attention(q, k, v, causal=True)

q64, k64, v64 = (x[-1, :, -1].double() for x in (q, k, v))
future = torch.ones(length, length, dtype=torch.bool, device=device).triu(1)
exact = (q64 @ k64.T / math.sqrt(head_dim)).masked_fill(future, -math.inf).softmax(-1) @ v64
print(f"error    {(out[-1, :, -1] - exact).norm() / exact.norm():.1e} (relative L2 of one head, against float64)")


def finished() -> float:
    if on_gpu:
        torch.cuda.synchronize()
    return time.perf_counter()


calls = 20
start = finished()
for _ in range(calls):
    attention(q, k, v, causal=True)
seconds = (finished() - start) / calls
operations = 2 * batch * heads * length**2 * head_dim
name = torch.cuda.get_device_name() if on_gpu else "the CPU"
print(f"time     {seconds * 1e3:.2f} ms a call, {operations / seconds / 1e12:.3g} TFLOP/s, on {name}")
