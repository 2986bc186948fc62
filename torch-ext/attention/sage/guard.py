"""The guard: which heads would err too much if quantized. csrc/sage/guard.cuh and screen.cu have the same arithmetic.

Each run of 16 queries takes two tests, and one failure makes its head exact. NaN fails both.

- Rounding Q and K adds noise to each score, which becomes the relative error of its weight. Rounding to a step has the
  variance step² / 12, so the noise follows from the rows' norms and steps.
- Weights and values that are too small for their format vanish. That matters only if the output is far smaller than V,
  as under a sink whose own value is near zero. So the output must pass a floor.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .formats import LOG2_E, Operands
from .masks import needs_values

RUN = 16
# The deviation of a score's noise, against the largest key. With FP8's own 0.037, the error stays under 0.08.
MAX_NOISE = 0.06
# The 128 keys that share a step with a sink may each lose 2^-10 of e4m3 beside its 56, which is 4% of this. In any
# format, a smaller output would rest wholly on the sink's one score.
WEIGHT_FLOOR = 0.055
# No output passes whose squares underflow.
LEAST_FLOOR = 2.0**-100


class Thresholds(NamedTuple):
    noise_unit: float  # turns a step times a norm, in base 2, into a multiple of the allowed noise
    weight_floor: float  # of the output, in norms of V, where one key has all the weight
    value_floor: float  # of the output, in V's scales


def thresholds(operands: Operands) -> Thresholds:
    """A value of fewer than 8 of its format's smallest steps counts as coarsely rounded."""
    return Thresholds(
        1 / (MAX_NOISE * LOG2_E * math.sqrt(12)), WEIGHT_FLOOR, 2.0**-6 if operands.arithmetic.fp8 else 2.0**-21
    )


def screen(operands: Operands) -> None:
    """On the CPU this only sets the limits."""
    guard, v_scale, units = operands.guard, operands.v_scale, thresholds(operands)
    assert guard is not None
    energy, least = guard.value_energy.unbind(2)
    coarse = torch.zeros_like(least) if v_scale is None else (v_scale * units.value_floor).square().sum(2)
    # While no row of V is that small, none is rounded coarsely.
    floors = torch.stack([energy * units.weight_floor**2, coarse.masked_fill(least >= coarse, 0) + LEAST_FLOOR], 2)
    keys = guard.key_sizes.unflatten(0, (len(energy), -1)).amax(1) * units.noise_unit
    limits = torch.cat([keys, floors], 2).repeat_interleave(len(guard.limits) // energy.numel(), 1)
    guard.limits.copy_(limits.flatten(0, 1))
    guard.verdicts.zero_()[1:] = ~guard.limits[:, 2:].sum(1).isfinite()
    if operands.mask is not None and needs_values(operands.mask):
        guard.verdicts[1:] = 1


def judge(operands: Operands, q: Tensor, q_scale: Tensor, top_share: Tensor, output: Tensor) -> None:
    """Tensors are (B, Hq, rows, ...), from a multiple of `RUN` on. q is in integers, and a hidden row's share is 0."""
    assert operands.guard is not None
    verdicts, limits = operands.guard[:2]
    q, q_scale, top_share, output = (x.reshape(len(limits), -1, *x.shape[2:]) for x in (q, q_scale, top_share, output))
    norm, step, weights, values = limits[:, None, None].split(1, 3)
    q_step = q_scale * operands.scale_log2
    noise = (q_step * norm).square() + (q_step * step).square() * q.square().sum(3, keepdim=True)
    shortfall = top_share * weights + values - output.square().sum(3, keepdim=True)
    for excess in (noise - 1, shortfall if operands.mask is None else shortfall.masked_fill(top_share == 0, 0)):
        runs = pad(excess[..., 0], (0, -q.shape[2] % RUN)).unflatten(2, (-1, RUN)).sum(3)
        verdicts[1:] |= ~(runs <= 0).flatten(1).all(1)
