"""Where each sequence's queries and keys lie. No index is trusted: a bad one marks its sequence as broken."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint32

from ..common.access import load_if
from ..common.divisor import Divisor, divide, divide_up
from ..common.fragments import select
from ..common.visibility import Visibility

# With offsets, these follow the real sequences: the queries before the first, those after the last, and all queries.
BEFORE, AFTER, EVERYTHING = range(3)
EMPTY_SLOT = -1
PAGES_AT_ONCE = 4  # for each lane


def _entry(indices: Int64, index: Int32, otherwise: Int32, present: Boolean | bool = True) -> Int32:
    return load_if((indices != 0) & present, indices + 4 * Int64(index), otherwise)[0]


def _clamp(value: Int32, low: Int32 | int, high: Int32) -> Int32:
    return cutlass.max(cutlass.min(value, high), low)


class Span(NamedTuple):
    """A sequence's queries, and a run of its keys. A broken sequence has no keys."""

    sequence: Int32
    first_query: Int32
    queries: Int32
    slot: Int32  # in K and V, or in the block table
    first_key: Int32
    keys: Int32
    middle: Int32  # the key that the first query is aligned with, counted from `first_key`
    dropout_middle: Int32  # the same for alignment with the last key, from which dropout always counts
    broken: Boolean

    def without(self, skipped: Int32) -> "Span":
        middles = {"middle": self.middle - skipped, "dropout_middle": self.dropout_middle - skipped}
        return self._replace(first_key=self.first_key + skipped, keys=self.keys - skipped, **middles)

    def share(self, split: Int32, splits: Int32, tile_keys: int) -> "Span":
        """Equal shares of whole tiles, which may leave the last ones empty."""
        size = divide_up(divide_up(self.keys, tile_keys), splits) * tile_keys
        rest = self.without(cutlass.min(split * size, self.keys))
        return rest._replace(keys=cutlass.min(rest.keys, size))


class Batch(NamedTuple):
    """The addresses are of int32 arrays, or 0."""

    query_offsets: Int64
    key_offsets: Int64
    lengths: Int64
    left_pads: Int64
    slots: Int64
    table: Int64
    table_stride: Int64
    sequences: Int64
    queries: Int64  # of each sequence; with offsets, of all
    capacity: Int64  # where any sequence's keys must end
    stored: Int64  # slots or pages
    slot_count: Int64  # in K and V, or in the block table
    appended: Int64  # keys that `lengths` does not count
    left: Int64  # of the window; 2^30 - 2^10 for no bound
    right: Int64
    top_left: Int64  # whether the first query is aligned with the first key, and not the last with the last
    alignment: Int64  # a power of two that divides the number of keys skipped before a window
    page: Divisor

    def span(self, sequence: Int32, appended: Int32 | None = None) -> Span:
        """Return a sequence's span, without the keys that lie before every query's window."""
        count, total = Int32(self.sequences), Int32(self.queries)
        real, own, extra = sequence < count, cutlass.min(sequence, count - 1), sequence - count
        begin = _entry(self.query_offsets, cutlass.min(sequence, count), Int32(0), real | (extra == AFTER))
        end = _entry(self.query_offsets, select(real, sequence + 1, Int32(0)), total, extra <= BEFORE)
        begin = _clamp(begin, 0, total)
        queries = _clamp(end, begin, total) - begin
        slot, first_key, keys, bad = self._keys(own, Int32(self.appended) if appended is None else appended)
        keys, broken = select(real, keys, Int32(0)), (real & bad) | (extra == EVERYTHING)
        span = Span(own, begin, queries, slot, first_key, keys, self.middle(queries, keys), keys - queries, broken)
        return span.without(cutlass.max(span.middle - Int32(self.left), 0) & -Int32(self.alignment))

    def queries_fall(self, sequence: Int32) -> Boolean:
        offsets = (_entry(self.query_offsets, sequence + index, Int32(0)) for index in range(2))
        begin, end = (_clamp(offset, 0, Int32(self.queries)) for offset in offsets)
        return end < begin

    def middle(self, queries: Int32, keys: Int32) -> Int32:
        """The key that the first query is aligned with."""
        return select(self.top_left != 0, Int32(0), keys - queries)

    def visibility(self, queries: Int32, keys: Int32, middle: Int32, packing: Divisor | None = None) -> Visibility:
        rows = queries if packing is None else queries * Int32(packing.value)
        diagonal, lowest = middle + Int32(self.right), middle - Int32(self.left)
        return Visibility(rows, keys, cutlass.min(diagonal, keys), cutlass.max(lowest, -queries), packing)

    def place(self, slot: Int32, key: Int32, present: Boolean) -> tuple[Int32, Int32]:
        """A key's first two indices in K and V. A bad page becomes the last one."""
        block, row = self.raw_place(slot, key, present)
        return Int32(cutlass.min(Uint32(block), Uint32(self.stored - 1))), row

    def raw_place(self, slot: Int32, key: Int32, present: Boolean) -> tuple[Int32, Int32]:
        index, row = self.page.split(key)
        listed = self.table + 4 * (Int64(slot) * self.table_stride + Int64(index))
        return load_if((self.table != 0) & present, listed, slot)[0], row

    def holds(self, block: Int32) -> Boolean:
        return Uint32(block) < Uint32(self.stored)

    @cute.jit
    def is_broken(self, span: Span) -> Boolean:
        """A whole warp must call this. It also checks the span's pages, and so brings them into L1."""
        broken = span.broken
        if (self.table != 0) & (span.keys > 0):
            first, last = self.page.quotient(span.first_key), self.page.quotient(span.first_key + span.keys - 1)
            pages = self.table + 4 * Int64(span.slot) * self.table_stride
            for done in cutlass.range(first, last + 1, 32 * PAGES_AT_ONCE, unroll=1):
                broken = broken | self._any_missing(pages, done + cute.arch.lane_idx(), last)
        return cute.arch.vote_any_sync(broken)

    def _any_missing(self, pages: Int64, first: Int32, last: Int32) -> Boolean:
        missing = Boolean(False)
        for index in (first + 32 * step for step in range(PAGES_AT_ONCE)):
            missing = missing | (Uint32(_entry(pages, index, Int32(0), index <= last)) >= Uint32(self.stored))
        return missing

    def _keys(self, sequence: Int32, appended: Int32) -> tuple[Int32, Int32, Int32, Boolean]:
        """The slot, the first key, their number, and whether an index is bad."""
        offsets, paged, capacity = self.key_offsets != 0, self.table != 0, Int32(self.capacity)
        first = _entry(select(offsets, self.key_offsets, self.left_pads), sequence, Int32(0))
        end = _entry(select(offsets, self.key_offsets + 4, self.lengths), sequence, capacity)
        slot = _entry(self.slots, sequence, select(offsets & (self.table == 0), Int32(0), sequence))
        empty = (self.lengths != 0) & (end == EMPTY_SLOT)
        ordered = (first >= 0) & (end >= first)
        # With pages, offsets give only the lengths.
        first, end = select(paged & offsets, Int32(0), first), select(paged & offsets, end - first, end)
        good = ordered & (end <= capacity - appended) & (Uint32(slot) < Uint32(self.slot_count))
        slot, first, keys = (select(good, x, Int32(0)) for x in (slot, first, end + appended - first))
        return slot, first, keys, (good | empty) == Boolean(False)


class NewRows(NamedTuple):
    """Says which rows of a tensor belong to each sequence: all of its own, or those between two offsets."""

    offsets: Int64  # their address, or 0
    rows: Int64  # of each sequence; with offsets, of all

    def first(self, sequence: Int32) -> Int32:
        return _entry(self.offsets, sequence, Int32(0))

    def length(self, batch: Batch, sequence: Int32) -> Int32:
        """Bad offsets give more than any cache has room for."""
        first, end = self.first(sequence), _entry(self.offsets, sequence + 1, Int32(self.rows))
        return select((first >= 0) & (first <= end) & (end <= Int32(self.rows)), end - first, Int32(batch.capacity) + 1)

    @cute.jit
    def locate(self, batch: Batch, token: Int32) -> tuple[Int32, Int32]:
        """Return the sequence of a token, which is counted through the batch, and its row there."""
        sequence = divide(token, Int32(self.rows))
        if self.offsets != 0:
            end = Int32(batch.sequences)
            while end - sequence > 1:
                middle = (sequence + end) >> 1
                reached = self.first(middle) <= token
                sequence, end = select(reached, middle, sequence), select(reached, end, middle)
        return sequence, token - select(self.offsets != 0, self.first(sequence), sequence * Int32(self.rows))
