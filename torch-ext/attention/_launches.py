"""Launches whose arguments name tensors: made at once, or recorded to be repeated on other tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Union

import torch
from torch import Tensor

from ._gpu import Gpu, address, find_kernel, launch
from ._tiling import round_up

SCRATCH_ALIGNMENT = 256

Arguments = tuple[Union[int, Tensor, None], ...]
Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides and dtype


def layout_of(tensor: Tensor | None) -> Layout | None:
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype)


def stand_in(layout: Layout | None) -> Tensor | None:
    """A tensor to record launches on."""
    return None if layout is None else torch.empty_strided(layout[0], layout[1], dtype=layout[2], device="meta")


class Launch(NamedTuple):
    kernel: str
    arguments: Arguments  # a tensor stands for its address, and None for 0
    floats: tuple[float, ...] | None  # None for those that each replay gives

    def start(self, gpu: Gpu, device: int) -> None:
        integers = tuple(x if isinstance(x, int) else address(x) for x in self.arguments)
        launch(find_kernel(self.kernel, gpu.capability), device, integers, self.floats or ())

    def tensors(self) -> dict[int, Tensor]:
        """By their position among the arguments."""
        return {position: x for position, x in enumerate(self.arguments) if isinstance(x, Tensor)}


class Recording:
    """Launches on meta tensors, none of them a view. Those that are not `operands` become one scratch allocation."""

    def __init__(self, launches: Sequence[Launch], operands: Sequence[Tensor | None], gpu: Gpu) -> None:
        # Each tensor's base, and its offset from that. The last base is the scratch's.
        places = {id(x): (index, 0) for index, x in enumerate(operands)}
        self.gpu, self.scratch_bytes, kept = gpu, 0, 0
        for index, current in enumerate(launches):
            later = {id(x) for other in launches[index + 1 :] for x in other.tensors().values()}
            new = {id(x): x for x in current.tensors().values() if id(x) not in places}
            end = kept
            # What no later launch reads goes last, and is then overwritten.
            for key in sorted(new, key=lambda key: key not in later):
                places[key] = (len(operands), end)
                end += round_up(new[key].nbytes, SCRATCH_ALIGNMENT)
                kept = end if key in later else kept
            self.scratch_bytes = max(self.scratch_bytes, end)
        self.launches = [
            (
                name,
                [x if isinstance(x, int) else 0 for x in arguments],
                [(position, *places[id(x)]) for position, x in enumerate(arguments) if isinstance(x, Tensor)],
                floats,
            )
            for name, arguments, floats in launches
        ]

    def replay(self, first: Tensor, others: Iterable[Tensor | None], given: tuple[float, ...] = ()) -> None:
        """The operands have the recorded ones' sizes and strides."""
        scratch, device = first.new_empty(self.scratch_bytes, dtype=torch.uint8), first.get_device()
        bases = [first.data_ptr(), *map(address, others), scratch.data_ptr()]
        for name, template, patches, floats in self.launches:
            integers = template.copy()
            for position, base, offset in patches:
                integers[position] = bases[base] + offset
            launch(find_kernel(name, self.gpu.capability), device, tuple(integers), given if floats is None else floats)
