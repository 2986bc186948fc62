"""Reading masks in PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from ...runtime.checks import FLOAT32
from ...runtime.instances import CELL, HIDDEN
from ..call import Call


def unexpanded(mask: Tensor) -> Tensor:
    """Return a 4-D view that has each expanded dimension only once."""
    mask = mask[(None,) * (4 - mask.dim())]
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]


def to_float32(mask: Tensor) -> Tensor:
    """A finite value stays finite."""
    if mask.dtype != torch.float64:
        return mask.float()
    return torch.where(mask.isinf(), mask, mask.clamp(FLOAT32.min, FLOAT32.max)).float()


def part_of(mask: Tensor, rows: slice, keys: slice) -> Tensor:
    """Return a 4-D view of a mask tensor for these rows and keys."""
    mask = mask[(None,) * (4 - mask.dim())]
    return mask[:, :, rows if mask.shape[2] != 1 else slice(None), keys if mask.shape[3] != 1 else slice(None)]


def read_part(call: Call, rows: slice, keys: slice) -> Tensor:
    """Return what the call's mask, prepared or not, says of these rows and keys."""
    if call.mask is not None:
        return part_of(call.mask, rows, keys)
    table, bits, side = call.mask_table, call.mask_bits, call.mask_facts.side
    query, key = (torch.arange(x.start, x.stop, device=table.device) for x in (rows, keys))
    query = query[:, None]
    entry = table[:, :, (query // side).clamp(max=table.shape[2] - 1), (key // side).clamp(max=table.shape[3] - 1)]
    cell = 2 * (query % side // CELL) + key % side // CELL
    byte: Tensor = bits[entry, cell, 0, query % CELL, key % CELL // 8]
    return (byte >> (key % 8).to(byte.dtype)) & 1 != 0


def key_runs(call: Call, rows: slice, start: int, end: int, longest: int) -> list[slice]:
    """Cut the keys into runs. On the CPU, where looking costs no wait, a prepared mask's hidden blocks are left out."""
    table, spans = call.mask_table, [[start, end]]
    if table is not None and table.is_cpu and table.shape[3] > 1:
        side, spans = call.mask_facts.side, []
        own = part_of(table, slice(rows.start // side, (rows.stop - 1) // side + 1), slice(None))
        for block in (own != HIDDEN).flatten(0, 2).any(0).nonzero().flatten().tolist():
            if spans and spans[-1][1] == block * side:
                spans[-1][1] += side
            else:
                spans.append([block * side, (block + 1) * side])
    spans = [[max(first, start), min(last, end)] for first, last in spans]
    return [slice(key, min(key + longest, last)) for first, last in spans for key in range(first, last, longest)]
