"""Launches whose arguments name tensors: made at once, or recorded to be repeated on other tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import itemgetter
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
    """Launches on meta tensors, none of them a view. Those that are not `operands` become one scratch allocation.

    A replay lists the constants and the addresses once, and each launch picks its integers from that list in one call.
    """

    def __init__(self, launches: Sequence[Launch], operands: Sequence[Tensor | None], gpu: Gpu) -> None:
        offsets, self.scratch_bytes = _lay_out_scratch(launches, operands)
        self.gpu, self.offsets = gpu, list(offsets.values())
        self.constants = list({x or 0 for current in launches for x in current.arguments if not isinstance(x, Tensor)})
        constants = {value: place for place, value in enumerate(self.constants)}
        tensors = {key: place for place, key in enumerate([*map(id, operands), *offsets], len(constants))}
        self.launches = [
            (name, itemgetter(*(tensors[id(x)] if isinstance(x, Tensor) else constants[x or 0] for x in given)), floats)
            for name, given, floats in launches
        ]

    def replay(self, first: Tensor, others: Iterable[Tensor | None], given: tuple[float, ...] = ()) -> None:
        """The operands have the recorded ones' sizes and strides."""
        scratch, device = first.new_empty_strided((self.scratch_bytes,), (1,), dtype=torch.uint8), first.get_device()
        integers = [*self.constants, first.data_ptr(), *[0 if x is None else x.data_ptr() for x in others]]
        integers += map(scratch.data_ptr().__add__, self.offsets)
        for name, pick, floats in self.launches:
            launch(find_kernel(name, self.gpu.capability), device, pick(integers), given if floats is None else floats)


def _lay_out_scratch(launches: Sequence[Launch], operands: Sequence[Tensor | None]) -> tuple[dict[int, int], int]:
    """Each other tensor's offset, by its `id`, and the bytes that all need."""
    offsets: dict[int, int] = {}
    outside, total, kept = set(map(id, operands)), 0, 0
    for index, current in enumerate(launches):
        later = {id(x) for other in launches[index + 1 :] for x in other.tensors().values()}
        new = {id(x): x for x in current.tensors().values() if id(x) not in outside and id(x) not in offsets}
        end = kept
        # What no later launch reads goes last, and is then overwritten.
        for key in sorted(new, key=lambda key: key not in later):
            offsets[key] = end
            end += round_up(new[key].nbytes, SCRATCH_ALIGNMENT)
            kept = end if key in later else kept
        total = max(total, end)
    return offsets, total
