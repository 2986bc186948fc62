"""Reads a mask tensor. The first warps each take a cell (`cells.py`), and the others a row (`rows.py`)."""

from typing import NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common.access import follow_previous_kernel, store
from ..common.divisor import divide, divide_up
from ..common.fragments import select
from ..common.tiles import shared_base
from ..common.visibility import Visibility
from ..instances import CELL, CELL_BYTES, FIRST_MIXED_ENTRY, FULL, HIDDEN, PackMask
from .arguments import Mask, Scores
from .cells import Cell
from .rows import find_shift
from .summary import HAS_OTHER_VALUES, HIGHEST_LOW, Summary

WARPS = 4
# No tile holds both a visible score and one that is so far from the window.
FAR = 256


class Work(NamedTuple):
    """The sizes are the table's."""

    source: Scores
    heads: Int64
    cell_rows: Int64
    cell_columns: Int64
    cells: Int64  # or 0 if the mask was prepared
    rows: Int64  # or 0 if it has no values
    diagonal: Int64
    lowest: Int64
    # What `prepare_mask` found for two words of the summary.
    highest_low: Int64
    has_other_values: Int64
    shift_limit: Float32


def _split(index: Int32, *sizes: Int64) -> list[Int32]:
    """Return the index in each of these last dimensions, after that in the first."""
    place: list[Int32] = []
    for size in reversed(sizes):
        outer = divide(index, Int32(size))
        index, place = outer, [index - outer * Int32(size), *place]
    return [index, *place]


@cute.jit
def _sort_cell(mask: Mask, summary: Summary, work: Work, index: Int32, buffer: Int32) -> None:
    sequence, head, row, column = _split(index, work.heads, work.cell_rows, work.cell_columns)
    query, key, entry = row * CELL, column * CELL, Int32(HIDDEN)
    near = (key - query < Int32(work.diagonal) + FAR) & (key - query > Int32(work.lowest) - FAR)
    if near | (work.cell_rows == 1) | (work.cell_columns == 1):
        cell = Cell.at(
            work.source, (sequence, head, query, key), Int32(mask.queries) - query, Int32(mask.keys) - key, buffer
        )
        own = index + FIRST_MIXED_ENTRY
        bits = select(mask.bits != 0, mask.cell(own, query, key, False), Int64(0))
        entry = cell.sort(Int32(mask.kind), summary, own, bits, mask.stored_cell_bytes > CELL_BYTES)
    store("global", mask.table.at(sequence, head, row, column), [entry], cute.arch.lane_idx() == 0)


def _store_constants(mask: Mask, summary: Summary, work: Work) -> None:
    """Store the bits of the cells that are not mixed, and what is known of the summary."""
    thread = cute.arch.thread_idx()[0]
    for entry in range(FIRST_MIXED_ENTRY):
        address = mask.bits + entry * mask.stored_cell_bytes + Int64(16 * thread)
        wanted = (work.cells != 0) & (mask.bits != 0) & (16 * thread < Int32(mask.stored_cell_bytes))
        store("global", address, [Int32(-(entry == FULL))] * 4, wanted)
    for word, value in ((HIGHEST_LOW, work.highest_low), (HAS_OTHER_VALUES, work.has_other_values)):
        summary.raise_to(word, Int32(value), Boolean(thread == 0))


@cute.kernel
def attention_pack_mask(config: cutlass.Constexpr[PackMask], mask: Mask, summary: Summary, work: Work) -> None:
    block, warp = cute.arch.block_idx()[0], cute.arch.make_warp_uniform(cute.arch.warp_idx())
    index, buffer = block * WARPS + warp, shared_base() + warp * CELL_BYTES
    follow_previous_kernel(config.arch)
    if block == 0:
        _store_constants(mask, summary, work)
    if index < Int32(work.cells):
        _sort_cell(mask, summary, work, index, buffer)
    elif index < Int32(work.cells + work.rows):
        visibility = Visibility(Int32(mask.queries), Int32(mask.keys), Int32(work.diagonal), Int32(work.lowest))
        sequence, head, query = _split(index - Int32(work.cells), work.heads, mask.queries)
        find_shift(mask, summary, visibility, work.shift_limit, sequence, head, query)


@cute.jit
def launch(
    config: cutlass.Constexpr[PackMask], mask: Mask, summary: Summary, work: Work, stream: cuda.CUstream
) -> None:
    attention_pack_mask(config, mask, summary, work).launch(
        grid=(divide_up(Int32(work.cells + work.rows), WARPS), 1, 1),
        block=(32 * WARPS, 1, 1),
        smem=WARPS * CELL_BYTES,
        min_blocks_per_mp=6,
        preferred_smem_carveout=-1,
        stream=stream,
        use_pdl=config.arch != "8.0",
    )
