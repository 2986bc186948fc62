"""Joining the results of attention over disjoint sets of keys."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._arguments import require_tensor
from .._checks import check_tensor
from .._library import LIBRARY, autocast_inputs
from .._ops import ops
from .problem import DTYPES


def merge_attention_states(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The result over all keys, from results over disjoint sets of them. Give sinks to one part only.

    Args:
        outs: each (B, Sq, H, Dv); or (total, H, Dv) from a varlen call, or (Sq, Dv).
        lses: natural logs in float32: each (B, H, Sq), (H, total) or (Sq,).

    Returns:
        (output, lse), like one of the parts. A part whose lse is -inf adds nothing, whatever its output holds.
    """
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, (list, tuple, Tensor)):
            raise TypeError(f"{name} is a {type(parts).__name__}; it must be a list or tuple of tensors")
        for index, part in enumerate(parts):
            require_tensor(f"{name}[{index}]", part)
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(f"outs has {len(outs)} parts and lses {len(lses)}; they must have as many, and at least one")
    out, lse = ops.merge_attention_states.default(list(autocast_inputs(*outs)), list(lses))
    return out, lse


def _merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    _check(outs, lses)
    stacked = torch.stack(lses)
    top = stacked.detach().amax(0)
    # A row that no part has seen must give neither a result nor a gradient of NaN.
    unseen = top == -math.inf
    weights = (stacked - top.masked_fill(unseen, 0)).exp()
    total = weights.sum(0).masked_fill(unseen, 1)
    shares, absent = (
        x[..., None] if x.dim() == 2 else x.mT[..., None] for x in (weights / total, stacked == -math.inf)
    )
    merged = outs[0].masked_fill(absent[0], 0) * shares[0]
    for index in range(1, len(outs)):
        merged = merged + outs[index].masked_fill(absent[index], 0) * shares[index]
    return merged.to(outs[0].dtype).contiguous(), top + total.log()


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
