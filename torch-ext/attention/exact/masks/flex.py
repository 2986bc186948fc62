"""Makes a `Mask` from torch's `BlockMask`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from ...runtime.tiling import ceil_div
from ...runtime.torch_private import indexing_as_in_flex
from .building import ANY_BATCH, Extent, Rule, finish, regrid, side_for, tabulate
from .prepared import Mask

# Whoever has a `BlockMask` has imported this, which would take us a second.
FLEX_MODULE = "torch.nn.attention.flex_attention"

# The counts and the indices of the partial blocks, and those of the full ones.
Lists = tuple[Tensor, Tensor, Optional[Tensor], Optional[Tensor]]


def flex_module() -> Any:
    return sys.modules[FLEX_MODULE]


def is_block_mask(value: object) -> bool:
    return (
        not isinstance(value, (Tensor, Mask))
        and FLEX_MODULE in sys.modules
        and isinstance(value, flex_module().BlockMask)
    )


def from_block_mask(name: str, source: Any, batch: tuple[int, int] | None = None) -> Mask:
    """`batch` is the call's sequences and heads, if they are known."""
    extents, side = extents_of(source.seq_lengths, source.BLOCK_SIZE), side_for(source.BLOCK_SIZE)
    listed, full = read_lists(name, lists_of(source), extents, has_rule(source))
    most = ANY_BATCH
    if has_rule(source) and bool((listed & ~full).any()):
        leading, most = told_apart(source, listed.shape[:2], batch)
        listed, full = (x.expand(*leading, -1, -1) for x in (listed, full))
    some, every = regrid(listed, extents, side, True), regrid(full, extents, side, False)
    return finish(*tabulate(some, every, side, extents, rule_of(name, source, listed, full)), side, extents, most)


def has_rule(source: Any) -> bool:
    return source.mask_mod is not flex_module().noop_mask


def lists_of(source: Any) -> Lists:
    return source.kv_num_blocks, source.kv_indices, source.full_kv_num_blocks, source.full_kv_indices


def extents_of(lengths: Sequence[int], block_size: Sequence[int]) -> tuple[Extent, Extent]:
    return Extent(lengths[0], lengths[0], block_size[0]), Extent(lengths[1], lengths[1], block_size[1])


def read_lists(name: str, lists: Lists, extents: tuple[Extent, Extent], with_rule: bool) -> tuple[Tensor, Tensor]:
    """Say which blocks are listed, and which of those need no rule. Both have one shape."""
    counts, indices, full_counts, full_indices = lists
    shape = ceil_div(extents[0].most, extents[0].block), ceil_div(extents[1].most, extents[1].block)
    listed = _listed_blocks(f"{name}.kv", counts, indices, shape)
    full = torch.zeros_like(listed)
    if full_counts is not None and full_indices is not None:
        full = _listed_blocks(f"{name}.full_kv", full_counts, full_indices, shape)
    listed = listed | full
    return listed, full.expand_as(listed) if with_rule else listed


def told_apart(source: Any, leading: Sequence[int], batch: tuple[int, int] | None) -> tuple[list[int], tuple[int, int]]:
    """Lists that all sequences or heads share may still come with a `mask_mod` that tells them apart.

    Returns the table's sequences and heads, and the most of each that it fits.
    """
    leading, most = list(leading), list(ANY_BATCH)
    for dim, is_read in enumerate(_reads_sequence_and_head(source.mask_mod, source.kv_indices.device)):
        if is_read and leading[dim] == 1:
            leading[dim] = most[dim] = batch[dim] if batch else 1
    return leading, (most[0], most[1])


def rule_of(name: str, source: Any, listed: Tensor, full: Tensor) -> Rule:
    (rows, columns), side = source.BLOCK_SIZE, side_for(source.BLOCK_SIZE)

    def rule(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        for_block = torch.vmap(torch.vmap(source.mask_mod, (None, None, None, 0)), (None, None, 0, None))
        place = sequence[:, 0, 0], head[:, 0, 0], query[:, :, 0], key[:, 0]
        with indexing_as_in_flex():
            seen: Tensor = torch.vmap(for_block)(*place)
        if seen.dtype != torch.bool:
            raise TypeError(f"{name}.mask_mod returns {seen.dtype}; it must return bool")
        if not (rows % side or columns % side):
            return seen.contiguous()
        block = sequence, head, query // rows, key // columns
        return full[block] | (listed[block] & seen)

    return rule


def _listed_blocks(name: str, counts: Tensor, indices: Tensor, shape: tuple[int, int]) -> Tensor:
    """Return bool (B, H, blocks of queries, blocks of keys)."""
    if indices.dim() > 4 or counts.shape != indices.shape[:-1] or counts.shape[-1] < shape[0]:
        raise ValueError(
            f"{name}_num_blocks and {name}_indices have shapes {tuple(counts.shape)} and {tuple(indices.shape)}; "
            f"they must be (B, H, {shape[0]}) and (B, H, {shape[0]}, width)"
        )
    counts, indices = (x[(None,) * (4 - x.dim())][:, :, : shape[0]] for x in (counts[..., None], indices))
    fewest, most = map(int, counts.aminmax()) if counts.numel() else (0, 0)
    if fewest < 0 or most > indices.shape[3]:
        raise ValueError(
            f"{name}_num_blocks holds {fewest if fewest < 0 else most}; it must be 0 to {indices.shape[3]}"
        )
    indices, is_listed = indices[..., :most].long(), torch.arange(most, device=counts.device) < counts
    bad = indices[is_listed & ((indices < 0) | (indices >= shape[1]))]
    if len(bad):
        raise ValueError(f"{name}_indices holds {int(bad[0])}; a block's index must be 0 to {shape[1] - 1}")
    # Entries past the count go to a spare column.
    blocks = is_listed.new_zeros((*counts.shape[:3], shape[1] + 1))
    return blocks.scatter_(3, indices.masked_fill(~is_listed, shape[1]), True)[..., :-1]


def _reads_sequence_and_head(mask_mod: Any, device: torch.device) -> list[bool]:
    """`vmap` expands a result along the dimensions that it does not depend on."""

    def at_origin(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
        return mask_mod(sequence * 0, head * 0, query, key)

    return [stride != 0 for stride in flex_module().create_mask(at_origin, 2, 2, 1, 1, device).stride()[:2]]
