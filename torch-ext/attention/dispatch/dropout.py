"""Drawing dropout's seed."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..runtime.torch_private import is_exporting
from .library import define_op


def draw_seed(beside: Tensor) -> Tensor:
    """Use torch's generator for the device, so that seeding, checkpointing and CUDA graphs treat it like any other."""
    if not (torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled()) or is_exporting():
        return _draw(beside)
    # Under a memory budget the compiler may draw again in the backward pass. Only for a checkpoint's random ops does it
    # restore the generator first, and only if they are not among those that it replaces with its own.
    seed: Tensor = checkpoint(_draw_with_op, beside.device, use_reentrant=False)
    return seed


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
