"""Splits float32 Q, K, V and grad_out into the triples of `sm90/triples.py`, for Hopper's backward kernels.

A row of triples has, for each slice of the columns, the slice's three parts side by side. Eight lanes take a slice.
"""

from typing import NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..common.access import View, follow_previous_kernel, load_if, store
from ..common.divisor import Divisor
from ..common.fragments import ELEMENT_BYTES
from ..instances import TRIPLE, TRIPLE_COLUMNS, SplitRows
from ..sm90.triples import split

THREADS, LANE_COLUMNS = 256, 8
LANES = TRIPLE_COLUMNS // LANE_COLUMNS
PART_BYTES = TRIPLE_COLUMNS * ELEMENT_BYTES


class Source(NamedTuple):
    view: View
    target: Int64  # contiguous
    slices: Divisor
    heads: Divisor
    length: Divisor
    items: Int64  # the slices of all rows


def _split_slice(source: Source, item: Int32) -> None:
    row, own = source.slices.split(item)
    token, head = source.heads.split(row)
    lane = cute.arch.lane_idx() % LANES
    rows = source.view.rows().from_column(own * TRIPLE_COLUMNS + lane * LANE_COLUMNS, 4)
    start = rows.at(*source.length.split(token), head, 4)
    values = [x for done in (0, 4) for x in load_if(rows.columns > done, start + 4 * done, Float32(0.0), 4)]
    target = source.target + Int64(item) * (TRIPLE * PART_BYTES) + Int64(lane * LANE_COLUMNS * ELEMENT_BYTES)
    for part, words in enumerate(zip(*(split(values[x : x + 2]) for x in range(0, LANE_COLUMNS, 2)), strict=True)):
        store("global", target + part * PART_BYTES, list(words))


@cute.jit
def _split_all(source: Source) -> None:
    first = cute.arch.block_idx()[0] * (THREADS // LANES) + cute.arch.thread_idx()[0] // LANES
    for item in cutlass.range(first, Int32(source.items), cute.arch.grid_dim()[0] * (THREADS // LANES), unroll=1):
        _split_slice(source, item)


@cute.kernel
def attention_split_rows(
    config: cutlass.Constexpr[SplitRows], q: Source, k: Source, v: Source, grad_out: Source
) -> None:
    follow_previous_kernel(config.arch)
    _split_all(q)
    _split_all(grad_out)
    _split_all(k)
    _split_all(v)


@cute.jit
def launch(
    config: cutlass.Constexpr[SplitRows],
    q: Source,
    k: Source,
    v: Source,
    grad_out: Source,
    blocks: Int64,
    stream: cuda.CUstream,
) -> None:
    attention_split_rows(config, q, k, v, grad_out).launch(
        grid=(Int32(blocks), 1, 1), block=(THREADS, 1, 1), stream=stream, use_pdl=True
    )
