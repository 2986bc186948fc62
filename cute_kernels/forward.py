"""The one entry point of all forward kernels."""

from collections.abc import Callable

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from .common.access import Rows
from .common.arguments import Forward
from .common.dropout import Dropout
from .common.output import Results
from .common.tile_order import Tail, TileOrder
from .common.visibility import Visibility
from .float32 import forward as float32
from .instances import Float32Forward, ForwardInstance, Sm80Forward, Sm90Forward
from .masks.arguments import Lists, Mask
from .sm80 import forward as sm80
from .sm90 import forward as sm90

_STARTS: dict[type, Callable[..., None]] = {
    Sm90Forward: sm90.start,
    Sm80Forward: sm80.start,
    Float32Forward: float32.start,
}


@cute.jit
def launch(
    config: cutlass.Constexpr[ForwardInstance],
    q: Int64,
    k: Int64,
    v: Int64,
    out: Int64,
    lse: Int64,
    scratch: Int64,
    sinks: Int64,
    verdicts: Int64,
    mask: Mask,
    lists: Lists,
    dropout: Dropout,
    sequences: Int64,
    queries: Int64,
    keys: Int64,
    heads: Int64,
    kv_heads: Int64,
    head_dim: Int64,
    value_dim: Int64,
    out_dim: Int64,
    q_sequence_stride: Int64,
    q_row_stride: Int64,
    q_head_stride: Int64,
    k_sequence_stride: Int64,
    k_row_stride: Int64,
    k_head_stride: Int64,
    v_sequence_stride: Int64,
    v_row_stride: Int64,
    v_head_stride: Int64,
    out_sequence_stride: Int64,
    out_row_stride: Int64,
    out_head_stride: Int64,
    diagonal: Int64,
    lowest: Int64,
    splits: Int64,
    row_tiles: Int64,
    l2_group: Int64,
    blocks: Int64,
    whole_tiles: Int64,
    pieces: Int64,
    scale: Float32,
    scale_log2: Float32,
    softcap: Float32,
    stream: cuda.CUstream,
) -> None:
    """Addresses, then integers, then floats, as the launcher passes them. Only the mask's strides count bytes.

    `scratch` is the tile order's counter for a persistent kernel, and holds a staged float32 kernel's split K and V.
    """
    out_rows = Rows(out, out_sequence_stride, out_row_stride, out_head_stride, Int32(out_dim))
    drawn = cute.make_ptr(Int32, scratch, cutlass.AddressSpace.gmem)
    args = Forward(
        Rows(q, q_sequence_stride, q_row_stride, q_head_stride, Int32(head_dim)),
        Rows(k, k_sequence_stride, k_row_stride, k_head_stride, Int32(head_dim)),
        Rows(v, v_sequence_stride, v_row_stride, v_head_stride, Int32(value_dim)),
        Results(out_rows, lse, Int32(heads), Int32(queries)),
        Visibility(Int32(queries), Int32(keys), Int32(diagonal), Int32(lowest)),
        TileOrder(Int32(sequences * heads), Int32(heads), Int32(row_tiles), Int32(l2_group), drawn),
        Tail(Int32(whole_tiles), Int32(pieces)),
        Int32(heads // kv_heads),
        scale,
        scale_log2,
        mask,
        lists,
        verdicts,
        softcap,
        sinks,
        dropout,
        Int32(splits),
        scratch,
        None,
    )
    _STARTS[type(config)](config, args, Int32(blocks), stream)
