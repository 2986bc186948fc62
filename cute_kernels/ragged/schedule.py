"""One block lists a batch's tiles, in the form that `TileList` reads, and the rows whose splits `merge` must join.

Sequences of few queries go into the second list, where long ones are split, and the others into the first. In each
list, sequences are sorted by the top bit of their length, longest first. The order within such a bucket varies from run
to run, but no result depends on it.

Shared memory
    the sums of queries and of the second list's steps | counts of parts and merges | each list's buckets
"""

from typing import NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint32, Uint64

from ..common.access import follow_previous_kernel, store
from ..common.divisor import divide, divide_up
from ..common.fragments import running_sum, select
from ..common.tiles import shared_base
from ..instances import Schedule
from .batch import EVERYTHING, Batch, Span
from .tile_list import ENTRY_BYTES

BUCKETS = 32
QUERIES, STEPS, PARTS, MERGES, FIRST_BUCKET = 0, 8, 16, 20, 24
SHARED_BYTES = FIRST_BUCKET + 2 * BUCKETS * 4
MIN_THREADS, MAX_THREADS = 96, 1024


class List(NamedTuple):
    address: Int64  # or 0, if no sequence goes there
    tile_rows: Int64
    packing: Int64

    def row_tiles(self, span: Span) -> Int32:
        return divide_up(span.queries * Int32(self.packing), Int32(self.tile_rows))


class Rule(NamedTuple):
    whole: List
    split: List
    merges: Int64  # a list too, or 0 if nothing is split
    few_queries: Int64
    tile_keys: Int64  # of the second list
    entries: Int64  # that fill the GPU
    min_steps: Int64  # in a split
    min_splits: Int64
    max_splits: Int64

    def is_few(self, span: Span) -> Boolean:
        return span.queries <= Int32(self.few_queries)

    def steps(self, span: Span) -> Int32:
        return divide_up(span.keys, Int32(self.tile_keys))

    def splits(self, span: Span, share: Int32) -> Int32:
        """A split has at most 5/4 of a share, and at least 5/8. So the split tiles make up to 8/5 of `entries`."""
        rounded = divide(self.steps(span) + (share - 1 - (share >> 2)), share)
        bounded = cutlass.min(cutlass.max(rounded, Int32(self.min_splits)), Int32(self.max_splits))
        return select(self.is_few(span), bounded, Int32(1))

    def entries_of(self, span: Span, share: Int32) -> Int32:
        return select(self.is_few(span), self.split.row_tiles(span), self.whole.row_tiles(span)) * self.splits(
            span, share
        )

    def bucket(self, span: Span) -> Int32:
        zeros = cute.arch.inline_ptx(
            "clz.b32 {$w0}, {$r0};", write_only_types=[Int32], read_only_args=[span.keys | 1], has_side_effects=False
        )
        return FIRST_BUCKET + 4 * (zeros + BUCKETS * Int32(self.is_few(span)))


def _add(address: Int32, amount: Int32 | Int64) -> Int32 | Int64:
    """Atomically, in shared memory. Returns the old value."""
    instruction = f"atom.shared.add.u{amount.width} {{$w0}}, [{{$r0}}], {{$r1}};"
    return cute.arch.inline_ptx(instruction, write_only_types=[type(amount)], read_only_args=[address, amount])


def _read(address: Int32, kind: type[Int32 | Int64]) -> Int32 | Int64:
    instruction = f"ld.shared.b{kind.width} {{$w0}}, [{{$r0}}];"
    return cute.arch.inline_ptx(instruction, write_only_types=[kind], read_only_args=[address])


def _warp_sum(value: Int64) -> Int64:
    for bit in range(5):
        value += cute.arch.shuffle_sync_bfly(value, 1 << bit)
    return value


@cute.jit
def _measure(batch: Batch, rule: Rule, shared: Int32, sequences: Int32) -> None:
    queries, steps = Int64(0), Int64(0)
    for sequence in cutlass.range(cute.arch.thread_idx()[0], sequences, cute.arch.block_dim()[0], unroll=1):
        span = batch.span(sequence)
        queries += Int64(span.queries)
        steps += select(rule.is_few(span), Int64(rule.split.row_tiles(span)) * Int64(rule.steps(span)), Int64(0))
    queries, steps = _warp_sum(queries), _warp_sum(steps)
    if cute.arch.lane_idx() == 0:
        _add(shared + QUERIES, queries)
        _add(shared + STEPS, steps)


@cute.jit
def _open_lists(rule: Rule, shared: Int32) -> None:
    """A warp turns each list's counts into its buckets' starts."""
    thread = cute.arch.thread_idx()[0]
    if thread < 2 * BUCKETS:
        count = _read(shared + FIRST_BUCKET + 4 * thread, Int32)
        end = running_sum(count)
        store("shared", shared + FIRST_BUCKET + 4 * thread, [end - count])
        address = select(thread < BUCKETS, rule.whole.address, rule.split.address)
        store("global", address, [end, Int32(0)], (address != 0) & (cute.arch.lane_idx() == BUCKETS - 1))


@cute.jit
def _enter(rule: Rule, shared: Int32, sequence: Int32, span: Span, share: Int32) -> None:
    count, splits, part = rule.entries_of(span, share), rule.splits(span, share), Int32(0)
    if splits > 1:
        part = _add(shared + PARTS, span.queries * splits)
        merges = rule.merges + Int64(_add(shared + MERGES, span.queries) + 1) * ENTRY_BYTES
        for query in cutlass.range(span.queries, unroll=1):
            merge = [span.sequence, span.first_query + query, splits, part + query * splits]
            store("global", merges + Int64(query) * ENTRY_BYTES, merge)
    first = _add(shared + rule.bucket(span), count)
    entries = select(rule.is_few(span), rule.split.address, rule.whole.address) + Int64(first + 1) * ENTRY_BYTES
    for index in cutlass.range(count, unroll=1):
        store("global", entries + Int64(index) * ENTRY_BYTES, [sequence, first, splits, part])


@cute.kernel
def attention_schedule(config: cutlass.Constexpr[Schedule], batch: Batch, rule: Rule) -> None:
    shared, thread, threads = shared_base(), cute.arch.thread_idx()[0], cute.arch.block_dim()[0]
    store("shared", shared + 4 * thread, [Int32(0)], 4 * thread < SHARED_BYTES)
    cute.arch.sync_threads()
    follow_previous_kernel(config.arch)
    end = Int32(batch.sequences) + select(batch.query_offsets != 0, Int32(EVERYTHING), Int32(0))
    _measure(batch, rule, shared, end)
    cute.arch.sync_threads()

    # Offsets that fall make sequences overlap, and their tiles would overrun the lists. Then all rows get NaN.
    overlap = (batch.query_offsets != 0) & (_read(shared + QUERIES, Int64) > batch.queries)
    begin, end = select(overlap, end, Int32(0)), end + Int32(overlap)
    share = Uint64(_read(shared + STEPS, Int64) + rule.entries - 1) // Uint64(rule.entries)
    share = cutlass.max(Int32(Uint32(cutlass.min(share, Uint64(2**30)))), Int32(rule.min_steps))
    for sequence in cutlass.range(begin + thread, end, threads, unroll=1):
        span = batch.span(sequence)
        _add(shared + rule.bucket(span), rule.entries_of(span, share))
    cute.arch.sync_threads()
    _open_lists(rule, shared)
    cute.arch.sync_threads()
    for sequence in cutlass.range(begin + thread, end, threads, unroll=1):
        _enter(rule, shared, sequence, batch.span(sequence), share)
    cute.arch.sync_threads()
    store("global", rule.merges, [_read(shared + MERGES, Int32)], (rule.merges != 0) & (thread == 0))


@cute.jit
def launch(config: cutlass.Constexpr[Schedule], batch: Batch, rule: Rule, stream: cuda.CUstream) -> None:
    threads = cutlass.max(Int32(cutlass.min(batch.sequences + EVERYTHING + 31, MAX_THREADS)) & -32, MIN_THREADS)
    attention_schedule(config, batch, rule).launch(
        grid=(1, 1, 1),
        block=(threads, 1, 1),
        max_number_threads=(MAX_THREADS, 1, 1),
        smem=SHARED_BYTES,
        stream=stream,
        use_pdl=config.arch != "8.0",
    )
