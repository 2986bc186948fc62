"""The gradient of a floating mask, on mma.sync. It runs after the kernel for Q, whose `RowStats` it reads.

A block owns 64 x 64 values of the mask. It takes in turn the tiles of scores that they are broadcast to, computes each
one's dS again, and sums those in registers. So the order is fixed, and nothing of the scores' size is stored. Where
that leaves too few blocks, the tiles are shared among parts, which torch's `sum` adds.

Shared memory: two stages, each with 128 bytes of each row of Q, grad_out, K and V.
Barriers: one of the whole block in each step. This step's stage has landed, and the other is free.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common.access import follow_previous_kernel, load_if, wait_for_copies
from ..common.divisor import Divisor
from ..common.elements import store_float
from ..common.fragments import (
    ELEMENT_BYTES,
    ROWS,
    WARP_ROWS,
    by_rows,
    column_offset,
    element_bytes,
    element_type,
    first_column,
    first_row,
    make_accumulator,
    once_if,
    select,
)
from ..common.tiles import Shared, TileLayout, shared_base
from ..instances import CELL, HIDDEN, MaskGradient
from ..masks.arguments import Scores
from ..sm80 import mma, tf32
from ..sm80.copier import Copier
from .arguments import ROW_STATS_BYTES, Backward, RowStats
from .row_stats import weight
from .scores import ScoreTile

THREADS, STAGES, TENSORS = 32 * CELL // WARP_ROWS, 2, 4


class Place(NamedTuple):
    sequence: Int32
    head: Int32
    query: Int32
    key: Int32


class Tiles(NamedTuple):
    """Numbers tiles by their counts in each dimension. What is left of a number counts further dimensions."""

    sequences: Divisor
    heads: Divisor
    queries: Divisor
    keys: Divisor

    def locate(self, number: Int32) -> tuple[Int32, Place]:
        number, key = self.keys.split(number)
        number, query = self.queries.split(number)
        number, head = self.heads.split(number)
        number, sequence = self.sequences.split(number)
        return number, Place(sequence, head, query * CELL, key * CELL)


class Sums(NamedTuple):
    """Describes the gradient itself, or float32 parts of it."""

    place: Scores
    part_stride: Int64
    kind: Int64
    rows: Int64
    columns: Int64

    def store(
        self, sums: cute.Tensor, sequence: Int32, head: Int32, row: Int32, key: Int32, part: Int32 | int = 0
    ) -> None:
        """`row` is a warp's first."""
        key += first_column()
        for index, query in enumerate(row + first_row() + 8 * x for x in range(ROWS)):
            address = self.place.at(sequence, head, query, key) + Int64(part) * self.part_stride
            limit = select(query < Int32(self.rows), Int32(self.columns) - key, Int32(0))
            for column in range(cute.size(sums, [1])):
                offset = column_offset(column)
                store_float(address + offset * self.place.key_stride, self.kind, sums[index, column], limit > offset)


class Work(NamedTuple):
    own: Tiles  # of the mask
    shared: Tiles  # that each is broadcast to
    shared_count: Int64
    share: Int64  # of those, for each part
    group: Divisor  # query heads for each key head
    sums: Sums
    blocks: Int64


def _layout(config: MaskGradient) -> TileLayout:
    return TileLayout(element_type(config.dtype), CELL, CELL)


@dataclass(frozen=True)
class Block:
    config: MaskGradient
    work: Work
    args: Backward
    own: Place
    memory: Int32
    warp_row: Int32

    @cute.jit
    def run(self, part: Int32) -> None:
        work, args = self.work, self.args
        sums, values, scores, grads = (make_accumulator(CELL) for _ in range(4))
        self._clear(sums, scores, grads)
        self._load_values(by_rows(values))
        number = part * Int32(work.share)
        end = select(self._is_seen(), cutlass.min(number + Int32(work.share), Int32(work.shared_count)), number)
        # Columns count 16 bits.
        width = Int32(cutlass.max(args.q.columns, args.v.columns)) * (element_bytes(self.config.dtype) // 2)
        column, stage = Int32(0), Int32(0)
        if number < end:
            self._copy(number, column, stage)
        while number < end:
            is_last = column + CELL >= width
            following, column = number + Int32(is_last), select(is_last, Int32(0), column + CELL)
            wait_for_copies()
            cute.arch.sync_threads()
            if following < end:
                self._copy(following, column, stage ^ 1)
            place = self._place(number)
            row_stats = self._load_row_stats(place)
            self._multiply(scores, grads, stage)
            if is_last:
                self._finish_scores(place, by_rows(values), by_rows(scores), by_rows(grads))
                self._add(row_stats, by_rows(scores), by_rows(grads), by_rows(sums))
                self._clear(scores, grads)
            number, stage = following, stage ^ 1
        own = self.own
        work.sums.store(by_rows(sums), own.sequence, own.head, own.query + self.warp_row, own.key, part)

    def _clear(self, *fragments: cute.Tensor) -> None:
        for fragment in fragments:
            fragment.fill(0.0)

    def _place(self, number: Int32) -> Place:
        return Place(*(x + y for x, y in zip(self.own, self.work.shared.locate(number)[1], strict=True)))

    def _tile(self, place: Place) -> ScoreTile:
        return ScoreTile.of_dense(self.args, place.sequence, place.head, place.query + self.warp_row, place.key, CELL)

    def _is_seen(self) -> Boolean:
        own, shared = self.own, self.work.shared
        first, end = self._tile(own).visibility.tile_range(own.query, CELL, CELL)
        in_window = (own.key >= first * CELL) & (own.key < end * CELL)
        spans_tiles = (shared.queries.value > 1) | (shared.keys.value > 1)
        return (in_window | spans_tiles) & (self.args.mask.entry(*own, may_lack_table=True) != HIDDEN)

    def _load_values(self, values: cute.Tensor) -> None:
        mask = self._tile(self.own).mask
        for row in range(ROWS):
            for column in range(cute.size(values, [1])):
                values[row, column] = mask.value(self.own.key, row, column)

    def _staged(self, stage: Int32) -> list[Shared]:
        layout = _layout(self.config)
        return [Shared(layout, self.memory + (stage * TENSORS + index) * layout.bytes) for index in range(TENSORS)]

    def _copy(self, number: Int32, column: Int32, stage: Int32) -> None:
        args, place = self.args, self._place(number)
        queries = (place.head, place.query, args.queries.rows)
        keys = (self.work.group.quotient(place.head), place.key, args.keys.rows)
        sources = ((args.q, *queries), (args.grad_out, *queries), (args.k, *keys), (args.v, *keys))
        for tile, (view, head, first, length) in zip(self._staged(stage), sources, strict=True):
            rows = view.rows().in_halves(element_bytes(self.config.dtype))
            start = rows.at(place.sequence, Int32(0), head, ELEMENT_BYTES)
            Copier(tile, THREADS, rows, start, Int32(length)).from_column(column).copy(first)

    def _multiply(self, scores: cute.Tensor, grads: cute.Tensor, stage: Int32) -> None:
        q, grad_out, k, v = self._staged(stage)
        for result, left, right in ((scores, q, k), (grads, grad_out, v)):
            if self.config.dtype == "float32":
                tf32.gemm(result, left.from_row(self.warp_row), right, accumulate=True)
            else:
                mma.gemm([result], [left.from_row(self.warp_row)], right, accumulate=True)

    def _load_row_stats(self, place: Place) -> list[RowStats]:
        """A query past the end gets zeros."""
        args, found = self.args, []
        for query in (place.query + self.warp_row + first_row() + 8 * row for row in range(ROWS)):
            address = args.row_stats + ROW_STATS_BYTES * args.row_index(place.sequence, place.head, query)
            found.append(RowStats(*load_if(query < Int32(args.queries.rows), address, Float32(0.0), 4)))
        return found

    @cute.jit
    def _finish_scores(self, place: Place, values: cute.Tensor, scores: cute.Tensor, grads: cute.Tensor) -> None:
        tile, factor = self._tile(place), self.args.scale
        for _ in cutlass.range(once_if(ScoreTile.has_options(self.args)), unroll=1):
            factor = tile.cap(scores, None)
            tile.drop(grads)
        self._add_values(tile, values, scores, factor)
        for _ in cutlass.range(once_if(tile.is_at_edge()), unroll=1):
            tile.hide_edges(scores)

    def _add_values(self, tile: ScoreTile, values: cute.Tensor, scores: cute.Tensor, factor: Float32) -> None:
        tile.mask.add(scores, tile.first, factor, lambda row, column: values[row, column])

    def _add(self, row_stats: list[RowStats], scores: cute.Tensor, grads: cute.Tensor, sums: cute.Tensor) -> None:
        for row, stats in enumerate(row_stats):
            for column in range(cute.size(scores, [1])):
                share = weight(scores[row, column], stats.origin) * stats.factor
                sums[row, column] += share * (grads[row, column] - stats.delta)


@cute.kernel
def attention_mask_gradient(config: cutlass.Constexpr[MaskGradient], work: Work, args: Backward) -> None:
    part, own = work.own.locate(cute.arch.block_idx()[0])
    warp_row = cute.arch.make_warp_uniform(cute.arch.warp_idx()) * WARP_ROWS
    follow_previous_kernel(config.arch)
    Block(config, work, args, own, shared_base(), warp_row).run(part)


@cute.jit
def launch(config: cutlass.Constexpr[MaskGradient], work: Work, args: Backward, stream: cuda.CUstream) -> None:
    attention_mask_gradient(config, work, args).launch(
        grid=(Int32(work.blocks), 1, 1),
        block=(THREADS, 1, 1),
        smem=STAGES * TENSORS * _layout(config).bytes,
        min_blocks_per_mp=2,
        preferred_smem_carveout=-1,
        stream=stream,
        use_pdl=config.arch != "8.0",
    )
