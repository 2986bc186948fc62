"""A block's tiles, by TMA."""

from cutlass import Int32
from cutlass.experimental.cuda import TensorMap

from ..common.access import Policy
from ..common.tiles import Shared, TileLayout
from ..ragged import boxes
from ..sm90 import tma
from .arguments import Backward
from .block import Block, Place, Step, Tensors

Maps = tuple[TensorMap, ...]  # of the owned tensors, and then of the streamed


def describe_all(args: Backward, gradients: str, layouts: list[TileLayout]) -> Maps:
    by_queries = [(args.q, args.heads), (args.grad_out, args.heads)]
    by_keys = [(view, args.heads // (args.group * args.parts)) for view in (args.k, args.v)]
    tensors = by_queries + by_keys if gradients == "q" else by_keys + by_queries
    return tuple(boxes.describe(*x, tile, tile.rows) for x, tile in zip(tensors, layouts, strict=True))


def box_of(block: Block, tensors: Tensors, index: int, step: Place | Step, tile: Shared) -> tma.Coordinates:
    row, left = tensors.run.first + step.row, tensors.run.length - step.row
    return boxes.locate(tensors.views[index], block.sequence, row, step.head, left, tile.layout.rows)


def load_tiles(
    block: Block,
    maps: Maps,
    tiles: tuple[Shared, ...],
    tensors: Tensors,
    step: Place | Step,
    stage: Int32 | int,
    barrier: Int32,
    policy: Policy = None,
) -> None:
    for index, (source, tile) in enumerate(zip(maps, tiles, strict=True)):
        at = box_of(block, tensors, index, step, tile)
        tma.load(source, tile.layout, at, tile.address + stage * tile.layout.stage_bytes, barrier, policy)
