"""Running a function of (B, H, S, D) tensors forward, or forward and backward, and comparing contenders' results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .timing import Calls

# Relative L2 between two implementations' results, each rounded to bfloat16 more than once.
ALLOWED_DIFFERENCE, ALLOWED_QUANTIZED = 2**-6, 0.08


def make_rows(batch: int, length: int, heads: int, head_dim: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(batch, length, heads, head_dim, device="cuda", dtype=dtype).transpose(1, 2).requires_grad_()


def make_call(function: Callable[..., Tensor], inputs: list[Tensor], training: bool) -> Callable[[], Any]:
    """Return a call that gives the output, or all gradients."""
    if not training:
        return partial(function, *(x.detach() for x in inputs))
    learned, grad = [x for x in inputs if x.requires_grad], inputs[0].detach().flip(2)
    return lambda: torch.autograd.grad(function(*inputs), learned, grad)


def compare(name: str, calls: Calls, peer: str) -> None:
    results: dict[str, Any] = {label: call() for label, call in calls.items()}
    for label, found in results.items():
        for own, expected in zip(found, results[peer]) if isinstance(found, tuple) else [(found, results[peer])]:
            difference = (own - expected).float().norm() / expected.float().norm()
            if not difference < (ALLOWED_QUANTIZED if label == "sageattn" else ALLOWED_DIFFERENCE):
                raise RuntimeError(f"{name}: {label} differs from {peer} by {difference:.2e}")
