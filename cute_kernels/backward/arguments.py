"""What a backward kernel is given, and which rows each of its blocks takes."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common.access import View, load_if
from ..common.divisor import Divisor, divide, divide_up
from ..common.dropout import Dropout
from ..common.fragments import select
from ..common.visibility import Visibility
from ..masks.arguments import Lists, Mask

ROW_STATS_BYTES = 16
_GRADIENTS = ("grad_q", "grad_k", "grad_v")


class RowStats(NamedTuple):
    """What the kernel for Q finds out about a query, and leaves for the kernel for K and V."""

    origin: Float32  # the lse, or infinity if the query sees nothing
    delta: Float32  # out·grad_out - grad_lse
    factor: Float32  # makes exp(score - origin) sum to 1, which the lse's rounding spoils for large scores
    grad_sink: Float32


class Run(NamedTuple):
    """A sequence's queries, or its keys."""

    first: Int32
    length: Int32


class Side(NamedTuple):
    """Describes all the queries, or all the keys. A slot holds one tile of them, or nothing."""

    offsets: Int64  # their address, or 0 if all sequences are alike
    rows: Int64  # of each sequence; with offsets, of all
    slots: Int64
    most_blocks: Int64  # of a deterministic kernel that owns them; with fewer than tiles, each takes several in turn

    def run(self, sequence: Int32) -> Run:
        first = self._offset(sequence, Int32(0))
        return Run(first, cutlass.max(self._offset(sequence + 1, Int32(self.rows)) - first, 0))

    def falls(self, sequence: Int32) -> Boolean:
        return self._offset(sequence + 1, Int32(0)) < self._offset(sequence, Int32(0))

    def extent(self, sequences: Int32) -> tuple[Int32, Int32]:
        """Return the range of rows that the sequences cover."""
        first = self._offset(Int32(0), Int32(0))
        return first, cutlass.max(self._offset(sequences, Int32(self.rows)), first)

    @cute.jit
    def locate(self, slot: Int32, sequences: Int32, tile_rows: cutlass.Constexpr[int]) -> tuple[Int32, Int32]:
        """The sequence and the tile."""
        sequence = divide(slot, divide_up(Int32(self.rows), tile_rows))
        if self.offsets != 0:
            sequence, end = Int32(0), sequences
            while end - sequence > 1:
                middle = (sequence + end) >> 1
                reached = divide(self._offset(middle, Int32(0)), tile_rows) + middle <= slot
                sequence, end = select(reached, middle, sequence), select(reached, end, middle)
        return sequence, slot - self.first_slot(sequence, self.run(sequence), tile_rows)

    def first_slot(self, sequence: Int32, run: Run, tile_rows: int) -> Int32:
        alike = sequence * divide_up(Int32(self.rows), tile_rows)
        return select(self.offsets != 0, divide(run.first, tile_rows) + sequence, alike)

    def _offset(self, index: Int32, otherwise: Int32) -> Int32:
        """A bad one is brought into bounds."""
        offset = load_if(self.offsets != 0, self.offsets + 4 * Int64(index), otherwise)[0]
        return cutlass.max(cutlass.min(offset, Int32(self.rows)), 0)


class Triples(NamedTuple):
    """The float32 inputs, as `split_rows.py` leaves them for Hopper's kernels."""

    q: View
    k: View
    v: View
    grad_out: View


class Backward(NamedTuple):
    q: View
    k: View
    v: View
    out: View
    grad_out: View
    grad_q: View
    grad_k: View
    grad_v: View
    lse: View
    grad_lse: Int64  # laid out like the lse, or 0
    row_stats: Int64  # likewise
    large_lse: Int64  # the address of a word that says whether scores are too large for the fused kernel, or 0
    queries: Side
    keys: Side
    sequences: Int64
    heads: Int64
    group: Int64  # query heads in each part
    parts: Int64  # for each head of K and V
    shares: Divisor  # of each part's steps; grad_k and grad_v have a head for each
    left: Int64  # of the window; 2^30 - 2^10 for no bound
    right: Int64
    top_left: Int64
    partial: Int64  # whether the output and the lse are over further keys too
    sinks: Int64  # address of float32 (H,), or 0
    slopes: Int64  # likewise, (B, H)
    slope_stride: Int64
    mask: Mask
    query_lists: Lists  # for the kernel for Q
    key_lists: Lists  # for the one that sums K's gradient; each takes the heads of a group in turn
    value_lists: Lists  # likewise, for one that sums only V's
    dropout: Dropout
    scale: Float32
    softcap: Float32

    def sliced(self, first: Int32, element_bytes: int) -> "Backward":
        """Let the gradients start at a column."""
        return self._replace(**{x: getattr(self, x).from_column(first, element_bytes) for x in _GRADIENTS})

    def as_loaded(self, split: Triples | None) -> "Backward":
        return self if split is None else self._replace(**split._asdict())

    def has_large_lse(self) -> Boolean:
        return load_if(self.large_lse != 0, self.large_lse, Int32(0))[0] != 0

    def middle(self, queries: Run, keys: Run) -> Int32:
        """The key that the first query is aligned with."""
        return select(self.top_left != 0, Int32(0), keys.length - queries.length)

    def visibility(self, queries: Run, keys: Run, by_keys: bool) -> Visibility:
        """With `by_keys`, the result's rows are the keys and its columns are the queries."""
        middle = self.middle(queries, keys)
        diagonal = cutlass.min(middle + Int32(self.right), keys.length)
        lowest = cutlass.max(middle - Int32(self.left), -queries.length)
        if by_keys:
            return Visibility(keys.length, queries.length, -lowest, -diagonal)
        return Visibility(queries.length, keys.length, diagonal, lowest)

    def row_index(self, sequence: Int32, head: Int32, query: Int32) -> Int64:
        """Return the query's index in the lse."""
        return self.lse.rows().at(sequence, query, head, 1) - self.lse.address
