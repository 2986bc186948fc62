"""What a call costs besides its arithmetic: host time, memory, and loading."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch.nn.functional import scaled_dot_product_attention

from builder.manifest import ROOT

from .shapes import Shape

_FIRST_CALL = """
import time, torch
from builder.local import load_build
x = torch.randn(1, 128, 4, 64, device="cuda", dtype=torch.bfloat16)
torch.cuda.synchronize()
start = time.perf_counter()
load_build().attention(x, x, x)
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def measure(lib: ModuleType) -> dict[str, float]:
    return {**_host_times(lib), **_memory(lib), "load_and_first_call_s": _first_call()}


def _host_times(lib: ModuleType) -> dict[str, float]:
    q, k, v = Shape(1, 128, 4, 4, 64, 64, False).inputs()
    calls: dict[str, Callable[[], object]] = {
        "host_us": partial(lib.attention, q, k, v),
        "host_with_autograd_us": partial(lib.attention, q.clone().requires_grad_(), k, v),
        "host_sdpa_us": partial(scaled_dot_product_attention, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)),
    }
    rounds = [{name: _microseconds(call) for name, call in calls.items()} for _ in range(9)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def _microseconds(call: Callable[[], object]) -> float:
    # Few enough that the launch queue never fills and holds the host back.
    calls = 500
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls * 1e6


def _memory(lib: ModuleType) -> dict[str, float]:
    q, k, v = Shape(1, 65536, 16, 16, 128, 128, True).inputs()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, lse = lib.attention(q, k, v, causal=True, return_lse=True)
    return {"scratch_bytes": torch.cuda.max_memory_allocated() - before - out.nbytes - lse.nbytes}


def _first_call() -> float:
    return float(
        subprocess.run([sys.executable, "-c", _FIRST_CALL], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    )
