"""Writing new keys and values into a cache, and turning the keys and the queries by their positions."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from .._checks import reads_indices
from .._gpu import Gpu, gpu_of
from .._instances import APPENDED_HEADS, ARCHS, FLOATS
from .._instances import Append as AppendKernel
from .._launches import Arguments, Launch, Recording
from .._operand import Operand, contiguous_strides, dtype_name, may_overlap, may_overlap_itself
from .._tiling import ceil_div
from . import reference
from .arguments import batch, check_counts, dense_indices, index_stand_ins, stand_in
from .plan import make_plan
from .problem import Append, AppendProblem, Call, Problem, advances
from .spans import Span, read_spans


def append(new: Append, call: Call) -> Tensor | None:
    """Returns the turned queries, if there are rotary tables. Nothing is written unless the whole call is good."""
    problem = call.problem()
    recording = _plan(new.problem(), problem, gpu_of(problem.q.device))
    if recording is None or reads_indices(call.q):
        spans = read_spans(call, problem)
        _check_positions(new, call, spans)
    turned_q = None if new.rotary_cos is None else call.q.new_empty(call.q.shape)
    k, v = (x.clone() if may_overlap(x, call.k) or may_overlap(x, call.v) else x for x in (new.k, new.v))
    if recording is None:
        reference.append(call, new._replace(k=k, v=v), spans, turned_q)
    else:
        tables = [x if x is None else x.contiguous() for x in (new.rotary_cos, new.rotary_sin)]
        recording.replay(call.q, (turned_q, k, call.k, v, call.v, *tables, *dense_indices(call)))
        # Autograd must learn that whatever it saved of the caches is stale.
        torch.autograd.graph.increment_version((call.k, call.v))
    return turned_q


def _check_positions(new: Append, call: Call, spans: list[Span]) -> None:
    if new.rotary_cos is None:
        return
    reach = max(call.appended, reference.query_positions(call))
    for index, span in enumerate(spans):
        length, positions = span.keys.stop - call.appended, new.rotary_cos.shape[0]
        if not span.empty and length + reach > positions:
            raise ValueError(
                f"cache_seqlens[{index}] is {length}, so rotary_cos needs {length + reach} rows; it has {positions}"
            )


@lru_cache(maxsize=4096)
def _plan(new: AppendProblem, problem: Problem, gpu: Gpu | None) -> Recording | None:
    """None stands for the reference."""
    plan = make_plan(problem, gpu)
    new.check(problem)
    for name, cache in zip(problem.names[1:], (problem.k, problem.v)):
        if may_overlap_itself(cache):
            raise ValueError(f"{name} has strides {cache.strides}, so its elements may overlap; make it contiguous")
    if plan.family is None or gpu is None:
        return None

    tensors, indices = [stand_in() for _ in range(8)], index_stand_ins(problem)
    turned_q = problem.q._replace(strides=contiguous_strides(problem.q.shape))
    pairs = ((problem.q, turned_q), (new.k, problem.k), (new.v, problem.v))
    blocks = [x.shape[0] * x.shape[1] * ceil_div(x.shape[2], APPENDED_HEADS) for x, _ in pairs]
    blocks[0] *= new.cos is not None
    check_counts({"new rows": sum(blocks), "keys": problem.capacity})
    moves: Arguments = ()
    for index, (source, target) in enumerate(pairs):
        places = (*_strided(tensors[2 * index], source), *_strided(tensors[2 * index + 1], target))
        moves += (*places, *source.shape[1:], blocks[index])
    rotary: Arguments = (0, 0, 0) if new.cos is None else (*new.cos.shape, _kind(new.cos))
    arguments = (
        *batch(problem, indices, windowed=False),
        *moves,
        *tensors[6:],
        *rotary,
        int(new.interleaved),
        int(advances(problem)),
        _kind(problem.q),
    )
    launch = Launch(AppendKernel(ARCHS[gpu.capability.major]).name, arguments, ())
    return Recording([launch] * (sum(blocks) > 0), [*tensors, *indices], gpu)


def _strided(tensor: Tensor, operand: Operand) -> Arguments:
    return (tensor, *(stride * operand.dtype.itemsize for stride in operand.strides))


def _kind(operand: Operand) -> int:
    return FLOATS.index(dtype_name(operand.dtype))
