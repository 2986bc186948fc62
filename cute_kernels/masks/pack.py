"""Reads a mask tensor: first its cells (`cells.py`), and then, if it is floating, its rows (`rows.py`).

Both are dealt out to the warps. Each lane probes one, which settles a bias's cells and most rows, and then the whole
warp reads those that are left. A warp adds to the summary only once, since all would queue at its address.

Last, it copies a mask that is read many times, if TMA and vectors cannot read it where it lies.
"""

import math
from typing import NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common.access import follow_previous_kernel, store
from ..common.divisor import divide
from ..common.elements import load_float
from ..common.fragments import select
from ..common.tiles import shared_base
from ..common.visibility import Visibility
from ..instances import CELL, CELL_BYTES, FIRST_MIXED_ENTRY, FULL, HIDDEN, PackMask
from .arguments import Mask, Scores
from .cells import Cell, is_other, load_bits
from .rows import Row
from .summary import HAS_OTHER_VALUES, HAS_UNANCHORED_ROWS, HIGHEST_LOW, Summary

WARPS, VECTOR = 4, 8
# No tile holds both a visible score and one that is so far from the window.
FAR = 256


class Work(NamedTuple):
    """The sizes are the table's."""

    source: Scores
    heads: Int64
    cell_rows: Int64
    cell_columns: Int64
    cells: Int64  # or 0 if the mask was prepared, or gets no table
    rows: Int64  # or 0 if it has no values
    blocks: Int64
    diagonal: Int64
    lowest: Int64
    # What `prepare_mask` found for two words of the summary.
    highest_low: Int64
    has_other_values: Int64
    copy: Int64  # the address of contiguous 16-bit values, whose rows are whole vectors
    copied_rows: Int64  # of each head
    row_vectors: Int64
    vectors: Int64  # or 0 for no copy
    shift_limit: Float32


def _split(index: Int32, *sizes: Int64) -> list[Int32]:
    """Return the index in each of these last dimensions, after that in the first."""
    place: list[Int32] = []
    for size in reversed(sizes):
        outer = divide(index, Int32(size))
        index, place = outer, [index - outer * Int32(size), *place]
    return [index, *place]


def _lowest_lane(lanes: Int32) -> Int32:
    return cute.arch.popc((lanes & -lanes) - 1)


def _probe_cell(mask: Mask, work: Work, index: Int32) -> tuple[Boolean, Boolean]:
    """Say whether the cell must be read, and whether it starts with a value that is neither low nor 0."""
    sequence, head, row, column = _split(index, work.heads, work.cell_rows, work.cell_columns)
    ahead, present = (column - row) * CELL, index < Int32(work.cells)
    near = (ahead < Int32(work.diagonal) + FAR) & (ahead > Int32(work.lowest) - FAR)
    wanted = present & (near | (work.cell_rows == 1) | (work.cell_columns == 1))
    start = work.source.at(sequence, head, row * CELL, column * CELL)
    other = is_other(load_float(start, mask.kind, wanted & mask.has_values))
    entry = select(other, index + FIRST_MIXED_ENTRY, Int32(HIDDEN))
    store("global", mask.table.at(sequence, head, row, column), [entry], present & (other | ~wanted))
    return wanted & ~other, other


def _read_cell(mask: Mask, work: Work, index: Int32, buffer: Int32) -> tuple[Float32, Boolean]:
    sequence, head, row, column = _split(index, work.heads, work.cell_rows, work.cell_columns)
    query, key, own = row * CELL, column * CELL, index + FIRST_MIXED_ENTRY
    left = (Int32(mask.queries) - query, Int32(mask.keys) - key)
    cell = Cell.at(work.source, (sequence, head, query, key), *left, buffer)
    bits = select(mask.bits != 0, mask.cell(own, query, key, False), Int64(0))
    cute.arch.sync_warp()
    entry, low, other = cell.sort(Int32(mask.kind), own, bits, mask.stored_cell_bytes > CELL_BYTES)
    store("global", mask.table.at(sequence, head, row, column), [entry], cute.arch.lane_idx() == 0)
    return low, other


@cute.jit
def _sort_cells(mask: Mask, summary: Summary, work: Work, warp: Int32, buffer: Int32) -> None:
    lane, warps = cute.arch.lane_idx(), Int32(work.blocks) * WARPS
    low, other = Float32(-math.inf), Boolean(False)
    for first in cutlass.range(warp, Int32(work.cells), 32 * warps, unroll=1):
        unread, found = _probe_cell(mask, work, first + lane * warps)
        lanes, other = cute.arch.vote_ballot_sync(unread), other | cute.arch.vote_any_sync(found)
        while lanes != 0:
            own_low, own_other = _read_cell(mask, work, first + _lowest_lane(lanes) * warps, buffer)
            low, other, lanes = cute.arch.fmax(low, own_low), other | own_other, lanes & (lanes - 1)
    if other & (lane == 0):
        summary.raise_to(HAS_OTHER_VALUES, Int32(1))
    if (low != -math.inf) & (lane == 0):
        summary.raise_to(HIGHEST_LOW, ~low.bitcast(Int32))


@cute.jit
def _find_shifts(mask: Mask, summary: Summary, work: Work, warp: Int32) -> None:
    lane, warps, unanchored = cute.arch.lane_idx(), Int32(work.blocks) * WARPS, Boolean(False)
    visibility = Visibility(Int32(mask.queries), Int32(mask.keys), Int32(work.diagonal), Int32(work.lowest))
    for first in cutlass.range(warp, Int32(work.rows), 32 * warps, unroll=1):
        index = first + lane * warps
        settled = Row(*_split(index, work.heads, mask.queries)).probe(mask, visibility, index < Int32(work.rows))
        lanes = cute.arch.vote_ballot_sync(~settled)
        while lanes != 0:
            row = Row(*_split(first + _lowest_lane(lanes) * warps, work.heads, mask.queries))
            unanchored, lanes = unanchored | row.scan(mask, summary, visibility, work.shift_limit), lanes & (lanes - 1)
    if unanchored & (lane == 0):
        summary.raise_to(HAS_UNANCHORED_ROWS, Int32(1))


@cute.jit
def _copy_values(mask: Mask, work: Work, warp: Int32) -> None:
    """A thread fills one vector of the copy at a time."""
    for index in cutlass.range(
        32 * warp + cute.arch.lane_idx(), Int32(work.vectors), 32 * WARPS * Int32(work.blocks), unroll=1
    ):
        _copy_vector(mask, work, index)


def _copy_vector(mask: Mask, work: Work, index: Int32) -> None:
    sequence, head, row, vector = _split(index, work.heads, work.copied_rows, work.row_vectors)
    keys = [cutlass.min(VECTOR * vector + each, Int32(mask.keys) - 1) for each in range(VECTOR)]
    halves = [load_bits(mask.values.at(sequence, head, row, key), "float16") for key in keys]
    words = [low | high << 16 for low, high in zip(halves[::2], halves[1::2], strict=True)]
    store("global", work.copy + 16 * Int64(index), words)


@cute.jit
def _store_constants(mask: Mask, summary: Summary, work: Work) -> None:
    """Store the bits of the cells that are not mixed, or else what `prepare_mask` knows of the summary."""
    thread = cute.arch.thread_idx()[0]
    if (work.cells != 0) & (mask.bits != 0) & (16 * thread < Int32(mask.stored_cell_bytes)):
        for entry in cutlass.range_constexpr(FIRST_MIXED_ENTRY):
            address = mask.bits + entry * mask.stored_cell_bytes + Int64(16 * thread)
            store("global", address, [Int32(-(entry == FULL))] * 4)
    if (work.cells == 0) & (thread == 0):
        summary.raise_to(HIGHEST_LOW, Int32(work.highest_low))
        summary.raise_to(HAS_OTHER_VALUES, Int32(work.has_other_values))


@cute.kernel
def attention_pack_mask(config: cutlass.Constexpr[PackMask], mask: Mask, summary: Summary, work: Work) -> None:
    block, warp = cute.arch.block_idx()[0], cute.arch.make_warp_uniform(cute.arch.warp_idx())
    follow_previous_kernel(config.arch)
    if block == 0:
        _store_constants(mask, summary, work)
    _sort_cells(mask, summary, work, block * WARPS + warp, shared_base() + warp * CELL_BYTES)
    _find_shifts(mask, summary, work, block * WARPS + warp)
    _copy_values(mask, work, block * WARPS + warp)


@cute.jit
def launch(
    config: cutlass.Constexpr[PackMask], mask: Mask, summary: Summary, work: Work, stream: cuda.CUstream
) -> None:
    attention_pack_mask(config, mask, summary, work).launch(
        grid=(Int32(work.blocks), 1, 1),
        block=(32 * WARPS, 1, 1),
        smem=WARPS * CELL_BYTES,
        min_blocks_per_mp=5,
        preferred_smem_carveout=-1,
        stream=stream,
        use_pdl=config.arch != "8.0",
    )
