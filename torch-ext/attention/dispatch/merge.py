"""The ops that join the results of attention over disjoint sets of keys."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._ops import ops
from ..exact.checks import DTYPES
from ..runtime.checks import check_tensor, require_choice
from .library import LIBRARY


def _merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    _check(outs, lses)
    stacked = torch.stack(lses)
    weights, lse = _weigh(stacked)
    shares, absent = (x[..., None] if x.dim() == 2 else x.mT[..., None] for x in (weights, stacked == -math.inf))
    merged = outs[0].masked_fill(absent[0], 0) * shares[0]
    for index in range(1, len(outs)):
        merged = merged + outs[index].masked_fill(absent[index], 0) * shares[index]
    return merged.to(outs[0].dtype).contiguous(), lse


def _combine(outs: Tensor, lses: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if outs.dim() not in (4, 5) or outs.shape[0] == 0:
        raise ValueError(f"out_partial has shape {tuple(outs.shape)}; it must be (N, B, S, H, D), with N at least 1")
    check_tensor("out_partial", outs, (torch.float32,), outs)
    check_tensor("lse_partial", lses, (torch.float32,), outs, outs.shape[:-1])
    require_choice("out_dtype", dtype, DTYPES)
    shares, lse = _weigh(lses)
    merged = (outs.masked_fill((lses == -math.inf)[..., None], 0) * shares[..., None]).sum(0)
    return merged.to(dtype).contiguous(), lse.mT.contiguous()


def _weigh(lses: Tensor) -> tuple[Tensor, Tensor]:
    """Return the share of each of the stacked parts, and the lse of all."""
    row_max = lses.detach().amax(0)
    # A row that no part has seen must give neither a result nor a gradient of NaN.
    unseen = row_max == -math.inf
    weights = (lses - row_max.masked_fill(unseen, 0)).exp()
    row_sum = weights.sum(0).masked_fill(unseen, 1)
    return weights / row_sum, row_max + row_sum.log()


def _check(outs: list[Tensor], lses: list[Tensor]) -> None:
    first = outs[0]
    if not 2 <= first.dim() <= 4:
        raise ValueError(f"outs[0] has shape {tuple(first.shape)}; it must be (B, Sq, H, Dv), (total, H, Dv) or 2-D")
    rows = first.shape[:1] if first.dim() == 2 else (*first.shape[:-3], first.shape[-2], first.shape[-3])
    for index, (out, lse) in enumerate(zip(outs, lses)):
        check_tensor(f"outs[{index}]", out, (first.dtype,) if index else DTYPES, first, first.shape)
        check_tensor(f"lses[{index}]", lse, (torch.float32,), first, rows)


def _define(name: str, arguments: str, body: Callable[..., Any]) -> Any:
    """The op is made of PyTorch's, so it has gradients, and the compiler fuses it with its neighbours."""
    LIBRARY.define(f"{name}({arguments}) -> (Tensor out, Tensor lse)", tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, body, "CompositeImplicitAutograd")
    return getattr(ops, name).default


merge_op = _define("merge_attention_states", "Tensor[] outs, Tensor[] lses", _merge)
combine_op = _define("combine_parts", "Tensor out_partial, Tensor lse_partial, ScalarType out_dtype", _combine)
