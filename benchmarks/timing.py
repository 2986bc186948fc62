"""Checking contenders on one shape, and timing them in turns."""

import math
import random
import statistics
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from .peers import Contender, Setting
from .shapes import Shape

Calls = dict[str, Callable[[], Tensor]]

ROUNDS = 3
# For long calls, which run into the power limit: one round of those can be off by a tenth.
THROUGHPUT_ROUNDS = 5
_ORDER = random.Random(0)
# Relative L2, against float64.
ALLOWED_ERROR = {torch.bfloat16: 2**-8, torch.float32: 2e-6}


def throughputs(contenders: dict[str, Contender], shape: Shape, inputs: Sequence[Tensor] = ()) -> dict[str, float]:
    """In TFLOP/s."""
    q, k, v = inputs or shape.inputs()
    calls: Calls = {name: partial(contender.attend, q, k, v, shape.causal) for name, contender in contenders.items()}
    for name, contender in contenders.items():
        with contender.setting():
            check_rows(name, contender, calls[name](), (q, k, v), shape.causal)

    times = microseconds(calls, {name: contender.setting for name, contender in contenders.items()}, THROUGHPUT_ROUNDS)
    return {name: shape.operations / time / 1e6 for name, time in times.items()}


def microseconds(
    calls: Calls, settings: dict[str, Setting] | None = None, rounds: int = ROUNDS, duration: int = 100
) -> dict[str, float]:
    """Each round takes about `duration` milliseconds for each call, after a quarter of that to warm up."""
    # A torch for the CPU has no Triton, and may still redraw a run.
    from triton.testing import do_bench

    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        # The card throttles on power, so a time depends on what ran just before.
        for name in _ORDER.sample(list(calls), len(calls)):
            with settings[name]() if settings else nullcontext():
                times[name].append(do_bench(calls[name], duration // 4, duration, return_mode="median"))
    return {name: 1e3 * statistics.median(own) for name, own in times.items()}


def check_head(out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> float:
    """Returns the error."""
    scores = q.double() @ k.double().T / math.sqrt(q.shape[1])
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    exact = scores.softmax(1) @ v.double()
    error: float = ((out - exact).norm() / exact.norm()).item()
    if not error <= ALLOWED_ERROR[q.dtype]:
        raise RuntimeError(f"attention is wrong on K {tuple(k.shape)}: the relative error is {error:.2e}")
    return error


def check_rows(name: str, contender: Contender, out: Tensor, inputs: Sequence[Tensor], causal: bool) -> None:
    """Sampled rows of the first and the last head, against float64."""
    q, k, v = inputs
    length = q.shape[1]
    rows = torch.linspace(0, length - 1, 256, device=q.device).long()
    for end in (0, -1):
        scores = q[end, rows, end].double() @ k[end, :, end].double().T / math.sqrt(q.shape[3])
        if causal:
            scores.masked_fill_(torch.arange(length, device=q.device) > rows[:, None], -math.inf)
        exact = scores.softmax(-1) @ v[end, :, end].double()
        errors = (out[end, rows, end] - exact).norm(dim=1) / exact.norm(dim=1)
        wrong = rows[~(errors < contender.row_error)].tolist()
        # About one row in 16000 rests on a key whose score rounds badly. The CPU must then give that very row.
        if contender.has_recipe and len(wrong) == 1:
            head = [x[end, :, end][None, :, None].cpu() for x in inputs]
            recipe = contender.attend(head[0], head[1], head[2], causal)[0, wrong[0], 0]
            if (out[end, wrong[0], end].cpu() - recipe).norm() < ALLOWED_ERROR[torch.bfloat16] * recipe.norm():
                continue
        if wrong:
            raise RuntimeError(f"{name} is wrong on Q {tuple(q.shape)}: a row's relative error is {errors.max():.2e}")
