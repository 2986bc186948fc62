"""What every ragged forward kernel is given."""

import math
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from ..common.access import View, load_if
from ..common.arguments import Forward
from ..common.divisor import Divisor
from ..common.dropout import Dropout
from ..common.fragments import select
from ..common.visibility import Visibility
from ..masks.arguments import Lists, Mask
from .batch import Batch
from .tile_list import TileList

UNUSED: Any = None


class Outputs(NamedTuple):
    out: View
    lse: View  # at address 0 if it is not wanted
    parts: Int64  # the splits' outputs: float32 (parts, heads, columns)
    part_stats: Int64  # and their largest scores and totals: (parts, heads, 2)
    heads: Int64


class Ragged(NamedTuple):
    q: View
    k: View
    v: View
    outputs: Outputs
    batch: Batch
    tile_list: TileList
    group: Divisor  # query heads for each key head
    sinks: Int64  # address of float32 (H,), or 0
    slopes: Int64  # likewise, (B, H)
    slope_stride: Int64
    dropout: Dropout
    mask: Mask  # only where all sequences are alike
    lists: Lists  # one for each sequence and head of K
    box_rows: Int64  # keys in one TMA copy
    blocks: Int64
    claimed_bytes: Int64  # of shared memory, at least: a way to keep further blocks off an SM
    early_blocks: Int64  # that prefetch keys before they find their tiles
    evicts_first: Int64  # whether a decode's keys are the first to leave L2
    scale: Float32
    scale_log2: Float32
    softcap: Float32

    def dense(self, visibility: Visibility = UNUSED) -> Forward:
        """What the dense kernels' main loops read."""
        return Forward(
            q=self.q.rows(),
            k=self.k.rows(),
            v=self.v.rows(),
            results=UNUSED,
            visibility=visibility,
            order=UNUSED,
            tail=UNUSED,
            group_size=Int32(self.group.value),
            scale=self.scale,
            scale_log2=self.scale_log2,
            mask=self.mask,
            lists=self.lists,
            verdicts=Int64(0),
            softcap=self.softcap,
            sinks=self.sinks,
            dropout=self.dropout,
            splits=Int32(1),
            list_share=UNUSED,
            scratch=Int64(0),
        )

    def slope(self, sequence: Int32, head: Int32) -> Float32:
        address = self.slopes + 4 * (Int64(sequence) * self.slope_stride + Int64(head))
        return load_if(self.slopes != 0, address, Float32(0.0))[0]


def spoiled(sink: Float32, broken: Boolean) -> Float32:
    """A sink of NaN turns a row's output and lse into NaN."""
    return select(broken, Float32(math.nan), sink)
