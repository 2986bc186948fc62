"""Tile copies between (B, S, H, D) tensors and shared memory. Loads fill in zeros past a tensor's end."""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.experimental.cuda import TensorMap, TensorMapL2Promotion, TensorMapSwizzle, create_tensor_map_tiled

from ..common.access import Rows
from ..common.fragments import ELEMENT_BYTES
from ..common.tiles import TileLayout

_BOX = "[{$r0}, {{$r1}, {$r2}, {$r3}, {$r4}}]"


class Position(NamedTuple):
    row: Int32
    head: Int32
    sequence: Int32


def describe(tensor: Rows, sequences: Int32, rows: Int32, heads: Int32, layout: TileLayout) -> TensorMap:
    """A tensor's map, in boxes one panel wide."""
    strides = (tensor.sequence_stride, tensor.row_stride, tensor.head_stride)
    sequence_stride, row_stride, head_stride = (stride // (16 // ELEMENT_BYTES) for stride in strides)
    return create_tensor_map_tiled(
        tensor.address,
        layout.dtype,
        [Int64(size) for size in (tensor.columns, rows, heads, sequences)],
        [row_stride, head_stride, sequence_stride],
        [layout.panel_columns, layout.rows, 1, 1],
        swizzle=TensorMapSwizzle.from_name(f"s{layout.swizzle_bytes}b"),
        l2_promotion=TensorMapL2Promotion.l2_128b,
    )


def _each_panel(
    instruction: str, source: TensorMap, layout: TileLayout, at: Position, address: Int32, *more: Int32
) -> None:
    for panel in range(layout.panels):
        box = [source.get_ptr(), Int32(panel * layout.panel_columns), *at]
        cute.arch.inline_ptx(instruction, read_only_args=[*box, address + panel * layout.panel_bytes, *more])


def load(source: TensorMap, layout: TileLayout, at: Position, address: Int32, barrier: Int32) -> None:
    """Start a load that counts its bytes on `barrier`."""
    copy = "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
    _each_panel(f"{copy} [{{$r5}}], {_BOX}, [{{$r6}}];", source, layout, at, address, barrier)


def prefetch(source: TensorMap, layout: TileLayout, at: Position) -> None:
    """Bring a tile into L2."""
    _each_panel(f"cp.async.bulk.prefetch.tensor.4d.L2.global {_BOX};", source, layout, at, Int32(0))


def store(target: TensorMap, layout: TileLayout, at: Position, address: Int32) -> None:
    """Start a store, as one bulk group. What lies past the tensor's end is dropped."""
    _each_panel(
        f"cp.async.bulk.tensor.4d.global.shared::cta.bulk_group {_BOX}, [{{$r5}}];", target, layout, at, address
    )
    cute.arch.cp_async_bulk_commit_group()


def prefetch_map(tensor_map: TensorMap) -> None:
    cute.arch.inline_ptx("prefetch.tensormap [{$r0}];", read_only_args=[tensor_map.get_ptr()])
