"""A dense call's launches: those that read its mask if it has one, attention, and a merge of float32 splits."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ...runtime.device import Gpu
from ...runtime.instances import ARCHS, Combine, Float32Forward, ForwardInstance, Sm90Forward
from ...runtime.operand import Operand
from ...runtime.program import Arguments, Program
from ...runtime.staging import contiguous, is_addressable, readable, writable
from ...runtime.tail import Tail
from ...runtime.tiling import MAX_COUNT, Schedule, ceil_div
from ..arguments import dropout, row_strides, score_factors
from ..call import Call
from ..masks.plan import MaskReading, describe_mask, skips_tiles
from ..notes import copy_notes, kernel_note, padding_note
from .choice import choose_instance, may_be_copy_bound
from .estimates import cutter_of, workload

# Memory serves some SMs faster than others. In a call that moves so many times L2's size, that pays for a counter.
UNEVEN_L2S = 3


class DensePlan(NamedTuple):
    instance: ForwardInstance
    schedule: Schedule
    tail: Tail
    splits: int  # of the keys

    def write(
        self,
        program: Program,
        call: Call,
        out: Operand,
        lse: Operand | None,
        verdicts: Operand | None = None,
        mask: MaskReading | None = None,
    ) -> None:
        """A quantized call with a mask passes its reading, and its guard's verdicts. Only flagged heads are written."""
        q, k, v = (x if self._reads_in_place(x) else readable(program, x) for x in call[:3])
        out, sinks = writable(program, out), contiguous(program, call.sinks, torch.float32)
        sequences, queries, heads, head_dim = call.q.shape
        _, keys, kv_heads, value_dim = call.v.shape
        (diagonal, lowest), schedule, step = call.bounds(), self.schedule, self.instance.value_columns
        if call.has_mask and mask is None:
            mask = MaskReading(program, call.with_inputs(q, k, v), skips_tiles(call))
        scratch = counter = lists = None
        if schedule.dynamic or (verdicts is not None and isinstance(self.instance, Sm90Forward)):
            scratch = counter = program.scratch((1,), torch.int32)
        elif presplit_bytes := self._presplit_bytes(call):
            scratch = program.scratch((presplit_bytes,), torch.uint8)
        # A single tile's bits need no list.
        if mask is not None and (keys > self.instance.tile_keys or call.has_mask_values):
            lists = mask.list_tiles(self.instance.tile_rows, self.instance.tile_keys, counter=counter)
        shared = {
            **_rows("q", q),
            **_rows("k", k),
            "mask": mask and mask.arguments,
            "lists": lists,
            "verdicts": verdicts,
            **score_factors(call),
            "scratch": scratch,
            "sinks": sinks,
            "dropout": dropout(call),
            "sequences": sequences,
            "queries": queries,
            "keys": keys,
            "heads": heads,
            "kv_heads": kv_heads,
            "head_dim": head_dim,
            "diagonal": diagonal,
            "lowest": lowest,
            "splits": self.splits,
            "row_tiles": schedule.row_tiles,
            "l2_group": schedule.l2_group,
            "blocks": schedule.blocks,
            "whole_tiles": self.tail.whole,
            "pieces": self.tail.pieces,
        }
        if self.splits > 1:
            rows = self.splits * math.prod(call.lse_shape)
            parts = program.scratch((rows, min(out.shape[3], step)), torch.float32)
            part_stats = program.scratch((2, rows), torch.float32)
        for first in range(0, value_dim, step):
            if counter is not None and (first > 0 or lists is None):
                program.zero(counter)
            columns, stored = min(value_dim - first, step), min(out.shape[3] - first, step)
            own = {**shared, **_rows("v", v.narrow(3, first, columns)), "value_dim": columns, "out_dim": stored}
            target = out.narrow(3, first, stored)
            if self.splits == 1:
                program.launch(self.instance.name, {**own, **_rows("out", target), "lse": lse})
            else:
                strides = {"out_sequence_stride": heads * queries * stored, "out_head_stride": queries * stored}
                own |= {**strides, "out_row_stride": stored, "out": parts, "lse": part_stats}
                program.launch(self.instance.name, own)
                self._combine(program, parts, part_stats, target, lse)
        if mask is not None and isinstance(self.instance, Float32Forward):
            mask.add_shifts(lse)

    def describe(self, call: Call, out: Operand) -> dict[str, str]:
        instance, schedule = self.instance, self.schedule
        grid = f"{schedule.blocks} blocks"
        if isinstance(instance, Sm90Forward):
            order = "drawn from a counter" if schedule.dynamic else "in a fixed order"
            grid += f" of {instance.warpgroups} consumer warpgroups; tiles {order}"
            grid = f"{schedule.blocks} clusters, whose blocks share out the columns" if instance.deep else grid
        tiles = f"{schedule.tiles} of {instance.tile_rows} queries, in steps of {instance.tile_keys} keys"
        if self.tail.pieces > 1:
            tiles += f"; the last {schedule.tiles - self.tail.whole} are cut in {self.tail.pieces}"
        copies = copy_notes([*map(self._reads_in_place, call[:3]), is_addressable(out)])
        if presplit_bytes := self._presplit_bytes(call):
            copies.append(f"K and V, split into pairs of float16 in {presplit_bytes} bytes")
        return {
            "kernel": kernel_note(call, instance),
            **({"mask": describe_mask(call, skips_tiles(call))} if call.has_mask else {}),
            "tiles": tiles,
            "grid": grid,
            "splits": str(self.splits),
            "padding": padding_note(call, instance),
            "copies": "; ".join(copies) or "none",
        }

    def _reads_in_place(self, operand: Operand) -> bool:
        """Only TMA can stop within a vector."""
        return operand.is_tma_compatible() if isinstance(self.instance, Sm90Forward) else is_addressable(operand)

    def _presplit_bytes(self, call: Call) -> int:
        instance = self.instance
        if not isinstance(instance, Float32Forward) or not instance.stages:
            return 0
        sequences, keys, heads, _ = call.k.shape
        return int(sequences * heads * ceil_div(keys, instance.tile_keys) * 2 * instance.presplit_bytes)

    def _combine(self, program: Program, parts: Operand, stats: Operand, out: Operand, lse: Operand | None) -> None:
        assert program.gpu is not None
        arguments = {
            **dict(zip(("sequences", "queries", "heads", "columns"), out.shape)),
            **dict(zip(("sequence_stride", "row_stride", "head_stride"), row_strides(out))),
            "parts": parts,
            "part_stats": stats,
            "out": out,
            "lse": lse,
            "splits": self.splits,
        }
        program.launch(Combine(ARCHS[program.gpu.capability.major]).name, arguments)


def choose_dense(call: Call, family: str, gpu: Gpu) -> DensePlan:
    instance, splits = choose_instance(call, family, gpu)
    key_bytes = (call.k.shape[3] + call.v.shape[3]) * call.q.dtype.itemsize
    work, cutter = workload(call, instance.tile_rows), cutter_of(instance)
    schedule = work.schedule(gpu, instance.tile_rows, key_bytes)
    schedule, tail = cutter.cut(work, schedule, gpu) if cutter else (schedule, Tail(schedule.tiles))
    if not isinstance(instance, Sm90Forward) or instance.deep:
        schedule = schedule._replace(blocks=schedule.tiles * splits, dynamic=False)
    else:
        blocks = max(schedule.blocks, min(schedule.tiles, instance.blocks_per_sm * gpu.multiprocessors))
        schedule = schedule._replace(blocks=blocks, dynamic=schedule.tiles > blocks and _is_uneven(call, schedule, gpu))
    count = max(schedule.tiles, schedule.blocks)
    if count > MAX_COUNT:
        raise ValueError(f"{call.names.q} {call.q} makes {count} tiles; the kernel takes at most {MAX_COUNT}")
    return DensePlan(instance, schedule, tail, splits)


def _is_uneven(call: Call, schedule: Schedule, gpu: Gpu) -> bool:
    """The host cannot know how uneven a mask's tiles are. A fixed order mixes two lengths well enough."""
    if (call.has_mask and skips_tiles(call)) or (schedule.dynamic and schedule.row_tiles > 2):
        return True
    moved_bytes = 2 * (call.q.numel() + call.k.numel()) * call.q.dtype.itemsize
    return may_be_copy_bound(call) and moved_bytes > UNEVEN_L2S * gpu.l2_bytes


def _rows(name: str, operand: Operand) -> Arguments:
    sequence, row, head = row_strides(operand)
    return {name: operand, f"{name}_sequence_stride": sequence, f"{name}_row_stride": row, f"{name}_head_stride": head}
