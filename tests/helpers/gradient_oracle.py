"""Gradients beside those of plain attention."""

import math
from functools import partial
from unittest import mock

import torch
from oracle import FLOAT32_ERROR, plain_attention, poisoned_memory

# Of the largest gradient of V: what float32 sums leave of a gradient that is exactly 0.
CANCELLED = 1e-5


def gradients(function, inputs, grads, dtype=None):
    """`function` returns (out, lse). `grads` has a gradient for the first or for both."""
    leaves = [(x if dtype is None else x.to(dtype)).detach().requires_grad_() for x in inputs]
    results = function(*leaves)[: len(grads)]
    return torch.autograd.grad(results, leaves, [grad.to(x.dtype) for grad, x in zip(grads, results)])


def assert_gradients(ours, plain, inputs, through_lse=True, emulated=False):
    """`inputs` start with Q, K and V. Each gradient may err twice as much as plain attention's in the same dtype.

    On few elements that can be lucky, so its error counts as at least one rounding of the largest. The float32
    kernels may err by FLOAT32_ERROR of that, as in the forward pass.
    """
    with torch.no_grad():
        out, lse = plain(*inputs)
    grads = [torch.randn_like(out), torch.randn_like(lse).masked_fill(lse == -math.inf, 0)][: 1 + through_lse]
    usual, exact = (gradients(plain, inputs, grads, dtype) for dtype in (None, torch.double))
    # The poison comes from deterministic mode, which would also choose the kernels.
    with poisoned_memory(), mock.patch("torch.are_deterministic_algorithms_enabled", return_value=False):
        found = gradients(ours, inputs, grads)
    for index, (own, given) in enumerate(zip(found, inputs, strict=True)):
        assert (own.shape, own.dtype) == (given.shape, given.dtype)
        error, usual_error, size = (largest(x) for x in (own - exact[index], usual[index] - exact[index], exact[index]))
        floor = max(torch.finfo(inputs[0].dtype).eps / 2 * size, CANCELLED * largest(exact[2]) * (size < CANCELLED))
        allowed = FLOAT32_ERROR * size * ((own.is_cuda or emulated) and inputs[0].dtype == torch.float32)
        assert error <= max(2 * usual_error, 2 * floor, allowed), f"input {index}"
    return found


def check_gradients(flash, q, k, v, learnt=(), through_lse=True, **options):
    """`learnt` names the options that get a gradient."""

    def run(function, q, k, v, *others):
        return function(q, k, v, **options | dict(zip(learnt, others)))

    ours = partial(flash.lib.attention, return_lse=True, strategy=flash.strategy)
    inputs = [q, k, v, *(options[name] for name in learnt)]
    return assert_gradients(
        partial(run, ours), partial(run, plain_attention), inputs, through_lse, flash.place == "emulated"
    )


def largest(values):
    return values.abs().max().item() if values.numel() else 0.0
