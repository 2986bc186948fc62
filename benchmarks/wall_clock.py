"""Timing whole models, host time included."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .timing import ROUNDS

# Compiling and recording CUDA graphs take this many.
WARM_UP_ROUNDS = 2
# A short job gets more rounds, until each model has run for this long.
LEAST_MILLISECONDS, MOST_ROUNDS = 300, 25
# The cosine of two models' results. Random layers amplify any rounding.
LEAST_AGREEMENT = 0.99


def milliseconds(
    models: dict[str, Any], job_of: Callable[[int], Callable[[Any], Tensor]], device: str
) -> dict[str, float]:
    """The models take turns at each round's job, and must agree with the last of them. The median round counts."""
    times: dict[str, list[float]] = {name: [] for name in models}
    names = list(models)
    for turn in range(WARM_UP_ROUNDS + MOST_ROUNDS):
        job, results, first = job_of(turn), {}, turn % len(names)
        for name in names[first:] + names[:first]:
            start = _finished(device)
            results[name] = job(models[name])
            times[name].append(1e3 * (_finished(device) - start))
        for name in names[:-1]:
            agreement = torch.cosine_similarity(
                results[name].float().flatten(), results[names[-1]].float().flatten(), 0
            )
            if not agreement > LEAST_AGREEMENT:
                raise RuntimeError(f"{name} and {names[-1]} disagree: their results have a cosine of {agreement:.3f}")
        counted = times[names[0]][WARM_UP_ROUNDS:]
        if len(counted) >= ROUNDS and sum(counted) >= LEAST_MILLISECONDS:
            break
    return {name: statistics.median(own[WARM_UP_ROUNDS:]) for name, own in times.items()}


def _finished(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
