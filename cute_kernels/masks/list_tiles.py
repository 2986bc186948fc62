"""Makes the `Lists` for one kernel's tiles, from the mask's table. Rows are queries, or for some backward kernels keys.

A block makes one list, and each thread sorts one tile at a time.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common.access import follow_previous_kernel, load_if, load_shared, store
from ..common.divisor import divide
from ..common.fragments import across_lanes, add, select
from ..common.tiles import shared_base
from ..common.visibility import Visibility
from ..instances import CELL, FULL, HIDDEN, LOW, ListTiles
from .arguments import CELL_SHIFT, Lists, Mask
from .summary import Summary

MAX_WARPS = 32


class Tiling(NamedTuple):
    by_keys: Int64
    rows: Int64  # of a tile
    columns: Int64
    diagonal: Int64  # these two are those of `Visibility`, for such rows
    lowest: Int64
    # Each of these three is 1 where one list serves all.
    sequences: Int64
    heads: Int64
    row_tiles: Int64
    members: Int64  # heads that a list takes in turn
    packing: Int64  # heads that share a tile
    room: Int64  # for entries, in each list
    warps: Int64


@dataclass(frozen=True)
class Sorter:
    mask: Mask
    summary: Summary
    tiling: Tiling
    visibility: Visibility
    lows_vanish: Boolean
    sequence: Int32
    row: Int32

    @cute.jit
    def sort(self, first_head: Int32, column: Int32) -> tuple[Boolean, Boolean]:
        """Say whether a tile has any block that is not hidden, and whether all are full."""
        side, some, every = Int32(CELL) << Int32(self.mask.block_shift), Boolean(False), Boolean(True)
        last_row = cutlass.min(self.row + Int32(self.tiling.rows), self.visibility.queries) - 1
        last_column = column + Int32(self.tiling.columns) - 1
        for head in cutlass.range(first_head, first_head + Int32(self.tiling.packing), unroll=1):
            for down in cutlass.range(self.row & -side, last_row + 1, 2 * side, unroll=1):
                for across in cutlass.range(column & -side, last_column + 1, 2 * side, unroll=1):
                    rows = (down, cutlass.min(down + side, last_row))
                    columns = (across, cutlass.min(across + side, last_column))
                    some, every = self._add_blocks(head, rows, columns, some, every)
        return some, every

    def _add_blocks(
        self, head: Int32, rows: tuple[Int32, ...], columns: tuple[Int32, ...], some: Boolean, every: Boolean
    ) -> tuple[Boolean, Boolean]:
        by_keys = self.tiling.by_keys != 0
        places = [(select(by_keys, y, x), select(by_keys, x, y)) for x in rows for y in columns]
        entries = [self.mask.entry(self.sequence, head, *place) for place in places]
        for entry, place in zip(entries, places, strict=True):
            flag = self.summary.unanchored.at(self.sequence, head, self.mask.inside(*place)[0] >> CELL_SHIFT)
            counts = load_if((entry == LOW) & self.lows_vanish, flag, Int32(entry != HIDDEN))[0] != 0
            some, every = some | counts, every & (entry == FULL)
        return some, every


def _count_kept(kept: Boolean, counts: Int32) -> tuple[Int32, Int32]:
    """Count the threads before this one that keep their tile, and all that do."""
    lane, warp, votes = cute.arch.lane_idx(), cute.arch.warp_idx(), cute.arch.vote_ballot_sync(kept)
    cute.arch.sync_threads()
    store("shared", counts + 4 * warp, [cute.arch.popc(votes)], lane == 0)
    cute.arch.sync_threads()
    count = select(32 * lane < cute.arch.block_dim()[0], load_shared(counts + 4 * lane, Int32), Int32(0))
    before = across_lanes(select(lane < warp, count, Int32(0)), add, 32)
    return before + cute.arch.popc(votes & ((Int32(1) << lane) - 1)), across_lanes(count, add, 32)


@cute.kernel
def attention_list_tiles(
    config: cutlass.Constexpr[ListTiles],
    mask: Mask,
    summary: Summary,
    lists: Lists,
    tiling: Tiling,
    counter: Int64,
    needs_values: Int64,
    scale: Float32,
) -> None:
    block, thread, counts = cute.arch.block_idx()[0], cute.arch.thread_idx()[0], shared_base()
    index = divide(block, Int32(tiling.row_tiles))
    row_tile, sequence = block - index * Int32(tiling.row_tiles), divide(index, Int32(tiling.heads))
    head, row, width = index - sequence * Int32(tiling.heads), row_tile * Int32(tiling.rows), Int32(tiling.columns)
    rows = Int32(select(tiling.by_keys != 0, mask.keys, mask.queries))
    visibility = Visibility(rows, Int32(mask.queries + mask.keys) - rows, Int32(tiling.diagonal), Int32(tiling.lowest))
    first, end = visibility.tile_range(row, Int32(tiling.rows), width)
    follow_previous_kernel(config.arch)

    if (block == 0) & (thread == 0):
        store("global", counter, [Int32(0)], counter != 0)
        store("global", needs_values, [Int32(summary.needs_values(scale))], needs_values != 0)
    sorter = Sorter(mask, summary, tiling, visibility, summary.low_values_vanish(scale), sequence, row)
    listed, members, count = lists.of(sequence, head, row_tile), Int32(tiling.members), Int32(0)
    for done in cutlass.range(0, (end - first) * members, cute.arch.block_dim()[0], unroll=1):
        member = divide(done + thread, end - first)
        tile, kept, full = first + done + thread - member * (end - first), Boolean(False), Boolean(False)
        if member < members:
            kept, full = sorter.sort((head * members + member) * Int32(tiling.packing), tile * width)
        before, total = _count_kept(kept, counts)
        entry = member << Int32(lists.member_shift) | 2 * tile | Int32(~full)
        store("global", listed + 4 * Int64(1 + count + before), [entry], kept & (count + before < Int32(tiling.room)))
        count += total
    store("global", listed, [cutlass.min(count, Int32(tiling.room))], thread == 0)


@cute.jit
def launch(
    config: cutlass.Constexpr[ListTiles],
    mask: Mask,
    summary: Summary,
    lists: Lists,
    tiling: Tiling,
    counter: Int64,
    needs_values: Int64,
    scale: Float32,
    stream: cuda.CUstream,
) -> None:
    """Unless their addresses are 0, `counter` is zeroed, and `needs_values` gets what the summary says."""
    attention_list_tiles(config, mask, summary, lists, tiling, counter, needs_values, scale).launch(
        grid=(Int32(tiling.sequences * tiling.heads * tiling.row_tiles), 1, 1),
        block=(32 * Int32(tiling.warps), 1, 1),
        max_number_threads=(32 * MAX_WARPS, 1, 1),
        smem=4 * MAX_WARPS,
        stream=stream,
        use_pdl=config.arch != "8.0",
    )
