"""Copies for tensors that the CUDA C++ kernels cannot read or write in place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import torch
from torch import Tensor

from ._operand import describe, in_reach, may_overlap, may_overlap_itself

_in_reach = lru_cache(maxsize=4096)(in_reach)
_may_overlap_itself = lru_cache(maxsize=4096)(may_overlap_itself)


def readable(tensor: Tensor) -> Tensor:
    """The tensor, or else an aligned copy whose rows are padded with zeros to a multiple of 8."""
    columns = tensor.shape[-1]
    if columns % 8:
        return torch.nn.functional.pad(tensor, (0, -columns % 8)).contiguous()
    return tensor if _in_reach(describe(tensor)) else tensor.clone(memory_format=torch.contiguous_format)


@contextmanager
def writing(targets: dict[str, Tensor], inputs: Sequence[Tensor | None]) -> Iterator[list[Tensor]]:
    """Each target, or a buffer for it where it is out of the kernels' reach or shares memory with another tensor."""
    buffers = []
    for index, (name, target) in enumerate(targets.items()):
        operand = describe(target)
        if _may_overlap_itself(operand):
            raise ValueError(f"{name} has strides {operand.strides}, so its elements may overlap; make it contiguous")
        others = (*inputs, *list(targets.values())[:index])
        # The float32 results (scales, means, lse) are written singly, into one flat array.
        fits = target.is_contiguous() if target.dtype == torch.float32 else _in_reach(operand)
        direct = fits and not any(other is not None and may_overlap(target, other) for other in others)
        buffers.append(target if direct else target.new_empty(target.shape))
    yield buffers
    for target, buffer in zip(targets.values(), buffers):
        if buffer is not target:
            target.copy_(buffer)
        # Autograd must learn that whatever it saved of the target is stale.
        torch.autograd.graph.increment_version(target)
