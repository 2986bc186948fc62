"""Which masks the quantized kernels take. They apply a mask's bits, and never its values."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..exact.call import Call
from ..exact.masks.plan import MaskReading, measuring_pays, stored_shape
from ..exact.masks.reference import read_part, unexpanded
from ..runtime.instances import ANCHOR_VALUE, LOW_VALUE, VANISHING
from ..runtime.program import Arguments, Program

# The rows of a tile, in both kernels.
MASKED_ROWS = 128
# The host cannot see how much of a batch is padding.
UNPADDED_SHARE = 0.75
_SHARED_FIELDS = ("table", "block_shift", "bits", "stored_cell_bytes", "last_entry", "queries", "keys")


def may_quantize(call: Call) -> bool:
    """A mask tensor that is not padding may be a bias, or leave so few tiles that the passes over K and V cost more."""
    if call.mask_facts is not None:
        return not call.mask_facts.has_other_values
    return call.mask is None or stored_shape(call.mask)[2] == 1


def visited_share(call: Call, tile_rows: int) -> float:
    return call.visited_share(tile_rows) if call.mask_facts else UNPADDED_SHARE


def slowdown(call: Call) -> float:
    """A mixed tile takes the quantized kernels about twice as long as a full one."""
    facts = call.mask_facts
    return 1 + facts.mixed_share / facts.tile_share if facts and facts.tile_share else 1


def mask_arguments(program: Program, call: Call, mask: MaskReading, tile_keys: int) -> Arguments:
    """Add the launch that lists the tiles, and return the `Mask` of csrc/sage/mask.cuh."""
    needs_values = program.scratch((1,), torch.int32) if call.has_mask_values else None
    lists = mask.list_tiles(MASKED_ROWS, tile_keys, needs_values=needs_values)
    return {**{name: mask.arguments[name] for name in _SHARED_FIELDS}, "lists": lists, "needs_values": needs_values}


def seen_keys(call: Call, rows: slice, keys: slice) -> Tensor:
    """Return the bits, on the CPU."""
    part = read_part(call, rows, keys)
    return part if part.dtype == torch.bool else ~(part.double() <= LOW_VALUE)


def needs_values(call: Call) -> bool:
    """Decide on the CPU as cute_kernels/masks/summary.py does."""
    if not call.has_mask_values:
        return False
    values = unexpanded(call.mask).double()
    is_hidden, is_zero = values == -math.inf, values == 0
    is_low = (values <= LOW_VALUE) & ~is_hidden
    if not (is_hidden | is_zero | is_low).all():
        return True
    if not is_low.any():
        return False
    keys = torch.arange(values.shape[3])
    first_low, first_zero = (torch.where(x, keys, call.capacity).amin(3) for x in (is_low, is_zero))
    last_seen = torch.arange(call.queries).clamp(max=call.capacity - 1) if call.causal else call.capacity - 1
    unanchored = (first_low <= last_seen) & (first_zero > last_seen)
    q, k = (x.double().norm(dim=3).max() for x in call[:2])
    vanish = 2 * abs(call.resolved_scale()) * q * k < ANCHOR_VALUE - VANISHING - values[is_low].max()
    return not (vanish and measuring_pays(call)) or bool(unanchored.any())
