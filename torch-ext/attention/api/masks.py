"""The public functions for masks and blocks."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from ..dispatch.block_mask import prepare_block_mask
from ..dispatch.selection import select_blocks_op
from ..dispatch.subclasses import is_causal_bias, is_lower_right, refuse_symbolic_mask
from ..exact.masks.building import from_blocks, from_tensor
from ..exact.masks.flex import from_block_mask, is_block_mask
from ..exact.masks.prepared import Mask
from ..runtime.checks import check_tensor
from ..runtime.operand import dtype_name
from ..runtime.torch_private import outside_compiler
from .arguments import fx_node, integer_pair, optional_number, require_integer, require_tensor


@outside_compiler
def prepare_mask(
    mask: Any, *, block_size: int | tuple[int, int] | None = None, key_counts: Tensor | None = None
) -> Mask:
    """Read a mask once, for any number of calls and their backward passes. This waits for the GPU.

    Args:
        mask: a mask tensor as `attention` takes it, or torch's `BlockMask`. With `block_size`, it is a bool tensor that
            broadcasts to (B, Hq, blocks of queries, blocks of keys).
        block_size: (queries, keys), or one number for both. Multiples of 64 are the fastest.
        key_counts: (blocks of keys,) in int32. Only the first so many keys of each block are attended.

    Returns:
        A `Mask`, which goes wherever a mask tensor does. Later changes to the arguments do not reach it, unless the
        mask requires gradients.
    """
    if block_size is None and key_counts is not None:
        raise ValueError("key_counts is set, but block_size is not; it counts the keys of blocks")
    if isinstance(mask, Mask) or is_block_mask(mask):
        if block_size is not None:
            raise ValueError(f"block_size is set, but a {type(mask).__name__} has its own; pass None")
        return mask if isinstance(mask, Mask) else from_block_mask("mask", mask)
    if is_causal_bias(mask):
        advice = "causal=True" if is_lower_right(mask) else "it to the function itself"
        raise TypeError(f"mask is a CausalBias, which needs no preparing; pass {advice}")
    refuse_symbolic_mask("mask", require_tensor("mask", mask))
    if mask.dim() > 4:
        raise ValueError(f"mask has shape {tuple(mask.shape)}; it must have at most 4 dimensions")
    if block_size is not None:
        return _prepare_blocks(mask[(None,) * (4 - mask.dim())], _block_sizes(block_size), key_counts)
    if mask.dtype != torch.bool and not mask.dtype.is_floating_point:
        raise TypeError(f"mask is {dtype_name(mask.dtype)}; it must be bool or floating")
    return from_tensor(mask)


def select_blocks(
    Q: Tensor, K: Tensor, block_size: int | tuple[int, int], *, keep: float | None = None, mass: float | None = None
) -> Tensor:
    """Score each block by the product of its mean query and its mean key, and keep the best in each row of blocks.

    Args:
        Q: (B, Sq, Hq, D) in float16, bfloat16 or float32.
        K: (B, Sk, Hkv, D), where Hkv divides Hq.
        block_size: (queries, keys), or one number for both.
        keep: the share of each row's blocks to keep, rounded up.
        mass: instead, keep the fewest blocks whose softmax, at the scale 1/sqrt(D), sums to this.

    Returns:
        (B, Hq, blocks of queries, blocks of keys) in bool, for `prepare_mask`.
    """
    if isinstance(Q, Proxy):
        return fx_node(select_blocks, locals())
    q, k = require_tensor("Q", Q).detach(), require_tensor("K", K).detach()
    return select_blocks_op(
        q, k, _block_sizes(block_size), optional_number("keep", keep), optional_number("mass", mass)
    )


def is_prepared(mask: object) -> bool:
    """Say whether it is a `Mask`, or a `BlockMask`, from which `mask_fields` makes one."""
    return isinstance(mask, Mask) or is_block_mask(mask)


def mask_fields(name: str, mask: Any, sequences: int, heads: int) -> tuple[Any, dict[str, Any]]:
    """Return a `Call`'s mask tensor, and its fields for a prepared mask."""
    if is_block_mask(mask):
        mask = prepare_block_mask(name, mask, (sequences, heads))
    if not isinstance(mask, Mask):
        return mask, {}
    return mask.values, {"mask_table": mask.table, "mask_bits": mask.bits, "mask_facts": mask.facts}


def _block_sizes(block_size: Any) -> tuple[int, int]:
    if not isinstance(block_size, (numbers.Number, torch.SymInt)) and getattr(block_size, "ndim", 1) > 0:
        sizes = integer_pair("block_size", block_size, "(queries, keys)")
    else:
        sizes = (require_integer("block_size", block_size),) * 2
    if sizes[0] < 1 or sizes[1] < 1:
        raise ValueError(f"block_size is {sizes}; both sizes must be positive")
    return sizes


def _prepare_blocks(blocks: Tensor, sizes: tuple[int, int], key_counts: Tensor | None) -> Mask:
    check_tensor("mask", blocks, (torch.bool,), blocks)
    if key_counts is not None:
        check_tensor("key_counts", require_tensor("key_counts", key_counts), (torch.int32, torch.int64), blocks)
        if key_counts.dim() != 1 or blocks.shape[3] not in (1, len(key_counts)):
            raise ValueError(f"key_counts has shape {tuple(key_counts.shape)}; it must be ({blocks.shape[3]},)")
        bad = key_counts[(key_counts < 0) | (key_counts > sizes[1])]
        if len(bad):
            raise ValueError(f"key_counts holds {int(bad[0])}; a count must be 0 to {sizes[1]}")
        blocks = blocks.expand(-1, -1, -1, len(key_counts))
    return from_blocks(blocks, sizes, key_counts)
