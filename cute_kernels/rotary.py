"""Rotary embeddings: turns pairs of columns by angles that depend on their token's position.

A thread takes a few heads of one token, and either two vectors of each or, where the layout forbids that, one pair. It
reads all of them before it writes, so the target may be the source.
"""

import math
from typing import NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from .common.access import Reading, Strided, follow_previous_kernel, load_if, store
from .common.divisor import Divisor, divide_up
from .common.elements import load_float, size_of, store_float
from .common.fragments import element_bytes, element_type, pack, select, unpack
from .instances import FLOATS, ROTATED_HEADS, Rotate

THREADS = 256


class Tables(NamedTuple):
    cos: Int64  # contiguous (positions, pairs)
    sin: Int64
    positions: Int64
    pairs: Int64
    kind: Int64
    conjugate: Int64  # whether to turn the other way, as the gradient does


class Tokens(NamedTuple):
    """The addresses are of int32 arrays, or 0."""

    offsets: Int64  # of sequences that lie end to end
    first_positions: Int64  # one for each sequence
    first_position: Int64  # added to those
    sequences: Int64
    rows: Divisor


class Work(NamedTuple):
    source: Strided
    target: Strided
    kind: Int64
    heads: Int64
    interleaved: Int64
    by_vectors: Int64
    head_runs: Divisor
    pair_groups: Divisor  # threads for one run of heads
    threads: Int64


class Angles(NamedTuple):
    """Those of one token. A position outside the tables gives NaN."""

    tables: Tables
    position: Int64
    turns: Boolean  # False for a row outside all sequences

    def of(self, pair: Int32) -> tuple[Float32, Float32]:
        tables = self.tables
        known = (self.position >= 0) & (self.position < tables.positions)
        offset = (self.position * tables.pairs + Int64(pair)) * size_of(tables.kind)
        cos, sin = (load_float(table + offset, tables.kind, known) for table in (tables.cos, tables.sin))
        return select(known, cos, Float32(math.nan)), select(tables.conjugate != 0, -sin, sin)

    def turn(self, a: Float32, b: Float32, cos: Float32, sin: Float32) -> tuple[Float32, Float32]:
        return select(self.turns, a * cos - b * sin, a), select(self.turns, b * cos + a * sin, b)


def _entry(array: Int64, index: Int32, present: Boolean | bool = True) -> Int32:
    return load_if((array != 0) & present, array + 4 * Int64(index), Int32(0), 1, Reading.FRESH)[0]


@cute.jit
def _find_angles(tables: Tables, tokens: Tokens, sequence: Int32, row: Int32) -> Angles:
    """A row that no sequence holds stays as it is, unless the offsets are bad."""
    inside, bad, start = Boolean(True), Boolean(False), Int32(0)
    if tokens.offsets != 0:
        count = Int32(tokens.sequences)
        inside = (_entry(tokens.offsets, Int32(0)) <= row) & (row < _entry(tokens.offsets, count))
        after = select(inside, count, Int32(0))
        while after - sequence > 1:
            middle = (sequence + after) >> 1
            starts_earlier = _entry(tokens.offsets, middle) <= row
            sequence, after = select(starts_earlier, middle, sequence), select(starts_earlier, after, middle)
        start = _entry(tokens.offsets, sequence)
        bad = start < 0
        for index in cutlass.range(select(inside, Int32(0), count), unroll=1):
            bad |= _entry(tokens.offsets, index + 1) < _entry(tokens.offsets, index)
    position = Int64(row) - Int64(start) + Int64(_entry(tokens.first_positions, sequence, inside))
    return Angles(tables, select(bad, Int64(-1), position + tokens.first_position), inside | bad)


def _turn_vectors(work: Work, angles: Angles, place: list[Int32], group: Int32, dtype: str, interleaved: bool) -> None:
    (sequence, row, first_head), width, kind = place, 16 // element_bytes(dtype), element_type(dtype)
    first = group * width
    columns = (2 * first, 2 * first + width) if interleaved else (first, first + Int32(angles.tables.pairs))
    heads = [first_head + index for index in range(ROTATED_HEADS)]
    loaded = [
        [
            load_if(head < Int32(work.heads), work.source.at(sequence, row, head, x), Int32(0), 4, Reading.FRESH)
            for x in columns
        ]
        for head in heads
    ]
    factors = [angles.of(first + index) for index in range(width)]
    for head, vectors in zip(heads, loaded, strict=True):
        values = [x for vector in vectors for word in vector for x in unpack(word, kind)]
        for index, (cos, sin) in enumerate(factors):
            a, b = (2 * index, 2 * index + 1) if interleaved else (index, index + width)
            values[a], values[b] = angles.turn(values[a], values[b], cos, sin)
        words = values if dtype == "float32" else [pack(values[x], values[x + 1], kind) for x in range(0, 16, 2)]
        for column, vector in zip(columns, (words[:4], words[4:]), strict=True):
            store("global", work.target.at(sequence, row, head, column), vector, head < Int32(work.heads))


def _turn_pair(work: Work, angles: Angles, place: list[Int32], pair: Int32) -> None:
    (sequence, row, first_head), interleaved = place, work.interleaved != 0
    columns = (
        select(interleaved, 2 * pair, pair),
        select(interleaved, 2 * pair + 1, pair + Int32(angles.tables.pairs)),
    )
    heads = [first_head + index for index in range(ROTATED_HEADS)]
    loaded = [
        [load_float(work.source.at(sequence, row, head, x), work.kind, head < Int32(work.heads)) for x in columns]
        for head in heads
    ]
    factors = angles.of(pair)
    for head, (a, b) in zip(heads, loaded, strict=True):
        for column, value in zip(columns, angles.turn(a, b, *factors), strict=True):
            store_float(work.target.at(sequence, row, head, column), work.kind, value, head < Int32(work.heads))


@cute.kernel
def attention_rotary(config: cutlass.Constexpr[Rotate], work: Work, tables: Tables, tokens: Tokens) -> None:
    follow_previous_kernel(config.arch)
    thread = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    if thread < Int32(work.threads):
        rest, group = work.pair_groups.split(thread)
        token, run = work.head_runs.split(rest)
        sequence, row = tokens.rows.split(token)
        angles, place = _find_angles(tables, tokens, sequence, row), [sequence, row, run * ROTATED_HEADS]
        if work.by_vectors == 0:
            _turn_pair(work, angles, place, group)
        for kind in cutlass.range_constexpr(len(FLOATS)):
            for interleaved in cutlass.range_constexpr(2):
                if (work.by_vectors != 0) & (work.kind == kind) & (work.interleaved == interleaved):
                    _turn_vectors(work, angles, place, group, FLOATS[kind], bool(interleaved))


@cute.jit
def launch(
    config: cutlass.Constexpr[Rotate], work: Work, tables: Tables, tokens: Tokens, stream: cuda.CUstream
) -> None:
    attention_rotary(config, work, tables, tokens).launch(
        grid=(divide_up(Int32(work.threads), THREADS), 1, 1),
        block=(THREADS, 1, 1),
        stream=stream,
        use_pdl=config.arch != "8.0",
    )
