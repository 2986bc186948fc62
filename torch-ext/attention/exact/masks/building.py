"""Makes a `Mask` from a tensor or from blocks, in PyTorch. Only the scores of mixed blocks are ever spelled out."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...runtime.instances import CELL, FIRST_MIXED_ENTRY, FULL, HIDDEN, LOW, LOW_VALUE, MASK_DTYPES
from ...runtime.operand import dtype_name
from ...runtime.tiling import ceil_div
from .prepared import ANY_SIZE, WHOLE_SHARE, Facts, Mask
from .reference import to_float32, unexpanded

SCORES_AT_ONCE = 2**23
COUNTS = 5
ANY_BATCH = ANY_SIZE, ANY_SIZE

# Takes n blocks' sequences (n, 1, 1), heads (n, 1, 1), queries (n, side, 1) and keys (n, 1, side). Says which attend.
Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class Extent(NamedTuple):
    """The queries, or the keys, that a mask is for."""

    fewest: int
    most: int  # ANY_SIZE if the mask is broadcast
    block: int = 1

    @staticmethod
    def of_blocks(count: int, block: int) -> Extent:
        return (
            Extent(0, ANY_SIZE, block) if count == 1 else Extent(max((count - 1) * block + 1, 0), count * block, block)
        )

    @property
    def length(self) -> int:
        return 1 if self.most == ANY_SIZE else self.most


def from_tensor(mask: Tensor, side: int = CELL) -> Mask:
    if mask.requires_grad:
        # A learned mask changes with each step.
        return Mask(mask, None, None, None)
    shape = (1,) * (4 - mask.dim()) + tuple(mask.shape)
    extents = Extent.of_blocks(shape[2], 1), Extent.of_blocks(shape[3], 1)
    stored = unexpanded(mask)
    stored = stored if dtype_name(mask.dtype) in MASK_DTYPES else to_float32(stored)
    is_bool = mask.dtype == torch.bool
    seen, untouched = (stored, stored) if is_bool else (~(stored <= LOW_VALUE), stored == 0)
    has_other_values = not is_bool and bool((seen != untouched).any())

    def rule(*place: Tensor) -> Tensor:
        return seen.expand(shape)[place]

    some, every = _pooled(seen, side, True), _pooled(untouched, side, False)
    table, bits = tabulate(some, every, side, extents, None if has_other_values else rule)
    lowest = -math.inf
    highest_low = lowest if is_bool or not stored.numel() else stored.masked_fill(seen, lowest).max().item()
    if highest_low == lowest and not has_other_values:
        return finish(table.expand(*shape[:2], -1, -1), bits, side, extents)
    table.masked_fill_(~some & _pooled(stored != lowest, side, True), LOW)
    prepared = finish(table.expand(*shape[:2], -1, -1), bits, side, extents)
    assert prepared.facts is not None
    word = 0 if highest_low == lowest else ~struct.unpack("i", struct.pack("f", highest_low))[0]
    facts = prepared.facts._replace(highest_low=word, has_other_values=int(has_other_values))
    return prepared._replace(values=stored.clone().expand(shape), facts=facts)


def from_blocks(blocks: Tensor, sizes: tuple[int, int], key_counts: Tensor | None) -> Mask:
    """`blocks` is 4-D. With `key_counts`, it has a block for each of those."""
    queries, keys = (Extent.of_blocks(count, size) for count, size in zip(blocks.shape[2:], sizes))
    side, real, leading = side_for(sizes), None, blocks.shape[:2]
    blocks = unexpanded(blocks).expand(-1, -1, *blocks.shape[2:])
    if key_counts is not None:
        keys = keys._replace(most=len(key_counts) * keys.block)
        real = (torch.arange(keys.block, device=blocks.device) < key_counts[:, None]).flatten()
    extents = queries, keys
    some = regrid(blocks, extents, side, True)

    def rule(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = blocks[sequence, head, query // queries.block, key // keys.block]
        return seen if real is None else seen & real[key]

    if queries.block % side or keys.block % side:
        every = regrid(blocks, extents, side, False)
        every = every if real is None else every & _pooled(real[None, None, None], side, False)
        table, bits = tabulate(some, every, side, extents, rule)
    elif real is None:
        table, bits = some.to(torch.int32), constant_bits(side, blocks.device)
    else:
        # All blocks of a column then share their bits.
        _, columns, bits, _ = from_tensor(real, side)  # type: ignore[assignment]
        table = torch.where(some, columns, HIDDEN)  # type: ignore[arg-type]
    return finish(table.expand(*leading, -1, -1), bits, side, extents)


def side_for(sizes: tuple[int, int]) -> int:
    return CELL if any(size % (2 * CELL) for size in sizes) else 2 * CELL


def regrid(blocks: Tensor, extents: tuple[Extent, Extent], side: int, some: bool) -> Tensor:
    """Say for each block of the table whether some, or else all, of the given blocks that it meets are True."""
    for dim, extent in enumerate(extents, 2):
        if extent.block != side and extent.length > 1:
            starts = torch.arange(0, extent.length, side, device=blocks.device)
            first, last = starts // extent.block, (starts + side - 1).clamp_(max=extent.length - 1) // extent.block
            source, blocks = blocks, blocks.index_select(dim, first)
            for step in range(1, ceil_div(side, extent.block) + 1 if extent.block % side else 0):
                following = source.index_select(dim, torch.minimum(first + step, last))
                blocks = blocks | following if some else blocks & following
    return blocks


def tabulate(
    some: Tensor, every: Tensor, side: int, extents: tuple[Extent, Extent], rule: Rule | None
) -> tuple[Tensor, Tensor]:
    """Return the table and the bits. The rule decides blocks that are seen in part; without it they get no bits."""
    table, parts, mixed = every.to(torch.int32), [constant_bits(side, some.device)], some & ~every
    if rule is None:
        return table.masked_fill_(mixed, FIRST_MIXED_ENTRY), parts[0]
    places = mixed.nonzero()
    for chunk in places.split(SCORES_AT_ONCE // side**2) if len(places) else ():
        seen = spell_out(rule, chunk, side, extents)
        is_full = seen.flatten(1).all(1)
        is_mixed = seen.flatten(1).any(1) & ~is_full
        entries = sum(map(len, parts)) - 1 + is_mixed.cumsum(0, dtype=torch.int32)
        table[tuple(chunk.T)] = torch.where(is_mixed, entries, is_full)
        parts.append(packed(seen[is_mixed]))
    return table, torch.cat(parts)


def spell_out(rule: Rule, places: Tensor, side: int, extents: tuple[Extent, Extent]) -> Tensor:
    """Return bool (n, side, side) for n places in the table."""
    offsets = torch.arange(side, device=places.device)
    sequence, head, row, column = places.T[:, :, None, None].unbind()
    query = (row * side + offsets[:, None]).clamp_(max=extents[0].length - 1)
    return rule(sequence, head, query, (column * side + offsets).clamp_(max=extents[1].length - 1))


def finish(
    table: Tensor, bits: Tensor, side: int, extents: tuple[Extent, Extent], most: tuple[int, int] = ANY_BATCH
) -> Mask:
    return Mask(None, table, bits, facts_of(count_blocks(table, side), side, extents, most))


def facts_of(counts: list[int], side: int, extents: tuple[Extent, Extent], most: tuple[int, int]) -> Facts:
    """`most` is the sequences and the heads that the mask fits."""
    return Facts(int(side > CELL), *most, *extents[0][:2], *extents[1][:2], *counts)


def count_blocks(table: Tensor, side: int) -> list[int]:
    """Return the `Facts` about the blocks that are not hidden."""
    seen, full = unexpanded(table) != HIDDEN, unexpanded(table) == FULL
    tiles, full = (seen, full) if side > CELL else (_pooled(seen, 2, True), _pooled(full, 2, False))
    counts = [0] * COUNTS
    if seen.numel():
        by_column, *by_row = (
            x.sum(dim, dtype=torch.int32) for x, dim in zip((seen, seen, tiles, tiles & ~full), (2, 3, 3, 3))
        )
        counts = torch.stack([by_row[0].max(), by_column.max(), *(x.sum() for x in by_row)]).tolist()
        counts[2:] = (ceil_div(WHOLE_SHARE * count, x.numel()) for count, x in zip(counts[2:], (seen, tiles, tiles)))
    return [_rounded_up(x) for x in counts]


def _rounded_up(count: int) -> int:
    """Keep four significant bits."""
    unit = 1 << max(count.bit_length() - 4, 0)
    return ceil_div(count, unit) * unit


def _pooled(flags: Tensor, side: int, some: bool) -> Tensor:
    """Say whether some, or else all, flags of each square are True."""
    for dim in (3, 2):
        if flags.shape[dim] > 1:
            if missing := -flags.shape[dim] % side:
                flags = pad(flags, (0, 0) * (3 - dim) + (0, missing), value=not some)
            runs = flags.unflatten(dim, (flags.shape[dim] // side, side))
            flags = runs.any(dim + 1) if some else runs.all(dim + 1)
    return flags


def constant_bits(side: int, device: torch.device) -> Tensor:
    bits = torch.zeros(FIRST_MIXED_ENTRY, (side // CELL) ** 2, 2, CELL, CELL // 8, dtype=torch.uint8, device=device)
    bits[FULL] = 255
    return bits


def packed(seen: Tensor) -> Tensor:
    count, across = seen.shape[0], seen.shape[1] // CELL
    cells = seen.reshape(count, across, CELL, across, CELL).transpose(2, 3).flatten(1, 2)
    flags = torch.unflatten(torch.stack([cells, cells.mT], 2), 4, (CELL // 8, 8))
    return (flags * (1 << torch.arange(8, dtype=torch.uint8, device=seen.device))).sum(5, dtype=torch.uint8)
