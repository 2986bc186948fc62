"""A padded or packed batch as the offsets of a varlen call, over its rows laid end to end. No token is moved.

Keys that are padding become sequences without queries. Queries after a row's last key stay in its sequence, which is
aligned top-left, so that they see what they do in eager attention: some models use those outputs.
"""

from __future__ import annotations

from typing import NamedTuple, Optional

import torch
from torch import Tensor

from ...dispatch.library import define_op

# In place of a count of sequences.
WHOLE_ROWS, NEEDS_MASK = 0, -1

Rows = Optional[list[tuple[int, int]]]  # where each row's keys start and stop; None if some row has a gap


class Sequences(NamedTuple):
    """The shapes follow from the batch's alone, so that a compiled graph serves any lengths."""

    offsets: Tensor  # int32 (2, room): those of the queries and those of the keys, and then unused entries
    summary: Tensor  # on the CPU: the count, and the most queries and keys of a sequence

    def are_whole_rows(self) -> bool:
        return int(self.summary[0]) == WHOLE_ROWS

    def need_the_mask(self) -> bool:
        return int(self.summary[0]) == NEEDS_MASK


def measure_rows(kept: Tensor) -> tuple[Tensor, Tensor, Rows]:
    """The starts and the stops on the device, and on the host. This waits for the GPU."""
    ends = kept * torch.arange(1, kept.shape[1] + 1, device=kept.device, dtype=torch.int32)
    stops = ends.amax(1)
    starts = stops - kept.sum(1, dtype=torch.int32)
    listed, stopped, firsts = torch.stack([starts, stops, kept.view(torch.uint8).argmax(1)]).tolist()
    return starts, stops, list(zip(listed, stopped)) if listed == firsts else None


def lay_out(
    kept: Tensor | None, ids: Tensor | None, rows: Rows, queries: int, positional: bool, sees_ahead: bool
) -> Sequences:
    """`rows` are those of `kept`."""
    known = _known(kept, ids)
    batch, keys = known.shape
    rows = [(0, keys)] * batch if kept is None else rows
    cuts: list[list[int]] = [[] for _ in range(batch)]
    for row, before in [] if ids is None else (ids[:, 1:] != ids[:, :-1]).nonzero().tolist():
        cuts[row].append(before + 1)

    offsets, summary = torch.zeros(2, _room(kept, ids), dtype=torch.int32, device="cpu"), [WHOLE_ROWS, 0, 0]
    # Padding before the first key would look ahead to some keys, but has none in its sequence.
    if rows is None or (sees_ahead and any(start for start, _ in rows)):
        summary[0] = NEEDS_MASK
    elif any(cuts) or any(row != (0, keys) for row in rows):
        used = torch.tensor(_boundaries(rows, cuts, queries, keys, positional), dtype=torch.int32, device="cpu").T
        offsets[:, : used.shape[1]] = used
        summary = [used.shape[1] - 1, *used.diff().amax(1).tolist()]
    return Sequences(offsets.to(known.device), torch.tensor(summary, device="cpu"))


def _boundaries(
    rows: list[tuple[int, int]], cuts: list[list[int]], queries: int, keys: int, positional: bool
) -> list[tuple[int, int]]:
    """The first query and the first key of each sequence, and then the totals."""
    found = [(0, 0)]
    for row, ((start, stop), own_cuts) in enumerate(zip(rows, cuts)):
        inner = [(cut, min(cut, stop)) for cut in own_cuts if cut > start]
        for query, key in [(0, start), (start * positional, start), *inner, (queries, stop)]:
            boundary = (row * queries + query, row * keys + key)
            if boundary != found[-1]:
                found.append(boundary)
    return found


def _known(kept: Tensor | None, ids: Tensor | None) -> Tensor:
    known = kept if ids is None else ids
    if known is None:
        raise ValueError("kept and sequence_ids are both None; at least one must be given")
    return known


def _room(kept: Tensor | None, ids: Tensor | None) -> int:
    batch, keys = _known(kept, ids).shape
    return 1 + batch * (3 if ids is None else 3 + keys)


def _find(kept: Tensor | None, ids: Tensor | None, queries: int, positional: bool, sees_ahead: bool) -> Sequences:
    return lay_out(kept, ids, None if kept is None else measure_rows(kept)[2], queries, positional, sees_ahead)


def _find_fake(kept: Tensor | None, ids: Tensor | None, *_: object) -> tuple[Tensor, Tensor]:
    return _known(kept, ids).new_empty((2, _room(kept, ids)), dtype=torch.int32), torch.empty(
        3, dtype=torch.int64, device="cpu"
    )


find_sequences_op = define_op(
    "_find_sequences(Tensor? kept, Tensor? sequence_ids, SymInt queries, bool positional, bool sees_ahead) "
    "-> (Tensor offsets, Tensor summary)",
    _find,
    _find_fake,
    torch.Tag.cudagraph_unsafe,
)
