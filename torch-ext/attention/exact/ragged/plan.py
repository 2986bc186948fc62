"""A ragged call's launches: a schedule if lengths differ, one or two attention kernels, and a merge if keys split."""

from __future__ import annotations

from functools import cached_property, lru_cache

import torch

from ...runtime.device import Gpu
from ...runtime.instances import ARCHS, FLOATS, Merge, Schedule
from ...runtime.operand import Operand, dtype_name
from ...runtime.program import Arguments, Program
from ...runtime.staging import contiguous, is_addressable, readable, writable
from ...runtime.tiling import L2_SHARES, MAX_COUNT, ceil_div
from ..arguments import check_count, descale, divisor, dropout, float_kind, lse_view, score_factors, slope_stride, view
from ..call import E4M3, Call
from ..masks.plan import MaskReading, describe_mask
from ..notes import copy_notes, kernel_note, padding_note
from .batch import batch, with_dense_indices
from .choice import Division, box_rows, divide
from .grids import Grid, Grids, size_grids
from .shape import Shape
from .splits import claimed_bytes, early_blocks, evicts_first

ENTRY_BYTES = 16
# These three are those of cute_kernels/ragged/merge.py.
MERGE_WARPS, MERGE_LOADS, MERGE_BLOCKS_PER_SM = 4, 4, 4


class RaggedPlan:
    """Whatever follows from the shape alone is worked out once, since a decode writes a program for each length."""

    def __init__(self, shape: Shape, division: Division, gpu: Gpu) -> None:
        self.shape, self.division, self.gpu = shape, division, gpu
        self._arch = ARCHS[gpu.capability.major]
        # A wider V takes several passes.
        self._most_columns = min(x.value_columns for x in division[:2] if x is not None)

    def write(
        self,
        program: Program,
        call: Call,
        out: Operand,
        lse: Operand | None,
        verdicts: Operand | None = None,
        owners: Operand | None = None,
    ) -> None:
        """With the `verdicts` of the quantized kernels' guard, only the heads that they flag are written.

        If the call is one of pieces, `owners` has each one's sequence.
        """
        check_count("keys", call.capacity)
        q, k, v = readable(program, call.q), readable(program, call.k), readable(program, call.v)
        out, call = writable(program, out), with_dense_indices(program, call)
        # The splits share out a list, so there must be one.
        mask, grid = MaskReading(program, call, with_table=True) if call.has_mask else None, self._grids.split
        args = {
            "mask": mask and mask.arguments,
            "lists": mask and grid and mask.list_tiles(call.queries, grid.instance.tile_keys, packing=call.group),
            "q": view(q),
            "k": view(k),
            "batch": batch(call),
            "sinks": contiguous(program, call.sinks, torch.float32),
            "slopes": contiguous(program, call.alibi_slopes, torch.float32),
            "slope_stride": slope_stride(call),
            "dropout": dropout(call),
            **score_factors(call),
        }
        fp8: Arguments = {}
        if call.is_fp8:
            descales = {name: descale(x) for name, x in zip("qkv", call.descales)}
            fp8 = {"descales": {**descales, "owners": owners}, "q_kind": float_kind(q)}
        columns, step = v.shape[-1], self._most_columns
        outputs = self._outputs(program, lse_view(lse, call), min(columns, step))
        for first in range(0, columns, step):
            own_v, own_out = v, out
            if columns > step:
                own_v, own_out = (
                    v.narrow(-1, first, min(step, columns - first)),
                    out.narrow(-1, first, min(step, columns - first)),
                )
            self._write_pass(program, args, own_v, {**outputs, "out": view(own_out)}, verdicts, fp8)
        if mask is not None:
            mask.add_shifts(lse)

    def describe(self, call: Call, out: Operand) -> dict[str, str]:
        """`explain` meets no call with two kinds of tiles."""
        grid = self._grids.split or self._grids.whole
        assert grid is not None
        packing = f"the queries of {call.group} heads together" if grid.packing > 1 else "queries"
        return {
            "kernel": kernel_note(call, grid.instance),
            **({"mask": describe_mask(call, with_table=True)} if call.has_mask else {}),
            "tiles": f"of {grid.instance.tile_rows} rows, {packing}, in steps of {grid.instance.tile_keys} keys",
            "grid": f"{self._attention_launch(grid)[1]['blocks']} blocks",
            "splits": f"{grid.splits}, which a second launch merges" if grid.splits > 1 else "1",
            "padding": padding_note(call, grid.instance),
            "copies": "".join(copy_notes(map(is_addressable, (*call[:3], out)))) or "none",
        }

    def _outputs(self, program: Program, lse: Arguments, columns: int) -> Arguments:
        """Return the kernels' `Outputs` without `out`. All passes use the same room for their parts."""
        heads, rows = self.shape.heads, self._grids.parts * self.shape.heads
        parts, stats = (program.scratch((rows * size,), torch.float32) if rows else None for size in (columns, 2))
        return {"lse": lse, "parts": parts, "part_stats": stats, "heads": heads}

    def _write_pass(
        self,
        program: Program,
        args: Arguments,
        v: Operand,
        outputs: Arguments,
        verdicts: Operand | None,
        fp8: Arguments,
    ) -> None:
        grids = self._grids
        whole, split, merges = self._schedule(program, args["batch"]) if grids.scheduled else (None, None, None)
        for listed, launch in zip((whole, split), self._attention_launches):
            if launch is not None:
                name, constants, tile_list, alignment = launch
                own = {**args, **constants, "v": view(v), "outputs": outputs}
                own["tile_list"] = {**tile_list, "listed": listed, "verdicts": verdicts}
                if alignment > 1:
                    own["batch"] = {**args["batch"], "alignment": alignment}
                program.launch(name, {**fp8, "args": own})
        if grids.parts:
            name, constants = self._merge_launch
            program.launch(name, {"outputs": outputs, "merges": {**constants, "listed": merges}})

    def _schedule(self, program: Program, sequences: Arguments) -> tuple[Operand | None, ...]:
        """Add the launch, and return its lists: of whole tiles, of split ones, and of merges."""
        grids = self._grids
        whole, split = (None if x is None else _new_list(program, x.entries) for x in (grids.whole, grids.split))
        merges = _new_list(program, grids.merged) if grids.parts else None
        rule = {
            "whole": _list(whole, grids.whole),
            "split": _list(split, grids.split),
            "merges": merges,
            "few_queries": self.division.few_queries,
            "tile_keys": grids.split.instance.tile_keys if grids.split else 1,
            **grids.rule._asdict(),
        }
        program.launch(Schedule(self._arch).name, {"batch": sequences, "rule": rule})
        return whole, split, merges

    @cached_property
    def _grids(self) -> Grids:
        check_count("queries in a group of heads", self.shape.queries * self.shape.group)
        return size_grids(self.shape, self.division, self.gpu)

    @cached_property
    def _attention_launches(self) -> list[tuple[str, Arguments, Arguments, int] | None]:
        return [None if grid is None else self._attention_launch(grid) for grid in self._grids[:2]]

    def _attention_launch(self, grid: Grid) -> tuple[str, Arguments, Arguments, int]:
        """Return the kernel, its constant arguments and those of its tile list, and the alignment of its keys."""
        shape, grids, instance, gpu = self.shape, self._grids, grid.instance, self.gpu
        check_count("tiles", grid.tile_count)
        hopper, box = instance.family == "sm90", box_rows(shape, instance)
        most_blocks = gpu.multiprocessors // instance.tile_blocks if hopper and not instance.deep else MAX_COUNT
        constants = {
            "group": divisor(shape.group),
            "box_rows": box,
            "blocks": min(grid.tile_count, most_blocks),
            "claimed_bytes": claimed_bytes(shape, instance, gpu),
            "early_blocks": early_blocks(instance, gpu) if grids.whole is None else 0,
            "evicts_first": evicts_first(shape, gpu),
        }
        tile_list = {
            "splits": grid.splits,
            "heads": shape.heads // grid.packing,
            "packing": grid.packing,
            "group": shape.group // grid.packing,
            "cached_keys": gpu.l2_bytes // L2_SHARES // shape.key_bytes if shape.causal and grid is grids.whole else 0,
        }
        return instance.name, constants, tile_list, box if hopper and shape.page_run else 1

    @cached_property
    def _merge_launch(self) -> tuple[str, Arguments]:
        """As many lanes take the splits as can then load them all at once."""
        shape, grids = self.shape, self._grids
        lane_bits = max(5 - (ceil_div(grids.most_splits, MERGE_LOADS) - 1).bit_length(), 0)
        warps = grids.merged * shape.heads * ceil_div(min(shape.value_dim, self._most_columns), 4 << lane_bits)
        check_count("partial results", max(grids.parts, warps))
        blocks = min(ceil_div(warps, MERGE_WARPS), MERGE_BLOCKS_PER_SM * self.gpu.multiprocessors)
        return Merge(self._arch).name, {
            "sequences": shape.sequences,
            "queries": shape.queries,
            "splits": grids.most_splits,
            "fewest_bits": lane_bits,
            # The order of the sums follows the lanes, and must not depend on the batch if the splits do not.
            "most_warps": MAX_COUNT if shape.num_splits else blocks * MERGE_WARPS,
            "kind": FLOATS.index("bfloat16" if shape.dtype == E4M3 else dtype_name(shape.dtype)),
            "blocks": blocks,
        }


@lru_cache(maxsize=256)
def choose_ragged(shape: Shape, family: str, gpu: Gpu) -> RaggedPlan:
    return RaggedPlan(shape, divide(shape, family, gpu), gpu)


def _new_list(program: Program, entries: int) -> Operand:
    return program.scratch((ENTRY_BYTES * (1 + entries),), torch.uint8)


def _list(listed: Operand | None, grid: Grid | None) -> Arguments:
    tile_rows, packing = (grid.instance.tile_rows, grid.packing) if grid else (1, 1)
    return {"address": listed, "tile_rows": tile_rows, "packing": packing}
