"""Prepares the `BlockMask` of one call. In a compiled graph, an op reads the lists, and the `mask_mod` is traced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..exact.masks import building, flex
from ..exact.masks.prepared import Mask
from ..exact.masks.reuse import prepare_or_reuse
from ..runtime.instances import FIRST_MIXED_ENTRY
from ..runtime.tiling import ceil_div
from ..runtime.torch_private import outside_compiler, traces_unknown_sizes
from .library import define_op

# They follow the places of the mixed blocks, since the compiler would treat sizes of 0 and 1 apart.
_SPARE_PLACES = 2
_prepare_eagerly = outside_compiler(prepare_or_reuse)


def prepare_block_mask(name: str, source: Any, batch: tuple[int, int]) -> Mask:
    """`batch` is the call's sequences and heads."""
    is_traced = torch.compiler.is_compiling() and traces_unknown_sizes()
    return (_prepare_in_graph if is_traced else _prepare_eagerly)(name, source, batch)


def _prepare_in_graph(name: str, source: Any, batch: tuple[int, int]) -> Mask:
    lists, with_rule = flex.lists_of(source), flex.has_rule(source)
    extents, side = flex.extents_of(source.seq_lengths, source.BLOCK_SIZE), building.side_for(source.BLOCK_SIZE)
    shapes = [(1, 1, *x.shape)[-3:-1] for x in lists[::2] if x is not None]
    leading, most = list(torch.broadcast_shapes(*shapes)), building.ANY_BATCH
    if with_rule:
        leading, most = flex.told_apart(source, leading, batch)
    table, places, listed, full, counts = list_blocks_op(
        *lists, leading, list(source.seq_lengths), list(source.BLOCK_SIZE), with_rule, name
    )
    bits = building.constant_bits(side, table.device)
    if with_rule or any(size % side for size in source.BLOCK_SIZE):
        seen = building.spell_out(flex.rule_of(name, source, listed, full), places, side, extents)
        bits = torch.cat([bits, building.packed(seen)])
    return Mask(None, table, bits, building.facts_of(counts.tolist(), side, extents, most))


def _list_blocks(*arguments: Any) -> tuple[Tensor, ...]:
    leading, lengths, block_size, with_rule, name = arguments[4:]
    extents, side = flex.extents_of(lengths, block_size), building.side_for(block_size)
    listed, full = (
        x.expand(*leading, -1, -1).clone(memory_format=torch.contiguous_format)
        for x in flex.read_lists(name, arguments[:4], extents, with_rule)
    )
    some, every = building.regrid(listed, extents, side, True), building.regrid(full, extents, side, False)
    table, places = every.to(torch.int32), (some & ~every).nonzero()
    table[tuple(places.T)] = FIRST_MIXED_ENTRY + torch.arange(len(places), dtype=torch.int32, device=table.device)
    counts = torch.tensor(building.count_blocks(table, side), device="cpu")
    return table, pad(places, (0, 0, 0, _SPARE_PLACES)).contiguous(), listed, full, counts


def _list_blocks_fake(counts: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    leading, lengths, block_size = arguments[3:6]

    def grid(sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
        return counts.new_empty((*leading, *map(ceil_div, lengths, sizes)), dtype=dtype)

    return (
        grid([building.side_for(block_size)] * 2, torch.int32),
        counts.new_empty((torch.library.get_ctx().new_dynamic_size(min=_SPARE_PLACES), 4), dtype=torch.int64),
        grid(block_size, torch.bool),
        grid(block_size, torch.bool),
        torch.empty(building.COUNTS, dtype=torch.int64, device="cpu"),
    )


list_blocks_op = define_op(
    "_list_blocks(Tensor counts, Tensor indices, Tensor? full_counts, Tensor? full_indices, SymInt[] leading, "
    "SymInt[] lengths, int[] block_size, bool with_rule, str name) "
    "-> (Tensor table, Tensor places, Tensor listed, Tensor full, Tensor counts)",
    _list_blocks,
    _list_blocks_fake,
    torch.Tag.cudagraph_unsafe,
)
