"""Running a call: find its program in the one cache, allocate, and launch."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from . import device
from .program import Program
from .torch_private import quick_allocator

# The oldest program makes way for a new one, so that ever new lengths leave the memory and the garbage collector alone.
MAX_PROGRAMS = 1024

# A planner takes a Program, an Operand or None for each tensor, and the options. It returns the results' operands.
Planner = Callable[..., Sequence[Any]]


class Executable(NamedTuple):
    """Holds what is kept of a program. Each run of launches is packed into one step of bytes."""

    allocations: list[Any]
    steps: list[Any]
    pick_results: Callable[[list[Any]], tuple[Any, ...]]
    device_index: int | None  # None without a GPU
    overlap_guards: list[tuple[int, int, int, int, bool]]
    # If the call needs gradients: what autograd keeps of it, and the slots of the tensors that it sees.
    recording: tuple[Any, list[int]] | None


programs: OrderedDict[bytes, Executable] = OrderedDict()
# This ends the key of a call that needs gradients.
_RECORDED = b"r"


def describe(planner: Planner, tensors: Sequence[Any], options: tuple[Any, ...], origin: tuple[Any, ...] = ()) -> Any:
    """Describe a call as torch-ext/describe.h says, or return None if its tensors are not all plain memory.

    `origin` is a public function and the arguments from which it made the call. If it passed on just the tensors that
    it got, the key is made of those arguments, so that `find_known` needs no more.
    """
    described = device.describe(origin) if origin else None
    if described is None or {*map(id, described[1])} != {id(None), *map(id, tensors)}:
        return device.describe((planner, *tensors, *options))
    # A tiny CPU tensor may have served as an option too, and then its value is in the program.
    is_ambiguous = tensors[0].is_cpu and any(x.numel() <= 2 for x in described[1][1:])
    return describe(planner, tensors, options) if is_ambiguous else described


def execute(
    planner: Planner, tensors: Sequence[Any], options: tuple[Any, ...], described: Any = None, recording: Any = None
) -> tuple[Any, ...]:
    """Run a call, and return its results. Only the first call with its key is checked and planned."""
    described = described or describe(planner, tensors, options)
    if described is None:
        # Such a call has no key, and is planned each time.
        slots = [None, *{id(x): x for x in tensors if x is not None}.values()]
        described = b"", slots, [0 if x is None else x.data_ptr() for x in slots], False
    key, slots, addresses, _ = described
    key = key if recording is None else key + _RECORDED
    found = programs.get(key)
    if found is None or not _overlaps_alike(found, addresses):
        found = _prepare(Program(tensors, slots, addresses, device.gpu_of(tensors[0].device)), planner, options)
        if recording is not None:
            found = found._replace(recording=(recording[0], [[*map(id, slots)].index(id(x)) for x in recording[1]]))
        if key:
            programs[key] = found
        if len(programs) > MAX_PROGRAMS:
            programs.popitem(last=False)
    return run(found, slots, addresses)


def find_known(origin: tuple[Any, ...]) -> tuple[Executable, list[Any], list[int]] | None:
    """Return `run`'s arguments if `execute` has kept the program of this call."""
    described = device.describe(origin)
    if described is None:
        return None
    key, slots, addresses, requires_grad = described
    found = programs.get(key + _RECORDED if requires_grad and torch.is_grad_enabled() else key)
    if found is None or (found.overlap_guards and not _overlaps_alike(found, addresses)):
        return None
    return found, slots, addresses


def run(executable: Executable, slots: list[Any], addresses: list[int]) -> tuple[Any, ...]:
    allocations, steps, pick_results, device_index, _, _ = executable
    new = quick_allocator(device_index)
    for shape, strides, dtype in allocations:
        tensor = new(shape, strides, dtype) if new else slots[1].new_empty_strided(shape, strides, dtype=dtype)
        slots.append(tensor)
        addresses.append(tensor.data_ptr())
    for step in steps:
        if type(step) is bytes:
            device.extension.run(step, device_index, addresses)
        else:
            step(slots)
    return pick_results(slots)


def _overlaps_alike(found: Executable, addresses: list[int]) -> bool:
    return all((low < addresses[b] - addresses[a] < high) == met for a, b, low, high, met in found.overlap_guards)


def _prepare(program: Program, planner: Planner, options: tuple[Any, ...]) -> Executable:
    results = program.finish(planner(program, *program.inputs, *options))
    steps: list[Any] = []
    for step in program.steps:
        if not isinstance(step, tuple):
            steps.append(step)
            continue
        assert program.gpu is not None
        packed = device.extension.pack(device.find_kernel(step[0], program.gpu.capability), step[1])
        steps.append(steps.pop() + packed if steps and type(steps[-1]) is bytes else packed)
    pick = itemgetter(*results) if len(results) > 1 else lambda slots: tuple(slots[slot] for slot in results)
    index = program.device.index if program.device.type == "cuda" else None
    return Executable(program.allocations, steps, pick, index, program.overlap_guards, None)
