"""Reading a call's indices on the host, and naming the entry that is bad."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._checks import check_offsets
from .._tiling import ceil_div
from ..exact.problem import UNBOUNDED
from .problem import Call, Problem

EMPTY_SLOT = -1


class Span(NamedTuple):
    """One sequence, the appended keys included."""

    queries: range
    slot: int  # in K and V, or in the block table
    keys: range
    empty: bool

    def seen(self, left: int) -> range:
        """The keys that are not before every query's window."""
        return self.keys if left == UNBOUNDED else self.keys[max(len(self.keys) - len(self.queries) - left, 0) :]


def read_spans(call: Call, problem: Problem) -> list[Span]:
    spans = _read_offsets(call, problem) if problem.varlen else _read_lengths(call, problem)
    if call.block_table is not None:
        for span in spans:
            first = span.seen(call.window_left).start
            _check_pages(
                call, call.block_table, span.slot, range(min(first, span.keys.stop - call.appended), span.keys.stop)
            )
    return spans


def places(call: Call, slot: int, keys: range) -> tuple[Tensor | int, Tensor | slice]:
    """The index of these keys in K or V, which are 4-D."""
    if call.block_table is None:
        return slot, slice(keys.start, keys.stop)
    positions, page_size = torch.arange(keys.start, keys.stop, device=call.k.device), max(call.k.shape[1], 1)
    return call.block_table[slot][positions // page_size].long(), positions % page_size


def _read_offsets(call: Call, problem: Problem) -> list[Span]:
    assert call.cu_seqlens_q is not None
    assert call.cu_seqlens_k is not None
    paged = call.block_table is not None
    check_offsets("cu_seqlens_q", call.cu_seqlens_q, problem.queries)
    check_offsets("cu_seqlens_k", call.cu_seqlens_k, 2**31 - 1 if paged else problem.capacity, "keys")
    queries, keys = (
        [range(*pair) for pair in zip(x, x[1:])] for x in (call.cu_seqlens_q.tolist(), call.cu_seqlens_k.tolist())
    )
    if not paged:
        return [Span(rows, 0, own, False) for rows, own in zip(queries, keys)]
    for index, own in enumerate(keys):
        if len(own) > problem.capacity:
            raise ValueError(
                f"cu_seqlens_k[{index + 1}] gives a length of {len(own)}; block_table has room for {problem.capacity}"
            )
    return [Span(rows, index, range(len(own)), False) for index, (rows, own) in enumerate(zip(queries, keys))]


def _read_lengths(call: Call, problem: Problem) -> list[Span]:
    count, room = problem.sequences, problem.capacity - call.appended
    lengths = [room] * count if call.cache_seqlens is None else call.cache_seqlens.tolist()
    pads = [0] * count if call.cache_leftpad is None else call.cache_leftpad.tolist()
    slots = list(range(count)) if call.cache_batch_idx is None else call.cache_batch_idx.tolist()
    spans = []
    for index, (length, pad, slot) in enumerate(zip(lengths, pads, slots)):
        if length == EMPTY_SLOT:
            spans.append(Span(range(problem.queries), 0, range(0), True))
            continue
        if not 0 <= length <= room:
            after = f" beside {call.appended} new keys" * (call.appended > 0)
            raise ValueError(f"cache_seqlens[{index}] is {length}; it must be -1, or 0 to {room}, the room{after}")
        if not 0 <= pad <= length:
            raise ValueError(f"cache_leftpad[{index}] is {pad}; it must be 0 to {length}, where the sequence ends")
        if call.cache_batch_idx is not None and not 0 <= slot < call.k.shape[0]:
            raise ValueError(f"cache_batch_idx[{index}] is {slot}; the cache has {call.k.shape[0]} slots")
        spans.append(Span(range(problem.queries), slot, range(pad, length + call.appended), False))
    return spans


def _check_pages(call: Call, table: Tensor, slot: int, keys: range) -> None:
    if keys.stop <= max(keys.start, 0):
        return
    pages, page_size = call.k.shape[:2]
    first = keys.start // page_size
    for index, page in enumerate(table[slot, first : ceil_div(keys.stop, page_size)].tolist(), first):
        if not 0 <= page < pages:
            raise ValueError(f"block_table[{slot}, {index}] is {page}; the cache has {pages} pages")
