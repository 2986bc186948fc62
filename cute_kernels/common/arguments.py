"""What every forward kernel is given."""

from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from ..masks.arguments import Lists, Mask
from .access import Reading, Rows, load_if
from .dropout import Dropout
from .output import Results
from .tile_order import Tail, TileOrder
from .visibility import Visibility


class Forward(NamedTuple):
    q: Rows
    k: Rows
    v: Rows
    results: Results
    visibility: Visibility
    order: TileOrder
    tail: Tail  # only for kernels that cut tiles
    group_size: Int32  # query heads for each key head
    scale: Float32
    scale_log2: Float32
    # Plain kernels ignore these.
    mask: Mask
    lists: Lists
    verdicts: Int64  # 0, or those of csrc/sage/verdicts.cuh, with a flag for each head: only flagged heads are computed
    softcap: Float32  # or 0
    sinks: Int64  # address of float32 (H,), or 0
    dropout: Dropout
    # And only float32 kernels read these.
    splits: Int32  # of the keys
    scratch: Int64  # for `presplit`
    list_share: tuple[Int32, Int32] | None  # a ragged block's split of its list, and the number of splits

    def wants_any(self) -> Boolean:
        return self._verdict(Int32(0))

    def wants(self, sequence: Int32, head: Int32) -> Boolean:
        return self._verdict(1 + sequence * self.order.heads + head)

    def _verdict(self, index: Int32) -> Boolean:
        return load_if(self.verdicts != 0, self.verdicts + 4 * Int64(index), Int32(1), reading=Reading.FRESH)[0] != 0
