"""Upper bounds of a ragged call's grids and lists, from its shapes alone. The GPU finds the true sizes."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...runtime.device import Gpu
from ...runtime.instances import ForwardInstance
from ...runtime.tiling import ceil_div
from .choice import Division
from .shape import Shape
from .splits import MOST_ROUNDING, SplitRule, choose_splits, even_splits, room_for_splits

# The queries before the first offset and after the last count as sequences too.
GAPS = 2
NO_SPLITS = SplitRule(1, 1, 1, 1)


class Grid(NamedTuple):
    instance: ForwardInstance
    packing: int  # heads that share a tile
    splits: int  # of every sequence, where there is no schedule
    entries: int  # splits of tiles of rows
    tile_count: int  # those entries, for each head


class Grids(NamedTuple):
    whole: Grid | None
    split: Grid | None
    scheduled: bool
    rule: SplitRule
    most_splits: int  # of one sequence
    parts: int  # splits of queries
    merged: int  # queries that are split


def size_grids(shape: Shape, division: Division, gpu: Gpu) -> Grids:
    whole = None if division.whole is None else _grid(shape, division.whole, shape.queries)
    # The schedule also zeroes the Hopper kernel's counter.
    scheduled = shape.varlen or (whole is not None and whole.instance.family == "sm90")
    instance = division.split
    if instance is None:
        return Grids(whole, None, scheduled, NO_SPLITS, 1, 0, 0)

    rule, room = choose_splits(shape, instance, gpu), room_for_splits(shape, instance, gpu)
    splits = even_splits(shape, instance, rule, room)
    # A schedule shares out the blocks, so it gains nothing where there are enough for all.
    scheduled = scheduled or (shape.uneven and rule.max_splits > max(rule.min_splits, room))
    most = rule.max_splits if scheduled else splits
    split = _grid(shape, instance, division.few_queries, splits, rule if scheduled else None)

    queries = shape.sequences * shape.queries
    if shape.varlen:
        queries = min(shape.queries, (shape.sequences + GAPS) * division.few_queries)
    parts = 0 if most == 1 else queries * most
    if scheduled and rule.min_splits < most:
        parts = min(parts, ceil_div(math.ceil(rule.entries * MOST_ROUNDING) * instance.tile_rows, shape.group))
    return Grids(whole, split, scheduled, rule, most, parts, max(min(queries, parts // 2), 1))


def _grid(
    shape: Shape, instance: ForwardInstance, most_queries: int, splits: int = 1, rule: SplitRule | None = None
) -> Grid:
    packing = 1 if instance.family == "sm90" else shape.group
    tiles = shape.sequences * ceil_div(shape.queries * packing, instance.tile_rows)
    if shape.varlen:
        sequences, each = (
            shape.sequences + GAPS,
            ceil_div(min(most_queries, shape.queries) * packing, instance.tile_rows),
        )
        tiles = min(shape.queries * packing // instance.tile_rows + sequences, sequences * each)
    entries = tiles * splits if rule is None else min(tiles * rule.max_splits, tiles * rule.min_splits + rule.entries)
    return Grid(instance, packing, splits, entries, entries * shape.heads // packing)
