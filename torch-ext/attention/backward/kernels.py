"""Launching the backward kernels."""

from __future__ import annotations

from functools import lru_cache
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._gpu import Gpu
from .._instances import FLOATS, BackwardInstance, FusedBackward
from .._launches import Arguments, Launch, Layout, Recording, layout_of, stand_in
from .._operand import describe_fake, dtype_name
from .._staging import readable
from .._tiling import MAX_COUNT, ceil_div
from ..exact.dropout import dropout_integers
from ..exact.problem import UNBOUNDED, Call
from ..ragged.arguments import check_counts, divisor, view
from .plan import Plan, make_plan
from .task import Gradients, Task

# Of cute_kernels/backward/arguments.py.
BOOL_MASK, RECORD_FLOATS = -1, 4


class Tensors(NamedTuple):
    """All but the gradients of Q, K and V, as the kernels need it."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    grad_out: Tensor
    lse: Tensor
    grad_lse: Tensor | None = None
    records: Tensor | None = None  # in scratch memory, unless the sinks' gradient is wanted
    mask: Tensor | None = None
    grad_mask: Tensor | None = None
    sinks: Tensor | None = None
    slopes: Tensor | None = None
    seed: Tensor | None = None
    query_offsets: Tensor | None = None
    key_offsets: Tensor | None = None


class Settings(NamedTuple):
    scale: float
    causal: bool
    window: tuple[int, int]
    softcap: float | None
    top_left: bool
    dropout_p: float
    partial: bool
    deterministic: bool

    def task(self, x: Tensors) -> Task:
        call = Call(x.q, x.k, x.v, self.scale, self.causal, x.mask, *self.window, self.softcap, x.sinks)
        call = call._replace(top_left=self.top_left, dropout_p=self.dropout_p, seed=x.seed)
        offsets = None if x.query_offsets is None or x.key_offsets is None else (x.query_offsets, x.key_offsets)
        results = (x.grad_out, x.grad_lse, x.out, x.lse)
        return Task(call, *results, x.grad_mask is not None, self.partial, x.slopes, offsets, self.deterministic)


class Recorded(NamedTuple):
    recording: Recording
    layouts: list[tuple[tuple[int, ...], tuple[int, ...]]]  # shapes and strides of the gradients that the kernels write
    parts: int
    zeroed: bool

    def run(self, tensors: tuple[Any, ...]) -> list[Tensor]:
        """From `Tensors` to the gradients of Q, K and V."""
        # This takes less host time than `new_empty`.
        grads = list(starmap(tensors[0].new_empty_strided, self.layouts))
        if self.zeroed:
            grads = [x.zero_() for x in grads]
        self.recording.replay(tensors[0], (*tensors[1:], *grads))
        if self.parts > 1:
            grads[1:] = [torch.unflatten(x, 2, (-1, self.parts)).sum(3, dtype=x.dtype) for x in grads[1:]]
        return grads


def differentiate(task: Task, scale: float, family: str, gpu: Gpu) -> Gradients:
    """There are scores, and they are not float32."""
    call = task.call
    options = (call.causal, (call.window_left, call.window_right), call.softcap, call.top_left, call.dropout_p)
    settings, tensors = Settings(scale, *options, task.partial, task.deterministic), _stage(task)
    padded = record(settings, family, gpu, *map(layout_of, tensors)).run(tensors)
    sinks = None if tensors.records is None else tensors.records[..., -1].sum((0, 2))
    q, k, v = (x if x.shape == given.shape else x[..., : given.shape[3]] for x, given in zip(padded, call[:3]))
    return Gradients(q, k, v, tensors.grad_mask, sinks)


def _leaves_rows(task: Task) -> bool:
    """No block writes the rows outside the offsets."""
    return task.offsets is not None


def _stage(task: Task) -> Tensors:
    call, new = task.call, Tensor.new_zeros if _leaves_rows(task) else Tensor.new_empty
    q, k, v, out, grad_out = map(readable, (*call[:3], task.out, task.grad_out))
    lse, grad_lse = task.lse.contiguous(), None if task.grad_lse is None else task.grad_lse.contiguous()
    records = None if call.sinks is None else new(lse, (*lse.shape, RECORD_FLOATS))
    if task.offsets and grad_lse is not None and records is not None:
        records[..., -1] = grad_lse.masked_fill(lse == -torch.inf, 0)

    mask = call.mask
    grad_mask = mask.new_zeros(mask.shape, dtype=torch.float32) if task.mask_gradient and mask is not None else None
    if mask is not None and mask.is_floating_point() and dtype_name(mask.dtype) not in FLOATS:
        stored = [size if stride else 1 for size, stride in zip(mask.shape, mask.stride())]
        mask = mask.as_strided(stored, mask.stride()).float()
    sinks, slopes = (None if x is None else x.float().contiguous() for x in (call.sinks, task.slopes))
    offsets = (task.offsets[0].contiguous(), task.offsets[1].contiguous()) if task.offsets else (None, None)
    optional = (mask, grad_mask, sinks, slopes, call.seed, *offsets)
    return Tensors(q, k, v, out, grad_out, lse, grad_lse, records, *optional)


@lru_cache(maxsize=1024)
def record(settings: Settings, family: str, gpu: Gpu, *layouts: Layout | None) -> Recorded:
    operands: list[Any] = [stand_in(layout) for layout in layouts]
    tensors = Tensors(*operands)
    task, lse = settings.task(tensors), tensors.lse
    plan = make_plan(task, settings.scale, family, gpu)
    shapes = [tuple(tensors.q.shape), *((*x.shape[:2], x.shape[2] * plan.parts, x.shape[3]) for x in operands[1:3])]
    grads = [tensors.q.new_empty(shape) for shape in shapes]
    records = lse.new_empty(*lse.shape, RECORD_FLOATS) if tensors.records is None else tensors.records
    alarm = lse.new_empty(1) if plan.fused else None
    # With offsets, all sequences lie in one run.
    views = (view(x, describe_fake(x[0] if task.offsets else x)) for x in (*operands[:5], *grads))
    shared = (
        *(number for numbers in views for number in numbers),
        *(lse, lse.stride(0) * (len(lse) > 1), 1, lse.shape[2], 1, tensors.grad_lse, records, alarm),
    )
    options = (*_options(task), *_scores(tensors.grad_mask), tensors.seed, *dropout_integers(settings.dropout_p))
    floats, launches = (settings.scale, settings.softcap or 0.0), []
    if plan.fused:
        own = _fused_arguments(task, plan.fused, plan, gpu)
        sizes = _sizes(task, plan.fused.step_queries, plan.fused, plan.parts)
        launches.append(Launch(plan.fused.name, (*own, *shared, *sizes, *options), floats))
    sizes = _sizes(task, plan.ordered.tile_rows, plan.ordered, plan.parts)
    launches.append(Launch(plan.ordered.name, (*shared, *sizes, *options), floats))
    recording = Recording(launches, [*operands, *grads], gpu)
    return Recorded(recording, [(tuple(x.shape), x.stride()) for x in grads], plan.parts, _leaves_rows(task))


def _fused_arguments(task: Task, instance: FusedBackward, plan: Plan, gpu: Gpu) -> Arguments:
    """Its `Grid` and its `Scratch`."""
    (batch, queries, heads, _), (_, keys, kv_heads, _) = task.call.q.shape, task.call.k.shape
    grad_heads = kv_heads * plan.parts
    key_tiles = task.slots(keys, instance.tile_rows) // batch
    head_slots = task.slots(queries, instance.step_queries) // batch
    count, slots = batch * grad_heads, heads // grad_heads * head_slots
    held, rows = plan.held, slots * instance.step_queries
    terms, targets, sums, progress = 2 * count * rows, 4 * count * slots, instance.head_dim * held * rows, 2 * count
    scratch = map(task.lse.new_empty, (terms, targets, sums, 1, 1, progress))
    grid = (min(gpu.multiprocessors, count * key_tiles), plan.section)
    return *grid, *scratch, count, *divisor(held), grad_heads, key_tiles, head_slots, *divisor(slots)


def _sizes(task: Task, slot_queries: int, instance: BackwardInstance, parts: int) -> Arguments:
    (_, queries, heads, _), (_, keys, kv_heads, _) = task.call.q.shape, task.call.k.shape
    sides: Arguments = ()
    for index, (rows, tile_rows) in enumerate(((queries, slot_queries), (keys, instance.tile_rows))):
        slots = task.slots(rows, tile_rows)
        check_counts({"rows": rows, "tiles": slots * heads, "steps": heads * ceil_div(rows, instance.step_queries)})
        sides += (task.offsets[index] if task.offsets else None, rows, slots)
    return (*sides, task.sequences, heads, heads // kv_heads // parts, parts)


def _options(task: Task) -> Arguments:
    call = task.call
    window = (call.window_left, 0 if call.causal else call.window_right)
    bounds = (MAX_COUNT if side == UNBOUNDED else min(side, MAX_COUNT) for side in window)
    sinks, slopes, mask = call.sinks, task.slopes, call.mask
    slope_stride = call.q.shape[2] if slopes is not None and slopes.dim() == 2 else 0
    kind = FLOATS.index(dtype_name(mask.dtype)) if mask is not None and mask.is_floating_point() else BOOL_MASK
    return (*bounds, int(call.top_left), int(task.partial), sinks, slopes, slope_stride, kind, *_scores(mask))


def _scores(tensor: Tensor | None) -> Arguments:
    if tensor is None:
        return (0,) * 5
    strides = (stride * tensor.element_size() * (size > 1) for size, stride in zip(tensor.shape, tensor.stride()))
    return (tensor, *(0,) * (4 - tensor.dim()), *strides)
