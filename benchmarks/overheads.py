"""What a call costs besides its arithmetic: memory, and loading."""

import subprocess
import sys
from types import ModuleType

import torch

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
    return {**_memory(lib), "load_and_first_call_s": _first_call()}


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
