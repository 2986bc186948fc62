"""Which keys each query of a forward pass sees, in the form that costs the kernels least."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...exact.call import UNBOUNDED
from .sequences import Sequences, find_sequences_op, lay_out, measure_rows

NO_WINDOW = (UNBOUNDED, UNBOUNDED)


class Pattern(NamedTuple):
    """A query sees the keys that all of the first six fields allow. The last two say the same to faster kernels."""

    keys: int  # The tensors may have more, in a cache that is not full.
    causal: bool = False  # aligned to the last key, like the window
    window: tuple[int, int] = NO_WINDOW
    kept: Tensor | None = None  # bool (B, keys), False for padding
    sequence_ids: Tensor | None = None  # (B, S), rising along each row; a query sees only keys with its own
    dense: Tensor | None = None  # 4-D, bool or added to the scores
    spans: tuple[Tensor | None, Tensor] | None = None  # int32 (B,): where each row's keys start and stop
    sequences: Sequences | None = None

    @property
    def positional(self) -> bool:
        """Whether a query's place decides what it sees."""
        return self.causal or self.window != NO_WINDOW

    def to(self, device: torch.device) -> Pattern:
        kept, ids, dense = (_moved(x, device) for x in (self.kept, self.sequence_ids, self.dense))
        spans = None if self.spans is None else (_moved(self.spans[0], device), self.spans[1].to(device))
        sequences = (
            None if self.sequences is None else Sequences(self.sequences.offsets.to(device), self.sequences.summary)
        )
        return Pattern(self.keys, self.causal, self.window, kept, ids, dense, spans, sequences)

    def mask(self) -> Tensor | None:
        """Make one tensor of `kept`, `sequence_ids` and `dense`."""
        mask, ids = self.dense, self.sequence_ids
        if self.kept is not None:
            mask = restrict(mask, self.kept[:, None, None])
        return mask if ids is None else restrict(mask, ids[:, None, :, None] == ids[:, None, None])


def _moved(tensor: Tensor | None, device: torch.device) -> Tensor | None:
    return None if tensor is None else tensor.to(device)


def restrict(mask: Tensor | None, allowed: Tensor) -> Tensor:
    if mask is None:
        return allowed
    return mask & allowed if mask.dtype == torch.bool else torch.where(allowed, mask, -torch.inf)


def can_read(tensor: Tensor) -> bool:
    """Whether the host may look at values now, which it may not while a graph is traced or captured."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
    if is_traced or type(tensor) is not Tensor or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def with_lengths(pattern: Pattern, queries: int, stable: bool = False) -> Pattern:
    """Add the spans or the sequences. With `stable`, a later decode step gets the same fields, for a compiled model."""
    kept, ids = pattern.kept, pattern.sequence_ids
    known = kept if ids is None else ids
    if known is None:
        return pattern
    if can_read(known):
        return _read_lengths(pattern, queries, stable)
    # A compiled graph can wait for the lengths when it runs. For padding alone, that pays only in a backward pass.
    pays = kept is None or (ids is None and torch.is_grad_enabled())
    return _with_sequences_to_come(pattern, queries) if pays else pattern


def cut_at_restarts(pattern: Pattern, position_ids: Tensor) -> Pattern:
    """Separate packed sequences, if there is no padding. transformers does so only without a cache and a mask."""
    kept, queries = pattern.kept, position_ids.shape[1]
    if can_read(position_ids) and (kept is not None or bool(position_ids.diff().gt(0).all())):
        return pattern
    restarts = position_ids == position_ids.amin(1, keepdim=True)
    if kept is None:
        return with_lengths(pattern._replace(sequence_ids=restarts.cumsum(1)), queries)
    return _with_sequences_to_come(pattern._replace(sequence_ids=(restarts & kept.all()).cumsum(1)), queries)


def _with_sequences_to_come(pattern: Pattern, queries: int) -> Pattern:
    """Not for a batch that may have both padding and several sequences in a row."""
    if not (torch.compiler.is_dynamo_compiling() and _has_sequences(pattern, queries)):
        return pattern
    found = find_sequences_op(pattern.kept, pattern.sequence_ids, queries, pattern.positional, _sees_ahead(pattern))
    return pattern._replace(sequences=Sequences(*found))


def _read_lengths(pattern: Pattern, queries: int, stable: bool) -> Pattern:
    kept, ids, rows = pattern.kept, pattern.sequence_ids, None
    if kept is not None:
        if not stable and bool(kept.all()):
            return with_lengths(pattern._replace(kept=None), queries)
        starts, stops, rows = measure_rows(kept)
        if rows is None:
            return pattern
        aligned = not pattern.positional or all(stop == pattern.keys for _, stop in rows)
        if ids is None and aligned and not (torch.is_grad_enabled() and _has_sequences(pattern, queries)):
            return pattern._replace(spans=(starts, stops))
    if not _has_sequences(pattern, queries):
        return pattern
    sequences = lay_out(kept, ids, rows, queries, pattern.positional, _sees_ahead(pattern))
    if sequences.are_whole_rows():
        return pattern._replace(kept=None, sequence_ids=None)
    return pattern if sequences.need_the_mask() else pattern._replace(sequences=sequences)


def _has_sequences(pattern: Pattern, queries: int) -> bool:
    """They align each first query with the first key, which an earlier part of the cache would spoil."""
    return queries > 1 and (queries == pattern.keys or not pattern.positional)


def _sees_ahead(pattern: Pattern) -> bool:
    return pattern.positional and not pattern.causal
