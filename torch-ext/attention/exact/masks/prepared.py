"""A mask that has been read once. cute_kernels/masks/ says how the kernels use it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.checks import check_tensor
from ...runtime.instances import CELL, FIRST_MIXED_ENTRY
from ...runtime.operand import Array
from ...runtime.tiling import ceil_div

ANY_SIZE = 2**62
WHOLE_SHARE = 2**20


class Facts(NamedTuple):
    """What the host knows of a prepared mask."""

    block_shift: int  # 1 if the table's blocks are 128 x 128, and 0 if they are single cells
    # The sizes that it fits, beyond what the table's shape says.
    most_sequences: int
    most_heads: int
    fewest_queries: int
    most_queries: int
    fewest_keys: int
    most_keys: int
    # These five are rounded up, so that masks which are much alike share their programs.
    widest_row: int  # in blocks that are not hidden
    widest_column: int
    cell_share: int  # of the cells that are not hidden, in WHOLE_SHARE
    tile_share: int  # the same for tiles of 128 x 128
    mixed_share: int  # of all such tiles, those that are seen in part
    # These two are words of cute_kernels/masks/summary.py.
    highest_low: int = 0
    has_other_values: int = 0

    @property
    def side(self) -> int:
        return CELL * (1 + self.block_shift)

    def share(self, tile_rows: int) -> float:
        """Estimate the share of a kernel's tiles that it visits."""
        return (self.cell_share if tile_rows <= CELL else self.tile_share) / WHOLE_SHARE


class Mask(NamedTuple):
    """What `prepare_mask` returns. Its fields are not part of the interface, and it is not meant to be stored."""

    values: Tensor | None  # of a floating mask that bits cannot stand for
    table: Tensor | None  # int32 (B, H, blocks of queries, blocks of keys); None if the values are read at each call
    bits: Tensor | None  # uint8 (entries, cells of a block, by queries and by keys, 64, 8)
    facts: Facts | None

    @property
    def device(self) -> torch.device:
        return next(x for x in (self.table, self.values) if x is not None).device

    def to(self, device: Any) -> Mask:
        """Return the same mask on another device."""
        values, table, bits = (None if x is None else x.to(device=device) for x in self[:3])
        return Mask(values, table, bits, self.facts)

    def __repr__(self) -> str:
        visible = f", {self.facts.share(CELL):.0%} of its blocks visible" if self.facts else ""
        return f"Mask(on {self.device}{visible})"


def check_prepared(name: str, table: Array, bits: Array, facts: Any, beside: Array, scores: tuple[int, ...]) -> None:
    """`scores` is (B, Hq, Sq, Sk). Sizes may be symbolic."""
    if table is None or bits is None or facts is None:
        raise ValueError("mask_table, mask_bits and mask_facts go together; pass those of a prepared mask")
    if table.device != beside.device:
        raise ValueError(f"{name} was prepared on {table.device}; it must be on {beside.device}, like the tensors")
    check_tensor("mask_table", table, (torch.int32,), beside)
    check_tensor("mask_bits", bits, (torch.uint8,), beside)
    cells = (1 + facts.block_shift) ** 2
    fits = len(table.shape) == 4 and tuple(bits.shape[1:]) == (cells, 2, CELL, CELL // 8) and cells in (1, 4)
    if not fits or bits.shape[0] < FIRST_MIXED_ENTRY:
        raise ValueError("mask_table and mask_bits are not those of a prepared mask")

    for what, size, own, most in zip(("sequences", "heads"), scores, table.shape, facts[1:3]):
        if (own != 1 and own != size) or size > most:
            raise ValueError(f"{name} was prepared for {own} {what}; there are {size}")
    for what, size, own, (fewest, most) in zip(
        ("queries", "keys"), scores[2:], table.shape[2:], (facts[3:5], facts[5:7])
    ):
        if size < fewest or size > most or (own != 1 and own < ceil_div(size, facts.side)):
            wanted = f"{most}" if fewest == most else f"{fewest} to {most}"
            raise ValueError(f"{name} was prepared for {wanted} {what}; there are {size}")
