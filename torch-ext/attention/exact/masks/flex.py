"""Makes a `Mask` from torch's `BlockMask`."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from ...runtime.tiling import ceil_div
from .building import Extent, finish, regrid, side_for, tabulate
from .prepared import ANY_SIZE, Mask

# Whoever has a `BlockMask` has imported this, which would take us a second.
FLEX_MODULE = "torch.nn.attention.flex_attention"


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
    queries, keys = (Extent(length, length, size) for length, size in zip(source.seq_lengths, source.BLOCK_SIZE))
    extents, side = (queries, keys), side_for(source.BLOCK_SIZE)
    shape = ceil_div(queries.most, queries.block), ceil_div(keys.most, keys.block)
    partial = _listed_blocks(f"{name}.kv", source.kv_num_blocks, source.kv_indices, shape)
    full = torch.zeros_like(partial)
    if source.full_kv_num_blocks is not None:
        full = _listed_blocks(f"{name}.full_kv", source.full_kv_num_blocks, source.full_kv_indices, shape)
    listed, most = partial | full, [ANY_SIZE, ANY_SIZE]
    if source.mask_mod is flex_module().noop_mask:
        full = listed
    elif bool(partial.any()):
        # Lists that all sequences or heads share may still come with a `mask_mod` that tells them apart.
        leading = list(listed.shape[:2])
        for dim, is_read in enumerate(_reads_sequence_and_head(source.mask_mod, listed.device)):
            if is_read and leading[dim] == 1:
                leading[dim] = most[dim] = batch[dim] if batch else 1
        listed = listed.expand(*leading, -1, -1)
    full = full.expand_as(listed)

    def rule(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        def for_block(block: Tensor, _: Tensor, row: Tensor, column: Tensor) -> Tensor:
            place = sequence[block, 0, 0], head[block, 0, 0], query[block, row, 0], key[block, 0, column]
            return source.mask_mod(*place)

        seen = flex_module().create_mask(for_block, len(query), 1, side, side, query.device)[:, 0]
        if seen.dtype != torch.bool:
            raise TypeError(f"{name}.mask_mod returns {seen.dtype}; it must return bool")
        if not (queries.block % side or keys.block % side):
            return seen.contiguous()
        block = sequence, head, query // queries.block, key // keys.block
        return full[block] | (listed[block] & seen)

    some, every = regrid(listed, extents, side, True), regrid(full, extents, side, False)
    mask = finish(*tabulate(some, every, side, extents, rule), side, extents)
    assert mask.facts is not None
    return mask._replace(facts=mask.facts._replace(most_sequences=most[0], most_heads=most[1]))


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
