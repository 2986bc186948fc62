"""The op behind `select_blocks`."""

from __future__ import annotations

import torch

from ..exact.masks.selection import select, selection_shape
from .library import define_op

select_blocks_op = define_op(
    "select_blocks(Tensor Q, Tensor K, SymInt[] block_size, float? keep, float? mass) -> Tensor",
    select,
    lambda q, *others: q.new_empty(selection_shape(q, *others), dtype=torch.bool),
)
