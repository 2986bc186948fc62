"""Merges the splits of a dense float32 call."""

import math

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32

from ..common.access import Reading, Rows, load_if, store
from ..common.splits import LOADS_AT_ONCE, Split, finish, make_state, merge
from ..instances import Combine
from .pairs import FLOAT_BYTES

WARPS = 4
PLENTY = 4096  # elements of the output


def _load(
    parts: Int64, part_stats: Int64, part_bytes: Int64, rows: Int64, first: Int32, splits: Int32, step: Int32
) -> list[Split]:
    loaded = []
    for index in range(LOADS_AT_ONCE):
        split = first + index * step
        present, max_at = split < splits, part_stats + Int64(split) * rows * FLOAT_BYTES
        loaded.append(
            (
                load_if(present, max_at, Float32(-math.inf), reading=Reading.FRESH)[0],
                load_if(present, max_at + Int64(splits) * rows * FLOAT_BYTES, Float32(0.0), reading=Reading.FRESH)[0],
                load_if(present, parts + Int64(split) * part_bytes, Float32(0.0), 4, reading=Reading.FRESH),
            )
        )
    return loaded


@cute.kernel
def attention_combine(
    config: cutlass.Constexpr[Combine],
    parts: Int64,
    part_stats: Int64,
    out: Rows,
    lse: Int64,
    splits: Int32,
    rows: Int32,
    queries: Int32,
    heads: Int32,
    lane_bits: Int32,
) -> None:
    lane, pieces, column_lanes = cute.arch.lane_idx(), Uint32(out.columns) // 4, Int32(1) << lane_bits
    item = Uint32(
        (cute.arch.block_idx()[0] * WARPS + cute.arch.warp_idx()) * column_lanes + (lane & (column_lanes - 1))
    )
    # Rows are numbered as in the lse, and the parts lie in that order too. Spare lanes repeat the last.
    row, column = cutlass.min(item // pieces, Uint32(rows - 1)), Int32(item % pieces) * 4
    query, index = Int32(row % Uint32(queries)), row // Uint32(queries)
    target = out.at(Int32(index // Uint32(heads)), query, Int32(index % Uint32(heads)), FLOAT_BYTES)
    row_bytes, at = Int64(out.columns * FLOAT_BYTES), Int64(row) * FLOAT_BYTES
    source = parts + Int64(row) * row_bytes + Int64(column * FLOAT_BYTES)
    state = make_state()
    if cutlass.const_expr(config.arch != "8.0"):
        cute.arch.inline_ptx("griddepcontrol.wait;")
    split_lanes, own = Int32(32) >> lane_bits, lane >> lane_bits
    for done in cutlass.range(0, splits, split_lanes * LOADS_AT_ONCE, unroll=1):
        loaded = _load(source, part_stats + at, Int64(rows) * row_bytes, Int64(rows), done + own, splits, split_lanes)
        merge(state, loaded, column_lanes)
    values, own_lse = finish(state, column_lanes)
    writes = (own == 0) & (item // pieces == row)
    store("global", target + Int64(column * FLOAT_BYTES), values, writes)
    store("global", lse + at, [own_lse], writes & (lse != 0) & (column == 0))


@cute.jit
def launch(
    config: cutlass.Constexpr[Combine],
    parts: Int64,
    part_stats: Int64,
    out: Int64,
    lse: Int64,
    sequence_stride: Int64,
    row_stride: Int64,
    head_stride: Int64,
    columns: Int64,
    splits: Int64,
    sequences: Int64,
    queries: Int64,
    heads: Int64,
    stream: cuda.CUstream,
) -> None:
    """`parts` is (splits, B, H, Sq, columns), and `part_stats` is (2, splits, B, H, Sq), with the totals second."""
    rows = sequences * heads * queries
    # As many lanes for the splits as it takes to load them all at once.
    lane_bits = Int32(5)
    for bits in cutlass.range_constexpr(5):
        lane_bits -= Int32(splits > LOADS_AT_ONCE << bits)
    # With plenty to do, neighbouring lanes had better read neighbouring bytes.
    lane_bits = cutlass.max(lane_bits, 2 * Int32(rows * columns >= PLENTY))
    warps = (Int32(rows * columns // 4) - 1 >> lane_bits) + 1
    target = Rows(out, sequence_stride, row_stride, head_stride, Int32(columns))
    attention_combine(
        config, parts, part_stats, target, lse, Int32(splits), Int32(rows), Int32(queries), Int32(heads), lane_bits
    ).launch(
        grid=(Int32((warps + WARPS - 1) // WARPS), 1, 1),
        block=(32 * WARPS, 1, 1),
        stream=stream,
        use_pdl=config.arch != "8.0",
    )
