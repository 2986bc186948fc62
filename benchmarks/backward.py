"""Throughput and memory of the backward pass."""

from dataclasses import asdict
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .peers import Contender, available_peers
from .shapes import Shape
from .timing import THROUGHPUT_ROUNDS, Calls, microseconds

# Of the forward pass's operations.
WORK = 2.5
# Relative L2 between two implementations' gradients, each rounded to bfloat16 more than once.
ALLOWED_DIFFERENCE = 2**-6


def measure(lib: ModuleType, shape: Shape) -> dict[str, Any]:
    contenders = {"ours": Contender(lambda q, k, v, causal: lib.attention(q, k, v, causal=causal)), **available_peers()}
    inputs = [x.requires_grad_() for x in shape.inputs()]
    grad = torch.randn_like(inputs[0])
    calls: Calls = {}
    for name, contender in contenders.items():
        with contender.setting():
            calls[name] = partial(
                _gradients, contender.attend(inputs[0], inputs[1], inputs[2], shape.causal), inputs, grad
            )
    for ours, theirs in zip(calls["ours"](), calls["FA2"]()):
        difference = (ours - theirs).norm() / theirs.norm()
        if not difference < ALLOWED_DIFFERENCE:
            raise RuntimeError(f"a gradient differs from FA2's on {shape}, by {difference:.2e}")
    times = microseconds(calls, rounds=THROUGHPUT_ROUNDS)
    tflops = {name: WORK * shape.operations / time / 1e6 for name, time in times.items()}
    return {**asdict(shape), "tflops": tflops}


def scratch(lib: ModuleType) -> dict[str, float]:
    """Peak memory of both passes beyond the inputs, the output and the gradients, in MB, by the length."""
    result = {}
    for length in (16000, 160000):
        inputs = [x.requires_grad_() for x in Shape(1, length, 16, 16, 128, 128, True).inputs()]
        grad = torch.randn_like(inputs[0])
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        _gradients(lib.attention(*inputs, causal=True), inputs, grad)
        result[str(length)] = (torch.cuda.max_memory_allocated() - before - 4 * grad.nbytes) / 1e6
    return result


def _gradients(out: Tensor, inputs: list[Tensor], grad: Tensor) -> Any:
    return torch.autograd.grad(out, inputs, grad, retain_graph=True)
