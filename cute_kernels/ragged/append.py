"""Writes new keys and values into a cache, and turns the keys and the queries by their positions.

A block takes a few heads of one token of Q, K or V, and a thread one column at a time. Any strides will do.
"""

import math
from typing import Any, NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from ..common.access import Strided, follow_previous_kernel, load_if
from ..common.divisor import divide, divide_up
from ..common.fragments import select
from ..fp8.descales import Descale
from ..fp8.numbers import load_float, size_of, store_float
from ..instances import APPENDED_HEADS, Append
from .batch import Batch, NewRows

MAX_THREADS = 256


class Move(NamedTuple):
    source: Strided
    target: Strided
    source_kind: Int64
    target_kind: Int64
    descale: Descale  # by which values are divided
    rows: NewRows
    heads: Int64
    columns: Int64
    blocks: Int64


class Rotary(NamedTuple):
    cos: Int64  # contiguous (positions, pairs)
    sin: Int64
    starts: Int64  # the address of each sequence's first position, or 0 if that is where its new keys go
    positions: Int64
    pairs: Int64  # 0 turns nothing
    kind: Int64
    interleaved: Int64
    advancing: Int64  # whether each query has its own position, or all have the first's

    def apply_rotary(self, column: Int32, position: Int32, rotated: Boolean) -> tuple[Int32, Float32, Float32]:
        """The column's partner, its own factor, and the partner's. A position past the tables gives NaN."""
        pairs, interleaved = Int32(self.pairs), self.interleaved != 0
        second = select(interleaved, column & 1, Int32(column >= pairs))
        pair = select(interleaved, column >> 1, column - second * pairs)
        partner = select(interleaved, column ^ 1, pair + (1 - second) * pairs)
        offset, known = (
            (Int64(position) * self.pairs + Int64(pair)) * size_of(self.kind),
            Uint32(position) < Uint32(self.positions),
        )
        cos, sin = (load_float(table + offset, self.kind, rotated & known) for table in (self.cos, self.sin))
        return partner, select(known, cos, Float32(math.nan)), select(second == 0, -sin, sin)


def _choose(condition: Boolean, first: Any, second: Any) -> Any:
    if not isinstance(first, tuple):
        return select(condition, first, second)
    return type(first)(*(_choose(condition, *pair) for pair in zip(first, second, strict=True)))


def _append(batch: Batch, q: Move, k: Move, v: Move, rotary: Rotary, column: Int32) -> None:
    block = cute.arch.block_idx()[0]
    is_q, before_v = block < Int32(q.blocks), block < Int32(q.blocks + k.blocks)
    move: Move = _choose(is_q, q, _choose(before_v, k, v))
    block -= Int32(select(is_q, Int64(0), select(before_v, q.blocks, q.blocks + k.blocks)))
    runs = divide_up(Int32(move.heads), APPENDED_HEADS)
    token = divide(block, runs)
    (sequence, row), first_head = move.rows.locate(batch, token), (block - token * runs) * APPENDED_HEADS
    source_row = move.rows.first(sequence) + row

    appended = k.rows.length(batch, sequence)
    span = batch.span(sequence, appended)
    live = (span.keys > 0) & (Uint32(row) < Uint32(move.rows.length(batch, sequence)))
    start, ahead = span.first_key + span.keys - appended, select(is_q & (rotary.advancing == 0), Int32(0), row)
    page, place = batch.raw_place(span.slot, select(live, start + row, Int32(0)), live & (is_q == Boolean(False)))
    outer, inner = select(is_q, sequence, page), select(is_q, source_row, place)
    writes = (is_q | (live & batch.holds(page))) & (column < Int32(move.columns))
    rotated = before_v & live & (column < 2 * Int32(rotary.pairs))
    position = load_if(rotary.starts != 0, rotary.starts + 4 * Int64(sequence), start)[0] + ahead
    partner, own_factor, partner_factor = rotary.apply_rotary(column, position, rotated)

    heads = [first_head + index for index in range(APPENDED_HEADS)]
    wanted = [writes & (head < Int32(move.heads)) for head in heads]
    loaded = [
        (
            load_float(move.source.at(sequence, source_row, head, column), move.source_kind, present),
            load_float(move.source.at(sequence, source_row, head, partner), move.source_kind, present & rotated),
            move.descale.of(sequence, cutlass.min(head, Int32(move.heads) - 1)),
        )
        for head, present in zip(heads, wanted, strict=True)
    ]
    for head, present, (own, other, descale) in zip(heads, wanted, loaded, strict=True):
        value = select(rotated, own * own_factor + other * partner_factor, own)
        store_float(move.target.at(outer, inner, head, column), move.target_kind, _divided(value, descale), present)


@cute.jit
def _divided(value: Float32, descale: Float32) -> Float32:
    """A true division is slow, and most caches need none."""
    if descale != 1.0:
        value /= descale
    return value


@cute.kernel
def attention_append(
    config: cutlass.Constexpr[Append], batch: Batch, q: Move, k: Move, v: Move, rotary: Rotary
) -> None:
    follow_previous_kernel(config.arch)
    columns = Int32(cutlass.max(k.columns, v.columns))
    for column in cutlass.range(cute.arch.thread_idx()[0], columns, MAX_THREADS, unroll=1):
        _append(batch, q, k, v, rotary, column)


@cute.jit
def launch(
    config: cutlass.Constexpr[Append],
    batch: Batch,
    q: Move,
    k: Move,
    v: Move,
    rotary: Rotary,
    stream: cuda.CUstream,
) -> None:
    """The batch has no window."""
    attention_append(config, batch, q, k, v, rotary).launch(
        grid=(Int32(q.blocks + k.blocks + v.blocks), 1, 1),
        block=(cutlass.min(Int32(cutlass.max(k.columns, v.columns) + 31) & -32, MAX_THREADS), 1, 1),
        max_number_threads=(MAX_THREADS, 1, 1),
        stream=stream,
        use_pdl=config.arch != "8.0",
    )
