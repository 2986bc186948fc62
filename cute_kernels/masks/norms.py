"""Finds the longest rows of Q and K for the `Summary`, if the mask has low values. Eight lanes take a row."""

from typing import NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32

from ..common.access import View, follow_previous_kernel, load_if
from ..common.divisor import Divisor
from ..common.elements import size_of
from ..common.fragments import across_lanes, add, element_type, fold, unpack
from ..instances import FLOATS, RowNorms
from .summary import HIGHEST_LOW, K_SQUARE, LEAST_SQUARE, Q_SQUARE, Summary

THREADS, ROW_LANES = 256, 8
VECTORS_AT_ONCE = 2


class Source(NamedTuple):
    view: View
    heads: Divisor
    length: Divisor
    rows: Int64  # of all sequences and heads


def _sum_squares(vectors: list[list[Int32]], dtype: str) -> Float32:
    words = [word for vector in vectors for word in vector]
    return fold([x * x for word in words for x in unpack(word, element_type(dtype))], add)


def _load(start: Int64, offset: Int32, row_bytes: Int32) -> list[list[Int32]]:
    offsets = (offset + 16 * ROW_LANES * index for index in range(VECTORS_AT_ONCE))
    return [load_if(own < row_bytes, start + Int64(own), Int32(0), 4) for own in offsets]


@cute.jit
def _longest(source: Source, kind: Int64) -> Int32:
    """Return the bits of the squared norm. As unsigned integers they are in order, with NaN last."""
    size, lane, longest = size_of(kind), cute.arch.lane_idx(), Uint32(0)
    row_bytes, block_rows = Int32(source.view.columns * size), THREADS // ROW_LANES
    stride = cute.arch.grid_dim()[0] * block_rows
    for first in cutlass.range(cute.arch.block_idx()[0] * block_rows, Int32(source.rows), stride, unroll=1):
        index = cutlass.min(first + cute.arch.thread_idx()[0] // ROW_LANES, Int32(source.rows) - 1)
        token, head = source.heads.split(index)
        sequence, row = source.length.split(token)
        start, square = source.view.rows().at(sequence, row, head, size), Float32(LEAST_SQUARE)
        for done in cutlass.range(0, row_bytes, 16 * ROW_LANES * VECTORS_AT_ONCE, unroll=1):
            vectors = _load(start, done + 16 * (lane & (ROW_LANES - 1)), row_bytes)
            for option in cutlass.range_constexpr(len(FLOATS)):
                if kind == option:
                    square += _sum_squares(vectors, FLOATS[option])
        longest = cutlass.max(longest, across_lanes(square, add, ROW_LANES).bitcast(Uint32))
    return Int32(across_lanes(longest, cutlass.max, 32))


@cute.kernel
def attention_row_norms(
    config: cutlass.Constexpr[RowNorms], q: Source, k: Source, kind: Int64, summary: Summary
) -> None:
    follow_previous_kernel(config.arch)
    if summary.read(HIGHEST_LOW) != 0:
        summary.raise_to(Q_SQUARE, _longest(q, kind), cute.arch.lane_idx() == 0)
        summary.raise_to(K_SQUARE, _longest(k, kind), cute.arch.lane_idx() == 0)


@cute.jit
def launch(
    config: cutlass.Constexpr[RowNorms],
    q: Source,
    k: Source,
    kind: Int64,
    summary: Summary,
    blocks: Int64,
    stream: cuda.CUstream,
) -> None:
    attention_row_norms(config, q, k, kind, summary).launch(
        grid=(Int32(blocks), 1, 1), block=(THREADS, 1, 1), stream=stream, use_pdl=config.arch != "8.0"
    )
