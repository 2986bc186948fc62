"""The launches that read a mask, and that list the tiles which it leaves. cute_kernels/masks/ has the kernels."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...runtime.instances import (
    ARCHS,
    CELL,
    CELL_BYTES,
    FIRST_MIXED_ENTRY,
    MASK_DTYPES,
    ListTiles,
    PackMask,
    RowNorms,
)
from ...runtime.operand import Operand, dtype_name
from ...runtime.program import Arguments, Program
from ...runtime.staging import contiguous, is_addressable
from ...runtime.tiling import MAX_COUNT, ceil_div, round_up
from ..arguments import check_count, divisor, float_kind, view
from ..call import Call
from .reference import to_float32

SUMMARY_WORDS = 8
# From this size on, float64 too loses the scores beside a mask's value.
SHIFT_LIMIT = 2.0**54
# Reading Q and K for their norms pays from so many scores for each of their rows.
MIN_SCORES_TO_MEASURE = 100
# Scores times the head size. On an H100 the launches take 12 us, and a forward pass of these sizes 35 and 140.
MIN_WORK_TO_SKIP, MIN_WORK_TO_SKIP_BY_HEAD, BACKWARD_COST = 2**31, 2**33, 3
# So few keys make too few tiles.
MAX_UNSKIPPED_KEYS = 256
MIN_READS_TO_COPY, COPIED_KEYS, VECTOR = 4, 16, 8
NORM_BLOCKS_PER_SM, NORM_BLOCK_ROWS = 8, 32
PACKING_BLOCKS_PER_SM, PACKING_WARPS = 20, 4
MAX_LISTING_WARPS = 32
_STRIDES = ("sequence_stride", "head_stride", "query_stride", "key_stride")


class MaskReading:
    """Adds the launches that make a call's mask ready for its kernels. `arguments` is the kernels' `Mask`."""

    def __init__(
        self,
        program: Program,
        call: Call,
        with_table: bool,
        with_bits: bool = False,
        by_keys: bool = False,
        shifts_rows: bool = True,
    ) -> None:
        """A floating mask gets a table, and so lists, and bits only on request. `by_keys` adds the transposed bits."""
        assert program.gpu is not None
        self._gpu = program.gpu
        self._program, self._call, self._arch = program, call, ARCHS[program.gpu.capability.major]
        source = call.mask and readable_mask(program, call.mask)
        values = source if call.has_mask_values else None
        cell_bytes = CELL_BYTES * (1 + (by_keys or call.mask_table is not None))
        self._table: Operand | None = None
        bits = None
        if call.mask_table is not None:
            self._table, bits = _unexpanded(call.mask_table), contiguous(program, call.mask_bits)
        elif with_table or values is None:
            self._table, bits = self._new_table(source, cell_bytes if with_bits or values is None else 0)
        self._shifts: Operand | None = None
        self._summary: Arguments | None = None
        if values is not None:
            leading = (self._table or values).shape[:2]
            self._shifts = program.new((*leading, round_up(call.queries, CELL) + 2 * CELL), torch.float32)
            self._summary = self._new_summary(leading) if self._table else None
        self.arguments: Arguments = {
            "table": self._table and scores(self._table),
            "block_shift": call.mask_facts.block_shift if call.mask_facts else 0,
            "bits": bits,
            "stored_cell_bytes": cell_bytes,
            "last_entry": bits.shape[0] - 1 if bits else 0,
            "queries": call.queries,
            "keys": call.capacity,
            "values": values and scores(values),
            "stored_keys": call.capacity,
            "kind": MASK_DTYPES.index(dtype_name(source.dtype)) if source else 0,
            "shifts": self._shifts and scores(self._shifts),
        }
        if source is not None:
            padded = (*source.shape[:3], round_up(call.capacity, COPIED_KEYS))
            copy = program.scratch(padded, source.dtype) if copies_values(call) else None
            # Beside a sink, a row's level counts.
            self._pack(source, copy, SHIFT_LIMIT if shifts_rows and call.sinks is None else 0.0)
            if copy is not None:
                self.arguments = self.arguments | {"values": scores(copy), "stored_keys": padded[3]}
        if self._table and measures_rows(call):
            self._measure_rows()

    def list_tiles(
        self,
        rows: int,
        columns: int,
        *,
        by_keys: bool = False,
        members: int = 1,
        packing: int = 1,
        counter: Operand | None = None,
        needs_values: Operand | None = None,
    ) -> Arguments | None:
        """Add the launch for tiles of these sizes, and return their `Lists`. The options are the launch's."""
        call, table, order = self._call, self._table, -1 if by_keys else 1
        if table is None:
            return None
        (row_count, column_count), (diagonal, lowest) = (call.queries, call.capacity)[::order], call.bounds()
        rows_differ = table.shape[2 + by_keys] > 1 or (diagonal, lowest) != (call.capacity, -call.queries)
        heads = call.heads // (members * packing) if table.shape[1] > 1 else 1
        shape = (table.shape[0], heads, ceil_div(row_count, rows) if rows_differ else 1)
        tiles = ceil_div(column_count, columns)
        member_shift = (2 * tiles - 1).bit_length()
        check_count("tiles", max(math.prod(shape), members << member_shift >> 1))
        packing = packing if table.shape[1] > 1 else 1
        room = members * min(tiles, packing * self._most_tiles(rows, columns, by_keys))
        listed = self._program.scratch((*shape, 1 + room), torch.int32)
        lists = dict(zip(("sequence_stride", "head_stride", "row_stride"), listed.byte_strides()))
        lists |= {"address": listed, "member_shift": member_shift}  # type: ignore[dict-item]
        tiling = {
            "by_keys": by_keys,
            "rows": rows,
            "columns": columns,
            "diagonal": -lowest if by_keys else diagonal,
            "lowest": -diagonal if by_keys else lowest,
            **dict(zip(("sequences", "heads", "row_tiles"), shape)),
            "members": members,
            "packing": packing,
            "room": room,
            "warps": min(ceil_div(members * tiles, 32), MAX_LISTING_WARPS),
        }
        arguments = {"mask": self.arguments, "summary": self._summary, "lists": lists, "tiling": tiling}
        outputs = {"counter": counter, "needs_values": needs_values}
        self._program.launch(ListTiles(self._arch).name, {**arguments, **outputs, "scale": call.resolved_scale()})
        return lists

    def add_shifts(self, lse: Operand | None) -> None:
        """Give the lse back what was taken from a row's values. Dense kernels in 16 bits do that themselves."""
        if lse is not None and self._shifts is not None:
            self._program.call(Tensor.add_, lse, self._shifts.narrow(2, 0, self._call.queries))

    def _new_table(self, source: Operand, cell_bytes: int) -> tuple[Operand, Operand | None]:
        """Each cell has its own place for bits."""
        shape = (*source.shape[:2], *(ceil_div(size, CELL) for size in source.shape[2:]))
        table = self._program.scratch(shape, torch.int32)
        entries = FIRST_MIXED_ENTRY + table.numel()
        return table, self._program.scratch((entries, cell_bytes), torch.uint8) if cell_bytes else None

    def _new_summary(self, leading: tuple[int, ...]) -> Arguments:
        runs = ceil_div(self._call.queries, CELL)
        words = self._program.zero(self._program.scratch((SUMMARY_WORDS + math.prod(leading) * runs,), torch.int32))
        flags = words.as_strided((*leading, runs), (leading[1] * runs, runs, 1), 4 * SUMMARY_WORDS)
        return {"words": words, "unanchored": scores(flags)}

    def _pack(self, source: Operand, copy: Operand | None, shift_limit: float) -> None:
        call, table, facts = self._call, self._table or source, self._call.mask_facts
        work: Arguments = {
            "source": scores(source),
            **dict(zip(("heads", "cell_rows", "cell_columns"), table.shape[1:])),
            "cells": 0 if facts or not self._table else table.numel(),
            "rows": table.shape[0] * table.shape[1] * call.queries * call.has_mask_values,
            **dict(zip(("diagonal", "lowest"), call.bounds())),
            "highest_low": facts.highest_low if facts else 0,
            "has_other_values": facts.has_other_values if facts else 0,
            "copy": copy,
            "row_vectors": copy.shape[3] // VECTOR if copy else 0,
            "vectors": copy.numel() // VECTOR if copy else 0,
            "copied_rows": copy.shape[2] if copy else 0,
            "shift_limit": shift_limit,
        }
        items = max(work["cells"], work["rows"], ceil_div(work["vectors"], 32))
        check_count("cells or rows in its mask", items)
        work["blocks"] = min(ceil_div(items, PACKING_WARPS), PACKING_BLOCKS_PER_SM * self._gpu.multiprocessors)
        self._program.launch(
            PackMask(self._arch).name, {"mask": self.arguments, "summary": self._summary, "work": work}
        )

    def _measure_rows(self) -> None:
        sources: dict[str, Arguments] = {
            name: {"view": view(x), "heads": divisor(x.shape[2]), "length": divisor(x.shape[1]), "rows": _rows(x)}
            for name, x in (("q", self._call.q), ("k", self._call.k))
        }
        blocks = ceil_div(max(x["rows"] for x in sources.values()), NORM_BLOCK_ROWS)
        blocks = min(blocks, NORM_BLOCKS_PER_SM * self._gpu.multiprocessors)
        kind = float_kind(self._call.q)
        arguments = {**sources, "kind": kind, "summary": self._summary, "blocks": blocks}
        self._program.launch(RowNorms(self._arch).name, arguments)

    def _most_tiles(self, rows: int, columns: int, by_keys: bool) -> int:
        """Bound the tiles that one head's list can have."""
        facts = self._call.mask_facts
        if facts is None or self._table is None or self._table.shape[3 - by_keys] == 1:
            return MAX_COUNT
        widest = facts.widest_column if by_keys else facts.widest_row
        return int(widest * _most_met(rows, facts.side) * _most_met(facts.side, columns))


def skips_tiles(call: Call, backward: bool = False) -> bool:
    """Say whether the mask's cells are sorted, and its tiles listed. That takes three more launches and a memset."""
    if call.mask_facts or not call.has_mask_values:
        return True
    if call.capacity <= (MAX_UNSKIPPED_KEYS // 2 if backward else MAX_UNSKIPPED_KEYS):
        return False
    work = _rows(call.q) * call.capacity * max(call.q.shape[-1], CELL)
    # A mask that differs by head is most often a bias, which hides nothing.
    if stored_shape(call.mask)[1] > 1:
        return work >= MIN_WORK_TO_SKIP_BY_HEAD
    return work * (BACKWARD_COST if backward else 1) >= MIN_WORK_TO_SKIP


def is_tma_bias(call: Call) -> bool:
    """Say whether a biased kernel can load the mask's values."""
    mask = _unexpanded(call.mask)
    return _is_like_q(call, mask) and (mask.is_tma_compatible() or copies_values(call))


def copies_values(call: Call) -> bool:
    """Say whether the values are first copied into rows of whole vectors. That pays if each is then read often."""
    if not call.has_mask_values or call.queries == 1:
        return False
    mask = _unexpanded(call.mask)
    is_reused = MIN_READS_TO_COPY * mask.numel() <= min(_rows(call.q) * call.capacity, MAX_COUNT)
    return _is_like_q(call, mask) and is_reused and not mask.is_tma_compatible()


def _is_like_q(call: Call, mask: Operand) -> bool:
    return mask.dtype == call.q.dtype and mask.dtype.itemsize == 2 and mask.shape[3] == call.capacity


def measures_rows(call: Call) -> bool:
    """Say whether Q and K are read for their norms, without which no low value counts as hidden."""
    if not call.has_mask_values or (call.mask_facts and not call.mask_facts.highest_low):
        return False
    return measuring_pays(call) and is_addressable(call.q) and is_addressable(call.k)


def measuring_pays(call: Call) -> bool:
    q_rows, k_rows = _rows(call.q), _rows(call.k)
    return q_rows * call.capacity >= MIN_SCORES_TO_MEASURE * (q_rows + k_rows) and max(q_rows, k_rows) <= MAX_COUNT


def describe_mask(call: Call, with_table: bool) -> str:
    if call.mask_facts:
        reading = f"prepared, with up to {call.mask_facts.share(CELL):.0%} of its blocks visible"
    else:
        reading = "read in place" if dtype_name(call.mask.dtype) in MASK_DTYPES else "converted to float32"
    if copies_values(call):
        reading = "copied into aligned rows"
    if not with_table:
        return f"{reading}; the call is so short that no tiles are skipped"
    lows = ", and so are those of very low values if Q's and K's norms allow" * measures_rows(call)
    return f"{reading}; hidden tiles are skipped{lows}"


def readable_mask(program: Program, mask: Operand) -> Operand:
    """Return a 4-D view without expanded dimensions. A dtype that the kernels lack is converted, at that size."""
    stored = _unexpanded(mask)
    if dtype_name(mask.dtype) in MASK_DTYPES:
        return stored
    converted = program.new(stored.shape, torch.float32)
    program.call(_convert, converted, stored)
    return converted


def stored_shape(mask: Operand) -> tuple[int, ...]:
    """Return four sizes, with 1 where the mask is broadcast."""
    return _unexpanded(mask).shape


def scores(operand: Operand) -> Arguments:
    """Make the kernels' `Scores`. The operand may lack the last dimension."""
    return {"address": operand, **dict(zip(_STRIDES, (*operand.byte_strides(), 0)))}


def with_four_dims(mask: Operand) -> Operand:
    missing = 4 - len(mask.shape)
    return mask.as_strided((1,) * missing + mask.shape, (0,) * missing + mask.strides)


def _unexpanded(mask: Operand) -> Operand:
    mask = with_four_dims(mask)
    return mask.as_strided([size if stride else 1 for size, stride in zip(mask.shape, mask.strides)], mask.strides)


def _convert(target: Tensor, mask: Tensor) -> None:
    target.copy_(to_float32(mask))


def _rows(operand: Operand) -> int:
    return math.prod(operand.shape[:3])


def _most_met(size: int, other: int) -> int:
    """Count the runs of `other` that a run of `size` can meet, where each starts at a multiple of its own length."""
    return ceil_div(size, other) + (size % other != 0 and other % size != 0)
