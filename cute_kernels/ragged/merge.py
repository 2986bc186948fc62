"""Merges the splits of a ragged call. A warp takes some columns of one head of one query."""

import math
from typing import NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..common.access import Reading, follow_previous_kernel, load_if, store
from ..common.divisor import divide, divide_up
from ..common.elements import size_of, store_float
from ..common.fragments import select
from ..common.splits import LOADS_AT_ONCE, Split, finish, make_state, merge
from ..instances import Merge
from .arguments import Outputs
from .tile_list import ENTRY_BYTES

WARPS = 4


class Row(NamedTuple):
    sequence: Int32
    query: Int32
    splits: Int32
    part: Int32


class Merges(NamedTuple):
    listed: Int64  # the address of a count and then `Row`s, or 0 if all queries are split alike
    sequences: Int64
    queries: Int64
    splits: Int64
    fewest_bits: Int64  # of a lane's number, for those that pick its columns; the others pick its splits
    most_warps: Int64  # before they get more columns each
    kind: Int64  # of the output
    blocks: Int64

    def length(self) -> Int32:
        return load_if(self.listed != 0, self.listed, Int32(self.sequences * self.queries), reading=Reading.FRESH)[0]

    def lane_bits(self, rows: Int32, columns: Int32) -> Int32:
        bits = Int32(self.fewest_bits)
        for fewer in range(5):
            bits += Int32((bits == fewer) & (rows * divide_up(columns, 4 << fewer) > Int32(self.most_warps)))
        return bits

    def row(self, index: Int32) -> Row:
        listed = load_if(self.listed != 0, self.listed + Int64(index + 1) * ENTRY_BYTES, Int32(0), 4, Reading.FRESH)
        sequence, splits = divide(index, Int32(self.queries)), Int32(self.splits)
        alike = (sequence, index - sequence * Int32(self.queries), splits, index * splits)
        return Row(*(select(self.listed != 0, *choices) for choices in zip(listed, alike, strict=True)))


def _load(outputs: Outputs, row: Row, head: Int32, column: Int32, first: Int32, step: Int32) -> list[Split]:
    loaded = []
    for split in (first + index * step for index in range(LOADS_AT_ONCE)):
        present, index = split < row.splits, Int64(row.part + split) * outputs.heads + Int64(head)
        row_max, row_sum = load_if(present, outputs.part_stats + 8 * index, Float32(0.0), 2, Reading.FRESH)
        address = outputs.parts + 4 * (index * outputs.out.columns + Int64(column))
        values = load_if(present, address, Float32(0.0), 4, Reading.FRESH)
        loaded.append((select(present, row_max, Float32(-math.inf)), row_sum, values))
    return loaded


@cute.jit
def _merge_piece(outputs: Outputs, merges: Merges, row: Row, head: Int32, piece: Int32, lane_bits: Int32) -> None:
    lane = cute.arch.lane_idx()
    column_lanes, split_lanes, own = Int32(1) << lane_bits, Int32(32) >> lane_bits, lane >> lane_bits
    # Spare lanes repeat the last columns.
    wanted = 4 * ((piece << lane_bits) + (lane & (column_lanes - 1)))
    column, state = cutlass.min(wanted, Int32(outputs.out.columns) - 4), make_state()
    for done in cutlass.range(0, row.splits, split_lanes * LOADS_AT_ONCE, unroll=1):
        merge(state, _load(outputs, row, head, column, done + own, split_lanes), column_lanes)
    values, lse = finish(state, column_lanes)
    size, writes = size_of(merges.kind), (own == 0) & (column == wanted)
    address = outputs.out.rows().at(row.sequence, row.query, head, size) + Int64(column) * size
    for index in cutlass.range_constexpr(4):
        store_float(address + index * size, merges.kind, values[index], writes)
    address = outputs.lse.rows().at(row.sequence, row.query, head, 4)
    store("global", address, [lse], writes & (outputs.lse.address != 0) & (column == 0))


@cute.kernel
def attention_merge(config: cutlass.Constexpr[Merge], outputs: Outputs, merges: Merges) -> None:
    # The schedule is complete before this kernel can start; only the parts are not.
    heads, columns = Int32(outputs.heads), Int32(outputs.out.columns)
    rows = merges.length() * heads
    lane_bits = merges.lane_bits(rows, columns)
    pieces = divide_up(columns, Int32(4) << lane_bits)
    warp = cute.arch.warp_idx() * cute.arch.grid_dim()[0] + cute.arch.block_idx()[0]
    for item in cutlass.range(warp, rows * pieces, cute.arch.grid_dim()[0] * WARPS, unroll=1):
        number = divide(item, pieces)
        index = divide(number, heads)
        row = merges.row(index)
        follow_previous_kernel(config.arch)
        _merge_piece(outputs, merges, row, number - index * heads, item - number * pieces, lane_bits)
    # What follows in the stream may wait for this kernel alone.
    follow_previous_kernel(config.arch)


@cute.jit
def launch(config: cutlass.Constexpr[Merge], outputs: Outputs, merges: Merges, stream: cuda.CUstream) -> None:
    attention_merge(config, outputs, merges).launch(
        grid=(Int32(merges.blocks), 1, 1),
        block=(32 * WARPS, 1, 1),
        # With another share of shared memory than the attention kernel's, it could start only on idle SMs.
        preferred_smem_carveout=100,
        stream=stream,
        use_pdl=config.arch != "8.0",
    )
