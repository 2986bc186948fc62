"""Reading a call's indices on the host, and naming the entry that is bad."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.checks import check_offsets
from ...runtime.tiling import ceil_div
from ..call import UNBOUNDED, Call

EMPTY_SLOT = -1


class Span(NamedTuple):
    """Locates one sequence, the appended keys included."""

    queries: range
    slot: int  # in K and V, or in the block table
    keys: range
    empty: bool

    def seen(self, left: int) -> range:
        """Return the keys that are not before every query's window."""
        return self.keys if left == UNBOUNDED else self.keys[max(len(self.keys) - len(self.queries) - left, 0) :]


def read_spans(call: Call) -> list[Span]:
    spans = _read_offsets(call) if call.varlen else _read_lengths(call)
    if call.block_table is not None:
        for span in spans:
            first = span.seen(call.window_left).start
            _check_pages(
                call, call.block_table, span.slot, range(min(first, span.keys.stop - call.appended), span.keys.stop)
            )
    if call.rotary_cos is not None:
        _check_positions(call, spans)
    return spans


def rotates_each_query(call: Call) -> bool:
    """Say whether each query is rotated by its own position. Otherwise all are rotated by the first one's."""
    return call.causal or call.windowed


def query_positions(call: Call) -> int:
    return call.queries if rotates_each_query(call) else min(call.queries, 1)


def places(call: Call, slot: int, keys: range) -> tuple[Tensor | int, Tensor | slice]:
    """Return the index of these keys in K or V, which are 4-D."""
    if call.block_table is None:
        return slot, slice(keys.start, keys.stop)
    positions, page_size = torch.arange(keys.start, keys.stop, device=call.k.device), max(call.k.shape[1], 1)
    return call.block_table[slot][positions // page_size].long(), positions % page_size


def _read_offsets(call: Call) -> list[Span]:
    paged = call.block_table is not None
    check_offsets("cu_seqlens_q", call.cu_seqlens_q, call.queries)
    check_offsets("cu_seqlens_k", call.cu_seqlens_k, 2**31 - 1 if paged else call.capacity, "keys")
    queries, keys = (
        [range(*pair) for pair in zip(x, x[1:])] for x in (call.cu_seqlens_q.tolist(), call.cu_seqlens_k.tolist())
    )
    if not paged:
        return [Span(rows, 0, own, False) for rows, own in zip(queries, keys)]
    for index, own in enumerate(keys):
        if len(own) > call.capacity:
            raise ValueError(
                f"cu_seqlens_k[{index + 1}] gives a length of {len(own)}; block_table has room for {call.capacity}"
            )
    return [Span(rows, index, range(len(own)), False) for index, (rows, own) in enumerate(zip(queries, keys))]


def _read_lengths(call: Call) -> list[Span]:
    count, room = call.sequences, call.capacity - call.appended
    lengths = [room] * count if call.cache_seqlens is None else call.cache_seqlens.tolist()
    pads = [0] * count if call.cache_leftpad is None else call.cache_leftpad.tolist()
    slots = list(range(count)) if call.cache_batch_idx is None else call.cache_batch_idx.tolist()
    spans = []
    for index, (length, pad, slot) in enumerate(zip(lengths, pads, slots)):
        if length == EMPTY_SLOT:
            spans.append(Span(range(call.queries), 0, range(0), True))
            continue
        if not 0 <= length <= room:
            after = f" beside {call.appended} new keys" * (call.appended > 0)
            raise ValueError(f"cache_seqlens[{index}] is {length}; it must be -1, or 0 to {room}, the room{after}")
        if not 0 <= pad <= length:
            raise ValueError(f"cache_leftpad[{index}] is {pad}; it must be 0 to {length}, where the sequence ends")
        if call.cache_batch_idx is not None and not 0 <= slot < call.k.shape[0]:
            raise ValueError(f"cache_batch_idx[{index}] is {slot}; the cache has {call.k.shape[0]} slots")
        spans.append(Span(range(call.queries), slot, range(pad, length + call.appended), False))
    return spans


def _check_positions(call: Call, spans: list[Span]) -> None:
    reach = max(call.appended, query_positions(call))
    for index, span in enumerate(spans):
        length, positions = span.keys.stop - call.appended, call.rotary_cos.shape[0]
        if not span.empty and length + reach > positions:
            raise ValueError(
                f"cache_seqlens[{index}] is {length}, so rotary_cos needs {length + reach} rows; it has {positions}"
            )


def _check_pages(call: Call, table: Tensor, slot: int, keys: range) -> None:
    if keys.stop <= max(keys.start, 0):
        return
    pages, page_size = call.k.shape[:2]
    first = keys.start // page_size
    for index, page in enumerate(table[slot, first : ceil_div(keys.stop, page_size)].tolist(), first):
        if not 0 <= page < pages:
            raise ValueError(f"block_table[{slot}, {index}] is {page}; the cache has {pages} pages")
