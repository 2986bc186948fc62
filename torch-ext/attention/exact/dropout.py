"""Dropout's seed, and which weights it keeps. cute_kernels/common/dropout.py has the same hash."""

from __future__ import annotations

import struct
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._arguments import optional_number
from .._checks import check_tensor
from .._library import define_op, is_exporting
from .._operand import Operand

_BITS = 2**32 - 1


def draw_seed(dropout_p: Any, beside: Tensor) -> tuple[float, Tensor | None]:
    """From torch's generator for the device, so that seeding, checkpointing and CUDA graphs treat it like any other."""
    share = optional_number("dropout_p", dropout_p)
    if not share:
        return 0.0, None
    if not (torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled()) or is_exporting():
        return share, _draw(beside)
    # Under a memory budget the compiler may draw again in the backward pass. Only for a checkpoint's random ops does it
    # restore the generator first, and only if they are not among those that it replaces with its own.
    return share, checkpoint(_draw_with_op, beside.device, use_reentrant=False)


def _draw(beside: Tensor) -> Tensor:
    return torch.randint(2**62, (1,), dtype=torch.int64, device=beside.device)


def _draw_with_op(device: torch.device) -> Tensor:
    """The new tensor keeps the compiler from merging two draws."""
    seed: Tensor = _draw_seed_op(torch.empty(1, dtype=torch.int64, device=device))
    return seed


_draw_seed_op = define_op(
    "_draw_seed(Tensor beside) -> Tensor",
    _draw,
    lambda beside: beside.new_empty(1, dtype=torch.int64),
    torch.Tag.nondeterministic_seeded,
)


def check_dropout(dropout_p: float, seed: Operand | None, q: Operand) -> None:
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}; it must be 0 to 1")
    if (seed is None) != (dropout_p == 0):
        raise ValueError(f"dropout_p is {dropout_p}; a seed goes with any but 0, and only then")
    if seed is not None:
        check_tensor("seed", seed, (torch.int64,), q, (1,))


def boost(dropout_p: float) -> float:
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


def dropout_integers(dropout_p: float) -> tuple[int, int]:
    """The fields of the kernels' `Dropout` after the seed."""
    return _threshold(dropout_p), struct.unpack("i", struct.pack("f", boost(dropout_p)))[0]


def kept(dropout_p: float, seed: Tensor, sequences: range, heads: int, queries: range, distances: range) -> Tensor:
    """(B, H, queries, keys) in bool. A key's distance is its number less Sk - Sq."""
    sequence, head, query, distance = (
        torch.arange(x.start, x.stop, device=seed.device).view(-1, *[1] * trailing)
        for x, trailing in zip((sequences, range(heads), queries, distances), (3, 2, 1, 0))
    )
    low, high = (_mix(_mix(half, sequence), head) for half in (seed, seed >> 32))
    return _mix(_mix(low, query) + high, distance) >= _threshold(dropout_p)


def _threshold(dropout_p: float) -> int:
    return min(round(dropout_p * 2**32), _BITS)


def _mix(state: Tensor, number: Tensor) -> Tensor:
    """32-bit arithmetic, in int64."""
    state = (state + (number * 0x9E3779B9 & _BITS)) & _BITS
    state = (state ^ (state >> 16)) * 0x7FEB352D & _BITS
    return (state ^ (state >> 15)) * (0x846CA68B - 2**32) & _BITS
