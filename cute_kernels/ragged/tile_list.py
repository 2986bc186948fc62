"""The tiles of a ragged batch, in the order in which blocks take them.

An entry is one split of one tile of rows, and stands for as many tile indices as there are heads. A sequence's entries
lie together and are all alike; its tile indices follow the dense kernels' order.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64

from ..common.access import Reading, load_if
from ..common.divisor import divide, divide_up
from ..common.fragments import WARP_ROWS, select
from ..common.tile_order import TileOrder
from ..instances import ForwardInstance
from .batch import Batch, Span

ENTRY_BYTES = 16


class Entry(NamedTuple):
    sequence: Int32
    first: Int32  # the number of the sequence's first entry
    splits: Int32
    part: Int32  # where its splits' results start


class Tile(NamedTuple):
    span: Span  # this split's
    head: Int32
    row: Int32
    split: Int32
    splits: Int32
    part: Int32  # of the first query; those of the others are `splits` apart


class TileList(NamedTuple):
    """A list starts with its length and a counter, in an entry's room. Without one, all sequences are alike."""

    listed: Int64  # its address, or 0
    splits: Int64  # without a list
    heads: Int64  # of K, if `packing` is the group's size
    packing: Int64  # heads that share a tile
    group: Int64  # of `heads`, those that share their keys
    cached_keys: Int64  # that stay in L2, summed over the heads of K; 0 takes one such head at a time
    # 0, or the quantized kernels' `Verdicts` (csrc/sage/verdicts.cuh): a summary, then a flag for each of a sequence's
    # `heads`. Only flagged heads are computed. A summary of 0 means nothing at all, and a negative one everything.
    verdicts: Int64

    def tile_count(self, config: ForwardInstance, batch: Batch) -> Int32:
        alike = Int32(batch.sequences) * self._entries_each(config, batch)
        entries = load_if(self.listed != 0, self.listed, alike, reading=Reading.FRESH)[0]
        if not self._heeds_verdicts(config):
            return entries * Int32(self.heads)
        return select(self._verdict(Int32(0)) == 0, Int32(0), entries * Int32(self.heads))

    def wants(self, config: ForwardInstance, batch: Batch, entry: Entry, tile: Tile) -> Boolean:
        """The rows outside every sequence are always wanted."""
        if not self._heeds_verdicts(config):
            return Boolean(True)
        flag = self._verdict(1 + tile.span.sequence * Int32(self.heads) + tile.head)
        return (flag != 0) | (self._verdict(Int32(0)) < 0) | (entry.sequence >= Int32(batch.sequences))

    def entry(self, config: ForwardInstance, batch: Batch, tile_index: Int32) -> Entry:
        index, each = divide(tile_index, Int32(self.heads)), self._entries_each(config, batch)
        address = self.listed + Int64(index + 1) * ENTRY_BYTES
        listed = load_if(self.listed != 0, address, Int32(0), 4, Reading.FRESH)
        sequence, splits = divide(index, each), Int32(self.splits)
        alike = (sequence, sequence * each, splits, sequence * splits * Int32(batch.queries))
        return Entry(*(select(self.listed != 0, *choices) for choices in zip(listed, alike, strict=True)))

    def tile(self, config: ForwardInstance, batch: Batch, tile_index: Int32, entry: Entry) -> Tile:
        span, heads = batch.span(entry.sequence), Int32(self.heads)
        row_tiles = divide_up(span.queries * Int32(self.packing), config.tile_rows)
        cached_heads = divide(Int32(self.cached_keys), cutlass.max(span.keys, 1))
        l2_group = cutlass.max(cutlass.min(cached_heads, divide(heads, Int32(self.group))), 1) * Int32(self.group)
        order, own = TileOrder(heads, heads, row_tiles, l2_group, None), tile_index - entry.first * heads
        split = divide(own, order.tiles()) if config.splits_keys else Int32(0)
        _, head, row_tile = order.locate(own - split * order.tiles())
        # With a mask, the splits share its list instead, and each spans all keys.
        span = span.share(split, entry.splits, config.tile_keys) if config.splits_keys and not config.masked else span
        return Tile(span, head, row_tile * config.tile_rows, split, entry.splits, entry.part + split)

    def _heeds_verdicts(self, config: ForwardInstance) -> bool:
        """Quantized calls never take the kernels for decoding or for float32."""
        return config.tile_rows > WARP_ROWS and config.dtype != "float32"

    def _verdict(self, index: Int32) -> Int32:
        return load_if(self.verdicts != 0, self.verdicts + 4 * Int64(index), Int32(-1), reading=Reading.FRESH)[0]

    def _entries_each(self, config: ForwardInstance, batch: Batch) -> Int32:
        return divide_up(Int32(batch.queries * self.packing), config.tile_rows) * Int32(self.splits)
