"""TMA copies that start at any row and stop at a sequence's end, so that no other sequence's values are touched.

A map's row dimension is just one box long. A box that should be short starts late in it, and so runs off its end.
Two more dimensions add any offset, modulo 2^64: one counts 16 bytes, and the other 2^34.
"""

import cutlass
from cutlass import Int32, Int64, Uint64
from cutlass.experimental.cuda import TensorMap

from ..common.access import View
from ..common.fragments import ELEMENT_BYTES
from ..common.tiles import TileLayout
from ..sm90 import tma

DIGIT_BITS = 30
UNIT = 16 // ELEMENT_BYTES


def describe(view: View, heads: Int64, layout: TileLayout, box_rows: Int32 | int) -> TensorMap:
    sizes = [Int64(size) for size in (view.columns, box_rows, heads, 2**DIGIT_BITS, 2**DIGIT_BITS)]
    strides = [view.row_stride // UNIT, view.head_stride // UNIT, Int64(1), Int64(2**DIGIT_BITS)]
    return tma.make_map(view.address, sizes, strides, layout, box_rows)


def locate(view: View, block: Int32, row: Int32, head: Int32, left: Int32, box_rows: Int32 | int) -> tma.Coordinates:
    """The box at `row`, from which on the sequence has `left` rows."""
    late = box_rows - cutlass.max(cutlass.min(left, box_rows), 0)
    offset = Uint64(Int64(block) * view.sequence_stride + Int64(row - late) * view.row_stride) * ELEMENT_BYTES
    low, high = Int32(offset >> 4) & (2**DIGIT_BITS - 1), Int32(offset >> (4 + DIGIT_BITS))
    return late, head, low, high
