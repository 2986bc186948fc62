"""What every forward kernel is given."""

from typing import NamedTuple

from cutlass import Float32, Int32, Int64

from .access import Rows
from .dropout import Dropout
from .mask import Mask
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
    softcap: Float32  # or 0
    sinks: Int64  # address of float32 (H,), or 0
    dropout: Dropout  # but not in float32
    # And only float32 kernels read these.
    splits: Int32  # of the keys
    scratch: Int64  # for `presplit`
