"""How far a ragged call's keys are split, and how many of its blocks share an SM."""

from __future__ import annotations

from typing import NamedTuple

from ...runtime.device import RESERVED_BYTES, Gpu
from ...runtime.instances import ForwardInstance, Sm80Ragged
from ...runtime.tiling import ceil_div
from ..checks import MAX_SPLITS
from .choice import DECODE_TILE_ROWS
from .shape import Shape

# So many blocks an SM keep the memory busy, and leave room for the merge to start under them.
ENOUGH_BLOCKS = 4
# A long decode is faster with fewer, if they have this many bytes under way and at most this share of them is missing.
ENOUGH_BYTES, MOST_IDLE = 64 * 2**10, 0.1
# The schedule's rounding may give this many splits for each that it aims at.
MOST_ROUNDING = 8 / 5
# Memory fills about so small a part of L2 before a decode's first loads.
PREFETCH_SHARES = 6
EVICTING_L2S = 3


class SplitRule(NamedTuple):
    """These are the last fields of `Rule` in cute_kernels/ragged/schedule.py."""

    entries: int
    min_steps: int
    min_splits: int
    max_splits: int


def choose_splits(shape: Shape, instance: ForwardInstance, gpu: Gpu) -> SplitRule:
    """All split tiles should run at once."""
    slots = gpu.multiprocessors * gpu.resident_blocks(instance) // shape.kv_heads
    entries, min_steps = max(int(slots / MOST_ROUNDING), 1), 2 if _decodes(instance) else 4
    if shape.num_splits:
        return SplitRule(entries, min_steps, shape.num_splits, shape.num_splits)
    steps = ceil_div(shape.most_keys, instance.tile_keys)
    return SplitRule(entries, min_steps, 1, max(min((steps + min_steps // 2) // min_steps, slots, MAX_SPLITS), 1))


def room_for_splits(shape: Shape, instance: ForwardInstance, gpu: Gpu) -> int:
    """Count the splits that every sequence can have, with all their blocks running at once."""
    tiles, blocks = _even_tiles(shape, instance, shape.most_queries), min(gpu.resident_blocks(instance), ENOUGH_BLOCKS)
    # A mask can make the blocks uneven, and then the last few could not keep the memory busy.
    if _decodes(instance) and not instance.masked and not evicts_first(shape, gpu):
        for fewer in range(ceil_div(ENOUGH_BYTES, _step_bytes(instance)), blocks):
            if fewer * gpu.multiprocessors % tiles <= MOST_IDLE * fewer * gpu.multiprocessors:
                return fewer * gpu.multiprocessors // tiles
    return blocks * gpu.multiprocessors // tiles


def even_splits(shape: Shape, instance: ForwardInstance, rule: SplitRule, room: int) -> int:
    """Count the splits for sequences that are all the longest."""
    fitting = max(min(room, rule.max_splits), 1)
    # Equal shares of whole steps may leave the last splits empty.
    steps = ceil_div(shape.most_keys, instance.tile_keys)
    return max(ceil_div(steps, ceil_div(steps, fitting)), rule.min_splits)


def claimed_bytes(shape: Shape, instance: ForwardInstance, gpu: Gpu) -> int:
    """Claim shared memory so that a decode's waves of blocks are alike: a small last one leaves the memory idle."""
    if not _decodes(instance):
        return 0
    tiles = _even_tiles(shape, instance, 1 if shape.varlen else shape.queries) * max(shape.num_splits, 1)
    waves = ceil_div(tiles, gpu.resident_blocks(instance) * gpu.multiprocessors)
    if waves == 1:
        return 0
    return gpu.shared_bytes // ceil_div(tiles, waves * gpu.multiprocessors) - 2 * RESERVED_BYTES


def early_blocks(instance: ForwardInstance, gpu: Gpu) -> int:
    """Count the blocks of a decode that prefetch keys. A mask may hide those."""
    if not isinstance(instance, Sm80Ragged) or not _decodes(instance) or instance.masked:
        return 0
    return gpu.l2_bytes // PREFETCH_SHARES * instance.tile_keys // (_step_bytes(instance) * instance.early_keys)


def evicts_first(shape: Shape, gpu: Gpu) -> bool:
    """Keys read with this hint push nothing else out of L2, but come 2 to 4% slower. So it pays only for few."""
    return shape.sequences * shape.most_keys * shape.kv_heads * shape.key_bytes <= EVICTING_L2S * gpu.l2_bytes


def _decodes(instance: ForwardInstance) -> bool:
    return instance.tile_rows == DECODE_TILE_ROWS and not instance.deep


def _even_tiles(shape: Shape, instance: ForwardInstance, queries: int) -> int:
    return shape.sequences * shape.kv_heads * ceil_div(queries * shape.group, instance.tile_rows)


def _step_bytes(instance: ForwardInstance) -> int:
    """Count the bytes of a decode's tiles of K and V."""
    return 2 * instance.tile_keys * instance.head_dim * (1 if instance.fp8 else 2)
