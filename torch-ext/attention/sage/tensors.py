"""The callers' tensors: checking them, and bringing them into the form that the `Steps` take."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import torch
from torch import Tensor

from .._arguments import require_choice
from .._gpu import HOPPER, Capability, Gpu
from .._operand import describe, dtype_name, in_reach, may_overlap, may_overlap_itself
from .._tiling import MAX_COUNT, ceil_div
from .formats import HEAD_DIMS, QUANTIZED_ROWS

OLDEST = Capability(8, 0)
_in_reach = lru_cache(maxsize=4096)(in_reach)
_may_overlap_itself = lru_cache(maxsize=4096)(may_overlap_itself)


def heads_first(layout: str) -> bool:
    require_choice("tensor_layout", layout, ("HND", "NHD"))
    return layout == "HND"


def rows_of(name: str, tensor: Tensor, layout: int) -> Tensor:
    """A view in layout 0, NHD, of a tensor in layout 0 or 1, HND."""
    require_choice("tensor_layout", layout, (0, 1))
    if tensor.dim() != 4:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be 4-D")
    return tensor.transpose(1, 2) if layout else tensor


def shape_in(layout: int, sequences: int, rows: int, heads: int, columns: int) -> tuple[int, ...]:
    return (sequences, heads, rows, columns) if layout else (sequences, rows, heads, columns)


def check_tensor(
    name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], beside: Tensor, shape: Sequence[int] | None = None
) -> None:
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} is {dtype_name(tensor.dtype)}; it must be {' or '.join(map(dtype_name, dtypes))}")
    if tensor.device != beside.device:
        raise ValueError(f"{name} is on {tensor.device}; it must be on {beside.device}, like the other tensors")
    if shape is not None and tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {tuple(shape)}")


def check_head_dim(name: str, head_dim: int) -> None:
    if head_dim not in HEAD_DIMS:
        raise ValueError(f"{name} has head size {head_dim}; it must be 64 or 128")


def check_size(name: str, shape: Sequence[int]) -> None:
    """Not for symbolic sizes."""
    sequences, tokens, heads, _ = shape
    tiles = sequences * heads * ceil_div(tokens, QUANTIZED_ROWS)
    if max(tokens, tiles) > MAX_COUNT:
        raise ValueError(f"{name} has length {tokens} and makes {tiles} tiles; each may be at most {MAX_COUNT}")


def check_device(name: str, device: torch.device, gpu: Gpu | None, needed: Capability = OLDEST) -> None:
    """Hopper's own instructions are gone from later GPUs."""
    if gpu is None and device.type != "cpu":
        raise ValueError(f"{name} got tensors on {device}; they must be on a CUDA GPU or the CPU")
    if gpu is not None and (gpu.capability != needed if needed == HOPPER else gpu.capability < needed):
        later = "" if needed == HOPPER else " or later"
        raise RuntimeError(f"{name} needs compute capability {needed}{later}, but {device} has {gpu.capability}")


def readable(tensor: Tensor) -> Tensor:
    """The tensor, or else an aligned copy whose rows are padded with zeros to a multiple of 8."""
    columns = tensor.shape[-1]
    if columns % 8:
        return torch.nn.functional.pad(tensor, (0, -columns % 8)).contiguous()
    return tensor if _in_reach(describe(tensor)) else tensor.clone(memory_format=torch.contiguous_format)


def channels(tensor: Tensor | None) -> Tensor | None:
    """Means or scales as the `Steps` read them."""
    return None if tensor is None else readable(tensor.float().contiguous())


@contextmanager
def writing(targets: dict[str, Tensor], inputs: Sequence[Tensor | None]) -> Iterator[list[Tensor]]:
    """Each target, or a buffer for it where it is out of the kernels' reach or shares memory with another tensor."""
    buffers = []
    for index, (name, target) in enumerate(targets.items()):
        operand = describe(target)
        if _may_overlap_itself(operand):
            raise ValueError(f"{name} has strides {operand.strides}, so its elements may overlap; make it contiguous")
        others = (*inputs, *list(targets.values())[:index])
        # Scales and means are written singly, but some as one flat array.
        fits = _in_reach(operand) if target.dim() == 4 else target.is_contiguous()
        direct = fits and not any(other is not None and may_overlap(target, other) for other in others)
        buffers.append(target if direct else target.new_empty(target.shape))
    yield buffers
    for target, buffer in zip(targets.values(), buffers):
        if buffer is not target:
            target.copy_(buffer)
        # Autograd must learn that whatever it saved of the target is stale.
        torch.autograd.graph.increment_version(target)
