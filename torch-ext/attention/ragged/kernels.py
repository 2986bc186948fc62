"""A ragged call's launches: a schedule if lengths differ, one or two attention kernels, and a merge if keys split."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from .._gpu import Gpu
from .._instances import ARCHS, FLOATS, ForwardInstance, Merge, Schedule
from .._launches import Arguments, Launch, Recording
from .._operand import ALIGNMENT, Operand, contiguous_strides, dtype_name, in_reach
from .._tiling import L2_SHARES, MAX_COUNT, ceil_div, round_up
from ..exact.dropout import dropout_integers
from ..exact.kernels import aligned_like, score_factors
from .arguments import batch, check_counts, dense_indices, divisor, index_stand_ins, stand_in, view
from .choice import Division, box_rows
from .problem import Call, Problem
from .splits import MOST_ROUNDING, Splits, choose_splits, claimed_bytes, early_blocks, even_splits, evicts_first

ENTRY_BYTES = 16
# The queries before the first offset and after the last count as sequences too.
GAPS = 2
# Of cute_kernels/ragged/merge.py.
MERGE_WARPS, MERGE_LOADS, MERGE_BLOCKS_PER_SM = 4, 4, 4


class Kernels:
    def __init__(self, problem: Problem, division: Division, gpu: Gpu, out: Operand | None = None) -> None:
        """Without `out`, the output is new and contiguous."""
        self.problem, self.division = problem, division
        shape = problem.out_shape
        operands = (
            *problem[:3],
            out or problem.q._replace(shape=shape, strides=contiguous_strides(shape), aligned=True),
        )
        self.copied = tuple(x.shape[-1] % _vector(x) != 0 or not in_reach(x) for x in operands)
        q, k, v, out = (_padded(x) if copied else x for x, copied in zip(operands, self.copied))
        step = min(x.value_dim for x in division[:2] if x is not None)
        # By their first column of V.
        self.passes = {}
        for first in range(0, v.shape[-1], step):
            own_v, own_out = (x._replace(shape=(*x.shape[:-1], min(step, v.shape[-1] - first))) for x in (v, out))
            self.passes[first] = Pass(problem._replace(q=q, k=k, v=own_v), own_out, division, gpu)
        self.recordings = {first: each.record() for first, each in self.passes.items()}

    def run(self, call: Call, scale: float, out: Tensor, lse: Tensor | None, verdicts: Tensor | None = None) -> None:
        """Only the tensors of `call` are read. With `verdicts`, only the heads that they flag are written."""
        q, k, v, result = call.q, call.k, call.v, out
        if True in self.copied:
            q, k, v = (aligned_like(x).copy_(x) if copied else x for x, copied in zip((q, k, v), self.copied))
            result = aligned_like(out) if self.copied[3] else out
        options = [x if x is None else x.float().contiguous() for x in (call.alibi_slopes, call.s_aux)]
        others = (lse, *dense_indices(call), *options, call.seed, verdicts)
        floats = score_factors(scale, self.problem.softcap)
        for first, recording in self.recordings.items():
            columns = (v[..., first:], result[..., first:]) if first else (v, result)
            recording.replay(q, (k, *columns, *others), floats)
        if result is not out:
            out.copy_(result)


@dataclass(frozen=True)
class Pass:
    """Q, K, V and the output are within the kernels' reach, and V fits one launch."""

    problem: Problem
    out: Operand
    division: Division
    gpu: Gpu

    def record(self) -> Recording:
        problem = self.problem
        check_counts({"queries in a group of heads": problem.queries * problem.group, "keys": problem.capacity})
        operands = [*(self._tensors[name] for name in ("q", "k", "v", "out", "lse")), *self._indices]
        operands += [self._tensors[name] for name in ("slopes", "sinks", "seed", "verdicts")]
        return Recording(list(self._launches()), operands, self.gpu)

    def tickets(self, instance: ForwardInstance, split: bool) -> int:
        """At most."""
        return self._entries(instance, split) * self.problem.heads // self._packing(instance)

    def _launches(self) -> Iterator[Launch]:
        arch, instances = ARCHS[self.gpu.capability.major], self.division[:2]
        lists = [
            stand_in(ENTRY_BYTES * (1 + self._entries(x, index == 1))) if x and self._scheduled else None
            for index, x in enumerate(instances)
        ]
        merges = stand_in(ENTRY_BYTES * (1 + self._merged)) if self._parts and self._scheduled else None
        if self._scheduled:
            records = [
                number
                for listed, x in zip(lists, instances)
                for number in ((listed, x.tile_rows, self._packing(x)) if x else (None, 1, 1))
            ]
            rule = (merges, self.division.few_queries, instances[1].tile_keys if instances[1] else 1, *self._splits)
            yield Launch(Schedule(arch).name, (*self._batch(1), *records, *rule), ())
        for index, (instance, listed) in enumerate(zip(instances, lists)):
            if instance is not None:
                yield self._attention(instance, index == 1, listed)
        if self._parts:
            yield Launch(Merge(arch).name, (*self._outputs, merges, *self._merges()), ())

    def _attention(self, instance: ForwardInstance, split: bool, listed: Tensor | None) -> Launch:
        problem, tensors, packing = self.problem, self._tensors, self._packing(instance)
        heads, box = problem.heads // packing, box_rows(problem, instance)
        tickets = self.tickets(instance, split)
        check_counts({"tiles": tickets})
        hopper = instance.family == "sm90"
        key_bytes = (problem.k.shape[-1] + problem.v.shape[-1]) * problem.q.dtype.itemsize
        cached_keys = self.gpu.l2_bytes // L2_SHARES // key_bytes if problem.causal and not split else 0
        slopes = problem.alibi_slopes
        arguments = (
            *view(tensors["q"], problem.q),
            *view(tensors["k"], problem.k),
            *view(tensors["v"], problem.v),
            *self._outputs,
            *self._batch(box if hopper and problem.block_table is not None else 1),
            *(listed, self.even_splits if split else 1, heads, packing, problem.group // packing, cached_keys),
            tensors["verdicts"],
            *divisor(problem.group),
            *(tensors["sinks"], tensors["slopes"], problem.heads * (slopes is not None and len(slopes.shape) == 2)),
            *(tensors["seed"], *dropout_integers(problem.dropout_p)),
            box,
            min(tickets, self.gpu.multiprocessors) if hopper else tickets,
            claimed_bytes(problem, instance, self.gpu),
            early_blocks(instance, self.gpu) if self._scheduled and self.division.whole is None else 0,
            int(evicts_first(problem, self.gpu)),
        )
        return Launch(instance.name, arguments, None)

    def _merges(self) -> tuple[int, ...]:
        """As many lanes take the splits as can then load them all at once. A schedule may split any sequence far."""
        problem, splits = self.problem, self._splits.most if self._scheduled else self.even_splits
        lane_bits = max(5 - (ceil_div(splits, MERGE_LOADS) - 1).bit_length(), 0)
        warps = self._merged * problem.heads * ceil_div(self.out.shape[-1], 4 << lane_bits)
        check_counts({"partial results": max(self._parts, warps)})
        blocks = min(ceil_div(warps, MERGE_WARPS), MERGE_BLOCKS_PER_SM * self.gpu.multiprocessors)
        # The order of the sums follows the lanes, and must not depend on the batch if the splits do not.
        most_warps = MAX_COUNT if problem.num_splits else blocks * MERGE_WARPS
        kind = FLOATS.index(dtype_name(self.out.dtype))
        return problem.sequences, problem.queries, splits, lane_bits, most_warps, kind, blocks

    def _batch(self, alignment: int) -> Arguments:
        return batch(self.problem, self._indices, True, alignment)

    def _packing(self, instance: ForwardInstance) -> int:
        return 1 if instance.family == "sm90" else self.problem.group

    def _tiles(self, instance: ForwardInstance, split: bool) -> int:
        """At most."""
        problem, packing = self.problem, self._packing(instance)
        if not problem.varlen:
            return problem.sequences * ceil_div(problem.queries * packing, instance.tile_rows)
        sequences, most = problem.sequences + GAPS, self.division.few_queries if split else problem.queries
        each = ceil_div(min(most, problem.queries) * packing, instance.tile_rows)
        return min(problem.queries * packing // instance.tile_rows + sequences, sequences * each)

    def _entries(self, instance: ForwardInstance, split: bool) -> int:
        """At most."""
        tiles, splits = self._tiles(instance, split), self._splits
        if not split or not self._scheduled:
            return tiles * (self.even_splits if split else 1)
        return min(tiles * splits.most, tiles * splits.fewest + splits.entries)

    @cached_property
    def _splits(self) -> Splits:
        instance = self.division.split
        return choose_splits(self.problem, instance, self.gpu) if instance else Splits(1, 1, 1, 1)

    @cached_property
    def even_splits(self) -> int:
        return even_splits(self.problem, self.division.split, self._splits, self.gpu) if self.division.split else 1

    @cached_property
    def _scheduled(self) -> bool:
        problem, whole = self.problem, self.division.whole
        uneven = problem.sequences > 1 and (problem.cache_seqlens or problem.cache_leftpad) is not None
        # The schedule also zeroes the Hopper kernel's counter.
        persistent = whole is not None and whole.family == "sm90"
        return problem.varlen or persistent or (uneven and self._splits.most > self._splits.fewest)

    @cached_property
    def _split_queries(self) -> int:
        """At most, in the second list."""
        problem = self.problem
        if not problem.varlen:
            return problem.sequences * problem.queries
        return min(problem.queries, (problem.sequences + GAPS) * self.division.few_queries)

    @cached_property
    def _parts(self) -> int:
        """The most splits of queries that there may be."""
        instance, most = self.division.split, self._splits.most if self._scheduled else self.even_splits
        if instance is None or most == 1:
            return 0
        if self._splits.fewest == most or not self._scheduled:
            return self._split_queries * most
        entries = math.ceil(self._splits.entries * MOST_ROUNDING)
        return min(self._split_queries * most, ceil_div(entries * instance.tile_rows, self.problem.group))

    @cached_property
    def _merged(self) -> int:
        """The most queries that may be split."""
        return max(min(self._split_queries, self._parts // 2), 1)

    @cached_property
    def _indices(self) -> list[Tensor | None]:
        return index_stand_ins(self.problem)

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        """Those that a call lacks get the address 0."""
        return {name: stand_in() for name in ("q", "k", "v", "out", "lse", "slopes", "sinks", "seed", "verdicts")}

    @cached_property
    def _outputs(self) -> Arguments:
        problem, rows = self.problem, self._parts * self.problem.heads
        lse = (self._tensors["lse"], 0 if problem.varlen else problem.heads * problem.queries, 1, problem.queries, 1)
        parts = (stand_in(4 * rows * self.out.shape[-1]), stand_in(8 * rows))
        return (*view(self._tensors["out"], self.out), *lse, *parts, problem.heads)


def _vector(operand: Operand) -> int:
    return ALIGNMENT // operand.dtype.itemsize


def _padded(operand: Operand) -> Operand:
    """The buffer behind `aligned_like`."""
    shape = (*operand.shape[:-1], round_up(operand.shape[-1], _vector(operand)))
    return operand._replace(shape=shape, strides=contiguous_strides(shape), aligned=True)
