"""Planning and launching the Hopper forward kernel."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .._checks import FLOAT32
from .._gpu import HOPPER, Gpu, find_kernel, launch
from .._instances import SM90_FORWARD, Sm90Forward
from .._operand import ALIGNMENT, contiguous_strides, dtype_name, in_reach
from .._tiling import MAX_COUNT, Schedule, Workload, round_up
from .problem import Call, Problem

ELEMENT_BYTES = 2
VECTOR = ALIGNMENT // ELEMENT_BYTES
SMALLEST_FLOAT32 = 2.0**-149
LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Sm90:
    problem: Problem
    instance: Sm90Forward
    schedule: Schedule
    copied: tuple[bool, ...]  # for Q, K, V and the output: whether it goes through an aligned buffer

    def run(self, call: Call, scale: float, out: Tensor, lse: Tensor | None) -> None:
        q, k, v, result = call.q, call.k, call.v, out
        if True in self.copied:
            q, k, v = (_aligned_like(x).copy_(x) if copy else x for x, copy in zip((q, k, v), self.copied))
            result = _aligned_like(out) if self.copied[3] else out
        counter = q.new_zeros(1, dtype=torch.int32) if self.schedule.dynamic else None
        addresses = (
            q.data_ptr(),
            k.data_ptr(),
            v.data_ptr(),
            result.data_ptr(),
            0 if lse is None else lse.data_ptr(),
            0 if counter is None else counter.data_ptr(),
        )
        # Hidden scores are infinite, so the factor must be neither zero nor infinite.
        scale_log2 = math.copysign(min(max(abs(scale) * LOG2_E, SMALLEST_FLOAT32), FLOAT32.max), scale)
        launch(self._kernel, self.problem.q.device.index, addresses + self._integers, (scale, scale_log2))
        if result is not out:
            out.copy_(result)

    def steps(self) -> dict[str, str]:
        instance, schedule = self.instance, self.schedule
        order = "drawn from a counter" if schedule.dynamic else "in a fixed order"
        sizes = (("D", self.problem.q.shape[3], instance.head_dim), ("Dv", self.problem.v.shape[3], instance.value_dim))
        padding = [f"{name} {size} to {padded}" for name, size, padded in sizes if size != padded]
        copies = [name for name, copy in zip(("Q", "K", "V", "out"), self.copied) if copy]
        return {
            "kernel": instance.name,
            "tiles": f"{schedule.tiles} of {instance.tile_rows} queries, in steps of {instance.tile_keys} keys",
            "grid": f"{schedule.blocks} blocks of {instance.warpgroups} consumer warpgroups; tiles {order}",
            "splits": "1",
            "padding": f"{', '.join(padding)}, on chip" if padding else "none",
            "copies": f"{', '.join(copies)}: rows are not contiguous and 16-byte aligned" if copies else "none",
        }

    @cached_property
    def _kernel(self) -> int:
        return find_kernel(self.instance.name, HOPPER)

    @cached_property
    def _integers(self) -> tuple[int, ...]:
        """The arguments of `cute_kernels.sm90.forward.launch` that follow the addresses."""
        problem, schedule = self.problem, self.schedule
        sequences, queries, heads, head_dim = problem.q.shape
        _, keys, kv_heads, value_dim = problem.v.shape
        integers = [sequences, queries, keys, heads, kv_heads, head_dim, value_dim, round_up(value_dim, VECTOR)]
        for operand, copy in zip((problem.q, problem.k, problem.v, problem.out), self.copied):
            if operand is None or copy:
                integers += _aligned_strides(problem.out_shape if operand is None else operand.shape)
            else:
                # The stride of a dimension of size 1 can be anything, but TMA checks it.
                integers += [stride if size > 1 else VECTOR for size, stride in zip(operand.shape[:3], operand.strides)]
        diagonal = keys if not problem.causal else 0 if problem.top_left else keys - queries
        return (*integers, diagonal, schedule.row_tiles, schedule.section, schedule.blocks)


def plan_sm90(problem: Problem, gpu: Gpu) -> Sm90:
    for name, operand in (("Q", problem.q), ("K", problem.k)):
        if operand.shape[1] > MAX_COUNT:
            raise ValueError(f"{name} has length {operand.shape[1]}; the kernel takes at most {MAX_COUNT}")
    sequences, queries, heads, head_dim = problem.q.shape
    _, keys, kv_heads, value_dim = problem.v.shape
    work = Workload(sequences * heads, heads // kv_heads, queries, keys, problem.causal)
    instance = min(_candidates(problem), key=lambda x: work.busiest_scores(gpu, x.tile_rows, x.tile_keys) / x.speed)
    schedule = work.schedule(gpu, instance.tile_rows, (head_dim + value_dim) * ELEMENT_BYTES)
    if schedule.tiles > MAX_COUNT:
        raise ValueError(f"Q {problem.q} makes {schedule.tiles} tiles; the kernel takes at most {MAX_COUNT}")
    writes_in_place = problem.out_shape[3] % VECTOR == 0 and (problem.out is None or in_reach(problem.out))
    copied = (*(not in_reach(operand) for operand in (problem.q, problem.k, problem.v)), not writes_in_place)
    return Sm90(problem, instance, schedule, copied)


def _candidates(problem: Problem) -> list[Sm90Forward]:
    """The tilings of the smallest head sizes that hold the problem's."""
    dtype, head_dim, value_dim = dtype_name(problem.q.dtype), problem.q.shape[3], problem.v.shape[3]
    fitting = [x for x in SM90_FORWARD if x.dtype == dtype and x.head_dim >= head_dim and x.value_dim >= value_dim]
    smallest = min(x.head_dim + x.value_dim for x in fitting)
    return [x for x in fitting if x.head_dim + x.value_dim == smallest]


def _aligned_like(tensor: Tensor) -> Tensor:
    """A buffer whose rows start on 16 bytes. The kernel never reads the gaps between them."""
    *outer, columns = tensor.shape
    return tensor.new_empty((*outer, round_up(columns, VECTOR)))[..., :columns]


def _aligned_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return contiguous_strides((*shape[:3], round_up(shape[3], VECTOR)))[:3]
