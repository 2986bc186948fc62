"""How a block's tiles reach shared memory on Hopper, and the statistics of the queries that it streams."""

import cutlass.cute as cute
from cutlass import Int32
from cutlass.experimental.cuda import TensorMap

from ..common.access import Policy, load_if, store
from ..common.tiles import Shared, TileLayout
from ..ragged import boxes
from ..sm90 import tma
from .arguments import ROW_STATS_BYTES, Backward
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


def copy_row_stats(block: Block, step: Step, first: Int32 | int, target: Int32) -> None:
    """A warp copies the statistics of up to 64 of a step's queries, from `first` on."""
    rows, own = min(block.step_rows, 64), first + cute.arch.lane_idx()
    places = {done: block.stats_of(step, own + done) for done in range(0, rows, 32)}
    loaded = {done: load_if(present, address, Int32(0), 4) for done, (address, present) in places.items()}
    for done, words in loaded.items():
        inside = own < rows - done if rows - done < 32 else None
        store("shared", target + (own + done) * ROW_STATS_BYTES, words, inside)
