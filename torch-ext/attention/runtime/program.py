"""A call's whole work, as a planner writes it down: what to allocate, and which steps to take."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .device import Gpu
from .operand import ALIGNMENT, Operand, contiguous_strides

SCRATCH_ALIGNMENT = 256

# A kernel's arguments by name. A value is a number, an Operand for its address, a struct's own dict, or None for zeros.
Arguments = dict[str, Any]
Launch = tuple[str, Arguments]
Step = Callable[[list[Any]], object]


class Program:
    """A program serves every call whose tensors have the same layouts, and whose options are the same.

    It numbers its tensors in slots: None, then the inputs, then the allocations. A step is a launch, or a function
    that works in PyTorch. Without a GPU, all steps are of the second kind.
    """

    def __init__(self, tensors: Sequence[Any], slots: list[Any], addresses: Sequence[int], gpu: Gpu | None) -> None:
        """`tensors` are the call's, some of them None. `slots` has None, and then each distinct one once."""
        self.gpu, self.device, self._addresses, self._first_allocation = gpu, tensors[0].device, addresses, len(slots)
        self.inputs: list[Operand | None] = [None] * len(tensors)
        identities = [*map(id, slots)]
        for index, x in enumerate(tensors):
            if x is not None:
                slot = identities.index(id(x))
                aligned = addresses[slot] % ALIGNMENT == 0
                self.inputs[index] = Operand(tuple(x.shape), x.stride(), x.dtype, x.device, aligned, slot)
        self.allocations: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]] = []
        self.steps: list[Launch | Step] = []
        # The planner's questions to `overlaps`, each with its answer. Other answers need another program.
        self.overlap_guards: list[tuple[int, int, int, int, bool]] = []
        self.scratch_bytes = self._scratch_slot = self._scratch_end = 0
        self._last_steps: list[Step] = []

    def leave_free(self, multiprocessors: int) -> None:
        """Plan the rest as if the GPU had so many fewer."""
        if self.gpu is not None and multiprocessors > 0:
            if multiprocessors >= self.gpu.multiprocessors:
                raise ValueError(f"sm_margin is {multiprocessors}; the GPU has only {self.gpu.multiprocessors} SMs")
            self.gpu = self.gpu._replace(multiprocessors=self.gpu.multiprocessors - multiprocessors)

    def new(self, shape: Sequence[int], dtype: torch.dtype) -> Operand:
        """Allocate a tensor of its own, which can be a result and which steps in PyTorch can use."""
        layout = tuple(shape), contiguous_strides(shape), dtype
        self.allocations.append(layout)
        return Operand(*layout, self.device, True, self._first_allocation + len(self.allocations) - 1)

    def scratch(self, shape: tuple[int, ...], dtype: torch.dtype, kept: bool = True) -> Operand:
        """Reserve memory for the launches, all in one allocation. Unless it is `kept`, the next request reuses it."""
        if self.gpu is None:
            return self.new(shape, dtype)
        if not self._scratch_slot:
            self._scratch_slot = self._first_allocation + len(self.allocations)
            self.allocations.append(((0,), (1,), torch.uint8))
        start, size = self._scratch_end, math.prod(shape) * dtype.itemsize
        end = start + size + -size % SCRATCH_ALIGNMENT
        self.scratch_bytes, self._scratch_end = max(self.scratch_bytes, end), end if kept else start
        return Operand(shape, contiguous_strides(shape), dtype, self.device, True, self._scratch_slot, start)

    def launch(self, kernel: str, arguments: Arguments) -> None:
        self.steps.append((kernel, arguments))

    def zero(self, operand: Operand) -> Operand:
        """Fill an operand that has no gaps with zeros, and return it."""
        if self.gpu is None:
            self.call(Tensor.zero_, operand)
        elif size := operand.spanned_bytes():
            self.launch("memset", {"address": operand, "bytes": size})
        return operand

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """Add a step in PyTorch. The function gets a tensor for each operand, even inside tuples and lists."""
        self.steps.append(partial(_call, function, arguments))

    def call_last(self, function: Callable[..., object], *arguments: Any) -> None:
        """Add a step that follows all others, even those that are added later."""
        self._last_steps.insert(0, partial(_call, function, arguments))

    def check_values(self, function: Callable[..., object], *arguments: Any) -> None:
        """Add a step that reads tensors. On a GPU that means waiting, so there it runs only on request."""
        if self.gpu is None:
            self.call(function, *arguments)
        elif os.environ.get("ATTENTION_CHECK") == "1":
            self.steps.append(partial(_call_unless_capturing, function, arguments))

    def writes(self, *inputs: Operand) -> None:
        """Tell autograd that whatever it saved of these inputs is stale."""
        self._last_steps.append(partial(_increment_versions, [x.slot for x in inputs]))

    def overlaps(self, first: Operand, others: Iterable[Any]) -> bool:
        """Say whether an input's address range meets that of any other input."""
        found, size = False, first.spanned_bytes()
        for other in others:
            if other is not None and size and (other_size := other.spanned_bytes()):
                # They meet if the distance between their slots' addresses lies strictly between these two.
                low, high = first.offset - other.offset - other_size, first.offset - other.offset + size
                meet = low < self._addresses[other.slot] - self._addresses[first.slot] < high
                self.overlap_guards.append((first.slot, other.slot, low, high, meet))
                found |= meet
        return found

    def start_together(self, first: Operand, second: Operand) -> bool:
        """Say whether two inputs have the same address."""
        distance = first.offset - second.offset
        same = self._addresses[second.slot] - self._addresses[first.slot] == distance
        self.overlap_guards.append((first.slot, second.slot, distance - 1, distance + 1, same))
        return same

    def finish(self, results: Iterable[Operand | None]) -> list[int]:
        """Return the results' slots. A result may be a view of a whole allocation, which then gets its layout."""
        self.steps += self._last_steps
        if self._scratch_slot:
            self.allocations[self._scratch_slot - self._first_allocation] = (self.scratch_bytes,), (1,), torch.uint8
        slots = []
        for result in results:
            slots.append(0 if result is None else result.slot)
            if result is not None and result.slot >= self._first_allocation:
                self.allocations[result.slot - self._first_allocation] = result.shape, result.strides, result.dtype
        return slots


def dry_program(tensors: Sequence[Any], gpu: Gpu | None) -> Program:
    """Start a program that will never run, so that its tensors may also be meta or fake ones."""
    given, addresses = [x for x in tensors if x is not None], [0]
    storages = [x.untyped_storage() for x in given]
    for tensor, storage in zip(given, storages):
        # Storages without memory are placed far apart.
        start = (1 + storages.index(storage)) << 80 if storage.device.type == "meta" else storage.data_ptr()
        addresses.append(start + int(tensor.storage_offset()) * tensor.element_size())
    return Program(tensors, [None, *given], addresses, gpu)


def _call(function: Callable[..., object], arguments: tuple[Any, ...], tensors: list[Any]) -> None:
    function(*_with_tensors(arguments, tensors))


def _call_unless_capturing(function: Callable[..., object], arguments: tuple[Any, ...], tensors: list[Any]) -> None:
    if not torch.cuda.is_current_stream_capturing():
        _call(function, arguments, tensors)


def _increment_versions(slots: list[int], tensors: list[Any]) -> None:
    torch.autograd.graph.increment_version([tensors[slot] for slot in slots])


def _with_tensors(value: Any, tensors: list[Any]) -> Any:
    if isinstance(value, Operand):
        base = tensors[value.slot]
        return base.as_strided(value.shape, value.strides, base.storage_offset() + value.offset // base.element_size())
    if isinstance(value, (tuple, list)):
        return getattr(value, "_make", type(value))([_with_tensors(x, tensors) for x in value])
    return value
