"""The op that joins the results of attention over disjoint sets of keys."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._ops import ops
from ..exact.checks import DTYPES
from ..runtime.checks import check_tensor
from .library import LIBRARY


def _merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    _check(outs, lses)
    stacked = torch.stack(lses)
    row_max = stacked.detach().amax(0)
    # A row that no part has seen must give neither a result nor a gradient of NaN.
    unseen = row_max == -math.inf
    weights = (stacked - row_max.masked_fill(unseen, 0)).exp()
    row_sum = weights.sum(0).masked_fill(unseen, 1)
    shares, absent = (
        x[..., None] if x.dim() == 2 else x.mT[..., None] for x in (weights / row_sum, stacked == -math.inf)
    )
    merged = outs[0].masked_fill(absent[0], 0) * shares[0]
    for index in range(1, len(outs)):
        merged = merged + outs[index].masked_fill(absent[index], 0) * shares[index]
    return merged.to(outs[0].dtype).contiguous(), row_max + row_sum.log()


def _check(outs: list[Tensor], lses: list[Tensor]) -> None:
    first = outs[0]
    if not 2 <= first.dim() <= 4:
        raise ValueError(f"outs[0] has shape {tuple(first.shape)}; it must be (B, Sq, H, Dv), (total, H, Dv) or 2-D")
    rows = first.shape[:1] if first.dim() == 2 else (*first.shape[:-3], first.shape[-2], first.shape[-3])
    for index, (out, lse) in enumerate(zip(outs, lses)):
        check_tensor(f"outs[{index}]", out, (first.dtype,) if index else DTYPES, first, first.shape)
        check_tensor(f"lses[{index}]", lse, (torch.float32,), first, rows)


# Made of PyTorch's ops, so it has gradients, and the compiler fuses it with its neighbours.
LIBRARY.define(
    "merge_attention_states(Tensor[] outs, Tensor[] lses) -> (Tensor out, Tensor lse)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
LIBRARY.impl("merge_attention_states", _merge, "CompositeImplicitAutograd")
merge_op = ops.merge_attention_states.default
