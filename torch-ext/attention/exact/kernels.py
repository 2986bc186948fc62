"""Planning and launching the forward kernels."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from .._checks import FLOAT32
from .._gpu import Gpu, address, find_kernel, launch
from .._instances import ARCHS, Combine, Float32Forward, ForwardInstance, Sm90Forward
from .._operand import ALIGNMENT, Operand, contiguous_strides, in_reach
from .._tail import Tail
from .._tiling import MAX_COUNT, Schedule, ceil_div, round_up
from .choice import choose_instance, cutter_of, workload
from .dropout import dropout_integers
from .masks import NO_MASK, MaskReader
from .problem import Call, Problem

SMALLEST_FLOAT32 = 2.0**-149
LOG2_E = math.log2(math.e)

Integers = tuple[int, ...]


@dataclass(frozen=True)
class Kernel:
    problem: Problem
    gpu: Gpu
    instance: ForwardInstance
    schedule: Schedule
    tail: Tail
    splits: int
    copied: tuple[bool, ...]  # for Q, K, V and the output: whether it goes through an aligned buffer
    mask: MaskReader | None

    def run(self, call: Call, scale: float, out: Tensor, lse: Tensor | None) -> None:
        if self._settled:
            addresses = (call.q.data_ptr(), call.k.data_ptr(), call.v.data_ptr(), out.data_ptr(), address(lse))
            launch(self._kernel, self.problem.q.device.index, addresses + self._settled, score_factors(scale, None))
        else:
            self._run_with_buffers(call, scale, out, lse)

    def _run_with_buffers(self, call: Call, scale: float, out: Tensor, lse: Tensor | None) -> None:
        q, k, v, result = call.q, call.k, call.v, out
        if True in self.copied:
            q, k, v = (aligned_like(x).copy_(x) if copy else x for x, copy in zip((q, k, v), self.copied))
            result = aligned_like(out) if self.copied[3] else out
        parts_at, tops_at, size = self._scratch_offsets
        scratch = q.new_empty(size, dtype=torch.uint8) if size else None
        if self.schedule.dynamic:
            scratch = q.new_zeros(1, dtype=torch.int32)
        options = self._options(call) if self.instance.scope else None
        base = address(scratch)
        others = (base, *map(address, options)) if options else (base, 0, 0, 0, 0)
        floats, device = score_factors(scale, call.softcap), self.problem.q.device.index
        for offset, integers, combining in self._passes:
            inputs = (q.data_ptr(), k.data_ptr(), v.data_ptr() + offset)
            targets = (result.data_ptr() + offset, address(lse))
            written = (base + parts_at, base + tops_at) if combining else targets
            launch(self._kernel, device, inputs + written + others + integers, floats)
            if combining:
                launch(self._combine, device, written + targets + combining, ())
        if result is not out:
            out.copy_(result)

    def steps(self) -> dict[str, str]:
        instance, schedule, passes = self.instance, self.schedule, len(self._passes)
        grid = f"{schedule.blocks} blocks"
        if isinstance(instance, Sm90Forward):
            order = "drawn from a counter" if schedule.dynamic else "in a fixed order"
            grid += f" of {instance.warpgroups} consumer warpgroups; tiles {order}"
        tiles = f"{schedule.tiles} of {instance.tile_rows} queries, in steps of {instance.tile_keys} keys"
        if self.tail.pieces > 1:
            tiles += f"; the last {schedule.tiles - self.tail.whole} are cut in {self.tail.pieces}"
        copied = [copy_note(self.copied)] * (True in self.copied)
        copied += [f"K and V, split into pairs of float16 in {self._image_bytes} bytes"] * bool(self._image_bytes)
        return {
            "kernel": instance.name + f", once for each {instance.value_dim} columns of V" * (passes > 1),
            **({"mask": str(self.mask)} if self.mask else {}),
            "tiles": tiles,
            "grid": grid,
            "splits": str(self.splits),
            "padding": padding_note(self.problem.q, self.problem.v, instance, passes),
            "copies": "; ".join(copied) or "none",
        }

    def _options(self, call: Call) -> tuple[Tensor | None, ...]:
        """The sinks, the mask, its lists and the seed."""
        sinks = None if call.sinks is None else call.sinks.float().contiguous()
        mask = self.mask.prepare(call.mask) if self.mask and call.mask is not None else (None, None)
        return sinks, *mask, call.seed

    @cached_property
    def _settled(self) -> Integers:
        """What follows the operands' addresses, if there is one launch and it needs no other tensor."""
        needs_more = True in self.copied or self._scratch_offsets[-1] or self.schedule.dynamic or self.instance.scope
        return () if needs_more or len(self._passes) > 1 else (0, 0, 0, 0, 0, *self._passes[0][1])

    @cached_property
    def _kernel(self) -> int:
        return find_kernel(self.instance.name, self.gpu.capability)

    @cached_property
    def _combine(self) -> int:
        return find_kernel(Combine(ARCHS[self.gpu.capability.major]).name, self.gpu.capability)

    @cached_property
    def _image_bytes(self) -> int:
        instance, (sequences, keys, heads, _) = self.instance, self.problem.k.shape
        if not isinstance(instance, Float32Forward) or not instance.stages:
            return 0
        return sequences * heads * ceil_div(keys, instance.tile_keys) * 2 * instance.presplit_bytes

    @cached_property
    def _scratch_offsets(self) -> tuple[int, int, int]:
        """A float32 kernel's images come first. Where the splits' outputs start, their tops and totals, and the end."""
        row_bytes = 4 * self.splits * math.prod(self.problem.lse_shape) * (self.splits > 1)
        columns = round_up(min(self.problem.v.shape[3], self.instance.value_dim), _vector(self.problem.q))
        tops_at = self._image_bytes + row_bytes * columns
        return self._image_bytes, tops_at, tops_at + 2 * row_bytes

    @cached_property
    def _passes(self) -> list[tuple[int, Integers, Integers]]:
        """For each run of V's columns: its offset in bytes, and what follows the addresses in each launch.

        Those are `launch` in cute_kernels/forward.py and, if there are splits, in cute_kernels/float32/combine.py.
        """
        problem, schedule, step = self.problem, self.schedule, self.instance.value_dim
        sequences, queries, heads, head_dim = problem.q.shape
        _, keys, kv_heads, value_dim = problem.v.shape
        q, k, v, out = map(self._strides, (problem.q, problem.k, problem.v, problem.out), self.copied)
        options = (*(self.mask.integers if self.mask else NO_MASK), *problem.bounds(), self.splits)
        order = (schedule.row_tiles, schedule.section, schedule.blocks, *self.tail)
        passes = []
        for first in range(0, value_dim, step):
            columns = min(value_dim - first, step)
            stored = round_up(columns, _vector(problem.q))
            sizes = (
                *dropout_integers(problem.dropout_p),
                sequences,
                queries,
                keys,
                heads,
                kv_heads,
                head_dim,
                columns,
                stored,
            )
            written = out if self.splits == 1 else (heads * queries * stored, stored, queries * stored)
            integers = (*sizes, *q, *k, *v, *written, *options, *order)
            combining = (*out, stored, self.splits, sequences, queries, heads) if self.splits > 1 else ()
            passes.append((first * problem.q.dtype.itemsize, integers, combining))
        return passes

    def _strides(self, operand: Operand | None, copied: bool) -> Integers:
        vector = _vector(self.problem.q)
        if operand is None or copied:
            *outer, columns = self.problem.out_shape if operand is None else operand.shape
            return contiguous_strides((*outer, round_up(columns, vector)))[:3]
        # The stride of a dimension of size 1 can be anything, but TMA checks it.
        return tuple(stride if size > 1 else vector for size, stride in zip(operand.shape[:3], operand.strides))


def plan_kernel(problem: Problem, family: str, gpu: Gpu) -> Kernel:
    instance, splits = choose_instance(problem, family, gpu)
    key_bytes = (problem.k.shape[3] + problem.v.shape[3]) * problem.q.dtype.itemsize
    work, cutter = workload(problem, instance.tile_rows), cutter_of(instance)
    schedule = work.schedule(gpu, instance.tile_rows, key_bytes)
    schedule, tail = cutter.cut(work, schedule, gpu) if cutter else (schedule, Tail(schedule.tiles))
    if not isinstance(instance, Sm90Forward):
        schedule = schedule._replace(blocks=schedule.tiles * splits, dynamic=False)
    elif problem.mask is not None:
        # The host cannot know how uneven the tiles are.
        schedule = schedule._replace(dynamic=schedule.tiles > schedule.blocks)
    count = max(schedule.tiles, schedule.blocks)
    if count > MAX_COUNT:
        raise ValueError(f"Q {problem.q} makes {count} tiles; the kernel takes at most {MAX_COUNT}")

    vector = _vector(problem.q)
    # Only TMA can stop within a vector.
    ragged = [not isinstance(instance, Sm90Forward) and x.shape[3] % vector != 0 for x in problem[:3]]
    writes_in_place = problem.out_shape[3] % vector == 0 and (problem.out is None or in_reach(problem.out))
    copied = (*(odd or not in_reach(x) for x, odd in zip(problem[:3], ragged)), not writes_in_place)
    mask = problem.mask and MaskReader(problem, problem.mask, instance, gpu)
    return Kernel(problem, gpu, instance, schedule, tail, splits, copied, mask)


def padding_note(q: Operand, v: Operand, instance: ForwardInstance, passes: int) -> str:
    sizes = (("D", q.shape[-1], instance.head_dim), ("Dv", v.shape[-1], passes * instance.value_dim))
    padding = [f"{name} {size} to {padded}" for name, size, padded in sizes if size != padded]
    return f"{', '.join(padding)}, on chip" if padding else "none"


def copy_note(copied: tuple[bool, ...]) -> str:
    names = [name for name, copy in zip(("Q", "K", "V", "out"), copied) if copy]
    return f"{', '.join(names)}: rows are not contiguous and 16-byte aligned" * bool(names)


@lru_cache(maxsize=256)
def score_factors(scale: float, softcap: float | None) -> tuple[float, float, float]:
    """A forward kernel's floats. Hidden scores are infinite, so the second must be neither zero nor infinite."""
    scale_log2 = math.copysign(min(max(abs(scale) * LOG2_E, SMALLEST_FLOAT32), FLOAT32.max), scale)
    return scale, scale_log2, softcap or 0.0


def _vector(tensor: Tensor | Operand) -> int:
    return ALIGNMENT // tensor.dtype.itemsize


def aligned_like(tensor: Tensor) -> Tensor:
    """A buffer whose rows start on 16 bytes, with zeros in the gaps between them."""
    *outer, columns = tensor.shape
    new = tensor.new_zeros if columns % _vector(tensor) else tensor.new_empty
    return new((*outer, round_up(columns, _vector(tensor))))[..., :columns]
