"""Tile copies between (B, S, H, D) tensors and shared memory. Loads fill in zeros past a tensor's end."""

from dataclasses import replace
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.experimental.cuda import TensorMap, TensorMapL2Promotion, TensorMapSwizzle, create_tensor_map_tiled

from ..common.access import Policy, Rows, access_memory
from ..common.fragments import ELEMENT_BYTES
from ..common.tiles import TileLayout
from . import cluster

Coordinates = tuple[Int32, ...]  # after the column


class Position(NamedTuple):
    row: Int32
    head: Int32
    sequence: Int32


def describe(tensor: Rows, sequences: Int32, rows: Int32, heads: Int32, layout: TileLayout) -> TensorMap:
    """A tensor's map, in boxes one panel wide."""
    strides = (tensor.sequence_stride, tensor.row_stride, tensor.head_stride)
    sequence_stride, row_stride, head_stride = (stride // (16 // ELEMENT_BYTES) for stride in strides)
    sizes = [Int64(size) for size in (tensor.columns, rows, heads, sequences)]
    return make_map(tensor.address, sizes, [row_stride, head_stride, sequence_stride], layout, layout.rows)


def make_map(
    address: Int64, sizes: list[Int64], strides: list[Int64], layout: TileLayout, box_rows: Int32 | int
) -> TensorMap:
    """Columns come first, then rows. Strides count 16 bytes."""
    return create_tensor_map_tiled(
        address,
        layout.dtype if layout.dtype.width == 16 else cutlass.Float16,
        sizes,
        strides,
        [layout.panel_columns, box_rows, *[1] * (len(sizes) - 2)],
        swizzle=TensorMapSwizzle.from_name(f"s{layout.swizzle_bytes}b"),
        l2_promotion=TensorMapL2Promotion.l2_128b,
    )


def _each_panel(
    instruction: str,
    source: TensorMap,
    layout: TileLayout,
    at: Coordinates,
    address: Int32,
    *more: Int32,
    policy: Policy = None,
    first_column: Int32 | int = 0,
) -> None:
    """In the instruction, RANK, BOX, SHARED and BARRIER stand for the operands."""
    rank = 1 + len(at)
    coordinates = ", ".join(f"{{$r{1 + index}}}" for index in range(rank))
    operands = {
        "RANK": f"{rank}d",
        "BOX": f"[{{$r0}}, {{{coordinates}}}]",
        "SHARED": f"[{{$r{rank + 1}}}]",
        "BARRIER": f"[{{$r{rank + 2}}}]",
    }
    for name, text in operands.items():
        instruction = instruction.replace(name, text)
    first_column += cluster.rank() * layout.columns if layout.sliced else 0
    for panel in range(layout.panels):
        box = [source.get_ptr(), Int32(first_column + panel * layout.panel_columns), *at]
        access_memory(instruction, [*box, address + panel * layout.panel_bytes, *more], None, policy)


def load(
    source: TensorMap,
    layout: TileLayout,
    at: Coordinates,
    address: Int32,
    barrier: Int32,
    policy: Policy = None,
    first_column: Int32 | int = 0,
) -> None:
    """Start a load that counts its bytes on `barrier`."""
    copy = "cp.async.bulk.tensor.RANK.shared::cluster.global.mbarrier::complete_tx::bytes"
    _each_panel(
        f"{copy}HINT SHARED, BOX, BARRIER",
        source,
        layout,
        at,
        address,
        barrier,
        policy=policy,
        first_column=first_column,
    )


def load_half_for_pair(source: TensorMap, layout: TileLayout, at: Coordinates, address: Int32, barrier: Int32) -> None:
    """Start loading this block's half of the columns, into both blocks of its cluster."""
    half = replace(layout, columns=layout.columns // 2, sliced=True)
    copy = "cp.async.bulk.tensor.RANK.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
    _each_panel(
        f"{copy} SHARED, BOX, BARRIER, 3", source, half, at, address + cluster.rank() * half.stage_bytes, barrier
    )


def prefetch(source: TensorMap, layout: TileLayout, at: Coordinates, policy: Policy = None) -> None:
    """Bring a tile into L2."""
    _each_panel("cp.async.bulk.prefetch.tensor.RANK.L2.globalHINT BOX", source, layout, at, Int32(0), policy=policy)


def store(target: TensorMap, layout: TileLayout, at: Coordinates, address: Int32) -> None:
    """Start a store, as one bulk group. What lies past the tensor's end is dropped."""
    _each_panel("cp.async.bulk.tensor.RANK.global.shared::cta.bulk_group BOX, SHARED", target, layout, at, address)
    cute.arch.cp_async_bulk_commit_group()


def prefetch_map(tensor_map: TensorMap) -> None:
    cute.arch.inline_ptx("prefetch.tensormap [{$r0}];", read_only_args=[tensor_map.get_ptr()])
