"""One block cuts a batch's sequences into pieces, each of which the other kernels can take as a plain sequence.

A chunk of `attention_chunk` is a piece: its last query is aligned with its last key, as the sequence's is, so a causal
mask and a window stay as they are. Unused queries are a piece without keys. For the backward pass the pieces must cover
all keys too, so there are also pieces without queries. A sequence's pieces are, in this order:
    the keys before its first chunk | its chunks | its unused queries | its unused keys
The pieces that are left over at the end are empty.

Shared memory
    a word for each warp, through which the block adds up
"""

from typing import NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from ..common.access import follow_previous_kernel, load_if, load_shared, store
from ..common.divisor import divide_up
from ..common.fragments import running_sum, select
from ..common.tiles import shared_base
from ..instances import CutSequences
from .batch import Batch, NewRows, Span

THREADS = 256
WARPS = THREADS // 32
BAD_LENGTH = -2


class Cut(NamedTuple):
    used_queries: Int64  # the address of int32 (B,), or 0
    used_keys: Int64
    new_rows: NewRows
    chunk: Int64  # or 0
    covers_keys: Int64  # whether it is for the backward pass, where all of K lies in one run of rows


class Pieces(NamedTuple):
    """The addresses are of int32 arrays. The first two have a further entry, for the end."""

    first_queries: Int64
    first_keys: Int64
    key_ends: Int64
    slots: Int64
    owners: Int64
    count: Int64


class Sequence(NamedTuple):
    span: Span  # it counts its first query, and for the backward pass its first key, through the whole batch
    queries: Int32  # that are used
    keys: Int32
    last_chunk: Int32  # where it starts
    chunks: Int32

    @staticmethod
    def of(batch: Batch, cut: Cut, index: Int32) -> "Sequence":
        span = batch.span(index, cut.new_rows.length(batch, index))
        queries, keys = (
            load_if(address != 0, address + 4 * Int64(index), whole)[0]
            for address, whole in ((cut.used_queries, span.queries), (cut.used_keys, span.keys))
        )
        broken = span.broken | (queries < 0) | (queries > span.queries) | (keys < 0) | (keys > span.keys)
        queries, keys = select(broken, span.queries, queries), select(broken, Int32(0), keys)
        skipped_queries = select(batch.query_offsets != 0, Int32(0), index * Int32(batch.queries))
        skipped_keys = select(
            (cut.covers_keys != 0) & (batch.key_offsets == 0), index * Int32(batch.capacity), Int32(0)
        )
        span = span._replace(
            first_query=span.first_query + skipped_queries, first_key=span.first_key + skipped_keys, broken=broken
        )
        chunk, middle = cutlass.max(Int32(cut.chunk), 1), keys - queries
        last = select(cut.chunk != 0, (divide_up(keys, chunk) - 1) * chunk, cutlass.min(middle, 0))
        chunks = select(queries > 0, 1 + divide_up(cutlass.max(last - middle, 0), chunk), Int32(0))
        return Sequence(span, queries, keys, last, chunks)

    def write(self, pieces: Pieces, index: Int32, query: Int32, key: Int32, key_end: Int32, when: Boolean) -> None:
        """`query` and the keys are counted from the sequence's first."""
        span = self.span
        end = select(span.broken, Int32(BAD_LENGTH), span.first_key + key_end)
        values = (span.first_query + query, span.first_key + key, end, span.slot, span.sequence)
        for place, (address, value) in enumerate(zip(pieces, values, strict=False)):
            store("global", address + 4 * Int64(index), [value], when & (index < Int32(pieces.count) + (place < 2)))


def _extra_pieces(cut: Cut) -> Int32:
    return select(cut.covers_keys != 0, Int32(3), Int32(cut.used_queries != 0))


@cute.jit
def _write_all(sequence: Sequence, cut: Cut, pieces: Pieces, first: Int32) -> None:
    span, chunk, covers, zero = sequence.span, Int32(cut.chunk), cut.covers_keys != 0, Int32(0)
    sequence.write(pieces, first, zero, zero, zero, covers)
    first += Int32(covers)
    for index in cutlass.range(sequence.chunks, unroll=1):
        later = sequence.chunks - 1 - index
        begin = sequence.last_chunk - later * chunk
        end = select(later == 0, sequence.keys, cutlass.max(begin + chunk, 0))
        query = cutlass.max(begin - (sequence.keys - sequence.queries), 0)
        sequence.write(pieces, first + index, query, cutlass.max(begin, 0), end, Boolean(True))
    first += sequence.chunks
    sequence.write(pieces, first, sequence.queries, sequence.keys, sequence.keys, _extra_pieces(cut) > 0)
    sequence.write(pieces, first + 1, span.queries, sequence.keys, sequence.keys, covers)


def _add_up(shared: Int32, value: Int32) -> tuple[Int32, Int32]:
    """Return the sum over the threads before this one, and that over the block."""
    warp, lane, within = cute.arch.warp_idx(), cute.arch.lane_idx(), running_sum(value)
    cute.arch.sync_threads()
    store("shared", shared + 4 * warp, [within], lane == 31)
    cute.arch.sync_threads()
    sums = [load_shared(shared + 4 * other, Int32) for other in range(WARPS)]
    before = sum((select(warp > other, x, Int32(0)) for other, x in enumerate(sums)), within - value)
    return before, sum(sums, Int32(0))


@cute.kernel
def attention_cut_sequences(config: cutlass.Constexpr[CutSequences], batch: Batch, cut: Cut, pieces: Pieces) -> None:
    shared, thread, count = shared_base(), cute.arch.thread_idx()[0], Int32(batch.sequences)
    follow_previous_kernel(config.arch)
    written, spoils_all = Int32(0), Boolean(False)
    for done in cutlass.range(0, count, THREADS, unroll=1):
        index, is_real = cutlass.min(done + thread, count - 1), done + thread < count
        sequence = Sequence.of(batch, cut, index)
        before, total = _add_up(shared, select(is_real, sequence.chunks + _extra_pieces(cut), Int32(0)))
        if is_real & (written + before >= 0):
            _write_all(sequence, cut, pieces, written + before)
        written = cutlass.min(written + cutlass.max(total, 0), Int32(pieces.count))
        spoils_all = spoils_all | batch.queries_fall(index) | (sequence.span.broken & (cut.covers_keys != 0))

    last = Sequence.of(batch, cut, count - 1)
    for index in cutlass.range(written + thread, Int32(pieces.count) + 1, THREADS, unroll=1):
        last.write(pieces, index, last.span.queries, last.span.keys, last.span.keys, Boolean(True))
    # Offsets that fall make every result NaN.
    _, faults = _add_up(shared, Int32(spoils_all))
    store("global", pieces.first_queries, [Int32(2**31 - 1), Int32(0)], (faults > 0) & (thread == 0))


@cute.jit
def launch(
    config: cutlass.Constexpr[CutSequences], batch: Batch, cut: Cut, pieces: Pieces, stream: cuda.CUstream
) -> None:
    """The batch has no window."""
    attention_cut_sequences(config, batch, cut, pieces).launch(
        grid=(1, 1, 1), block=(THREADS, 1, 1), smem=4 * WARPS, stream=stream, use_pdl=config.arch != "8.0"
    )
