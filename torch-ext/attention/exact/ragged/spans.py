"""Reading a call's indices on the host, and naming the entry that is bad."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.checks import check_offsets
from ...runtime.tiling import ceil_div
from ..call import UNBOUNDED, Call

EMPTY_SLOT = -1


class Span(NamedTuple):
    """Locates one sequence's used queries and keys, the appended keys included."""

    queries: range
    slot: int  # in K and V, or in the block table
    keys: range
    new_rows: range = range(0)  # in the tensors that are appended
    empty: bool = False

    @property
    def appended(self) -> range:
        return range(self.keys.stop - len(self.new_rows), self.keys.stop)

    def seen(self, left: int) -> range:
        """Return the keys that are not before every query's window."""
        return self.keys if left == UNBOUNDED else self.keys[max(len(self.keys) - len(self.queries) - left, 0) :]

    def chunks(self, size: int) -> Iterator[Span]:
        """Yield those that have queries and keys. A size of 0 leaves the sequence whole."""
        middle = len(self.keys) - len(self.queries)
        if self.queries and self.keys and not size:
            yield self
        elif self.queries and self.keys:
            for first in range(max(middle, 0) // size * size, len(self.keys), size):
                queries = self.queries[max(first - middle, 0) : first + size - middle]
                yield self._replace(queries=queries, keys=self.keys[first : first + size])


def read_spans(call: Call) -> list[Span]:
    spans = _read_lengths(call) if call.cu_seqlens_k is None else _read_key_offsets(call)
    queries = _read_rows(call, "cu_seqlens_q", call.queries)
    used = zip(_used(call, "seqused_q", queries), _used(call, "seqused_k", [span.keys for span in spans]))
    spans = [span._replace(queries=rows, keys=keys) for span, (rows, keys) in zip(spans, used)]
    if call.block_table is not None:
        for span in spans:
            first = next(span.chunks(call.attention_chunk), span).seen(call.window_left).start
            _check_pages(call, span.slot, range(min(first, span.appended.start), span.keys.stop))
    if call.rotary_cos is not None:
        _check_positions(call, spans)
    return spans


def rotates_each_query(call: Call) -> bool:
    """Say whether each query is rotated by its own position. Otherwise all are rotated by the first one's."""
    return call.causal or call.windowed or call.attention_chunk != 0


def query_positions(call: Call, span: Span) -> int:
    return len(span.queries) if rotates_each_query(call) else min(len(span.queries), 1)


def first_positions(call: Call, spans: list[Span]) -> list[int]:
    return [span.appended.start for span in spans] if call.rotary_seqlens is None else call.rotary_seqlens.tolist()


def as_slice(rows: range) -> slice:
    return slice(rows.start, rows.stop)


def places(call: Call, slot: int, keys: range) -> tuple[Tensor | int, Tensor | slice]:
    """Return the index of these keys in K or V, which are 4-D."""
    if call.block_table is None:
        return slot, as_slice(keys)
    positions, page_size = torch.arange(keys.start, keys.stop, device=call.k.device), max(call.k.shape[1], 1)
    return call.block_table[slot][positions // page_size].long(), positions % page_size


def _read_rows(call: Call, name: str, total: int, what: str = "rows") -> list[range]:
    """Without these offsets, each sequence has all the rows."""
    offsets = getattr(call, name)
    if offsets is None:
        return [range(total)] * call.sequences
    check_offsets(name, offsets, total, what)
    return [range(*pair) for pair in zip(offsets.tolist(), offsets[1:].tolist())]


def _used(call: Call, name: str, rows: list[range]) -> list[range]:
    if getattr(call, name) is None:
        return rows
    counts = getattr(call, name).tolist()
    for index, (count, own) in enumerate(zip(counts, rows)):
        if not 0 <= count <= len(own):
            raise ValueError(f"{name}[{index}] is {count}; it must be 0 to {len(own)}, the rows of its sequence")
    return [own[:count] for count, own in zip(counts, rows)]


def _read_key_offsets(call: Call) -> list[Span]:
    paged = call.block_table is not None
    keys = _read_rows(call, "cu_seqlens_k", 2**31 - 1 if paged else call.capacity, "keys")
    if not paged:
        return [Span(range(0), 0, own) for own in keys]
    for index, own in enumerate(keys):
        if len(own) > call.capacity:
            room = f"{call.names.table} has room for {call.capacity}"
            raise ValueError(f"cu_seqlens_k[{index + 1}] gives a length of {len(own)}; {room}")
    return [Span(range(0), index, range(len(own))) for index, own in enumerate(keys)]


def _read_lengths(call: Call) -> list[Span]:
    count, new_rows = call.sequences, _read_rows(call, "cu_seqlens_k_new", call.appended)
    lengths = [call.capacity] * count if call.cache_seqlens is None else call.cache_seqlens.tolist()
    pads = [0] * count if call.cache_leftpad is None else call.cache_leftpad.tolist()
    slots = list(range(count)) if call.cache_batch_idx is None else call.cache_batch_idx.tolist()
    spans = []
    for index, (length, pad, slot, new) in enumerate(zip(lengths, pads, slots, new_rows)):
        if length == EMPTY_SLOT:
            spans.append(Span(range(0), 0, range(0), empty=True))
            continue
        room = call.capacity - len(new)
        if not 0 <= length <= room:
            after = f" beside {len(new)} new keys" * bool(new)
            raise ValueError(f"cache_seqlens[{index}] is {length}; it must be -1, or 0 to {room}, the room{after}")
        if not 0 <= pad <= length:
            raise ValueError(f"cache_leftpad[{index}] is {pad}; it must be 0 to {length}, where the sequence ends")
        if not 0 <= slot < call.slot_count:
            raise ValueError(f"cache_batch_idx[{index}] is {slot}; the cache has {call.slot_count} slots")
        spans.append(Span(range(0), slot, range(pad, length + len(new)), new))
    return spans


def _check_positions(call: Call, spans: list[Span]) -> None:
    name, positions = "cache_seqlens" if call.rotary_seqlens is None else "rotary_seqlens", call.rotary_cos.shape[0]
    for index, (span, first) in enumerate(zip(spans, first_positions(call, spans))):
        end = first + max(len(span.new_rows), query_positions(call, span))
        if not span.empty and first < 0:
            raise ValueError(f"{name}[{index}] is {first}; it must be 0 or more")
        if not span.empty and end > positions:
            raise ValueError(f"{name}[{index}] is {first}, so rotary_cos needs {end} rows; it has {positions}")


def _check_pages(call: Call, slot: int, keys: range) -> None:
    if keys.stop <= max(keys.start, 0):
        return
    pages, page_size = call.k.shape[:2]
    first = keys.start // page_size
    for index, page in enumerate(call.block_table[slot, first : ceil_div(keys.stop, page_size)].tolist(), first):
        if not 0 <= page < pages:
            raise ValueError(f"{call.names.table}[{slot}, {index}] is {page}; the cache has {pages} pages")
