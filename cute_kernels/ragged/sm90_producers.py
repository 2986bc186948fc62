"""The Hopper kernel's producers on ragged batches. One warp would not keep up, so each of four has a job.

The first finds the block's tiles and checks their pages. The others hear of each tile as the consumers do, and load
its Q, its K and its V.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32
from cutlass.experimental.cuda import TensorMap

from ..common.access import View
from ..common.divisor import divide
from ..common.options import KeyTiles
from ..common.tiles import Shared
from ..common.visibility import Visibility
from ..instances import WARPGROUP_ROWS, Sm90Ragged
from ..sm90 import cluster, tma
from ..sm90.forward_memory import Layouts, Memory, RaggedWork
from ..sm90.forward_producer import fill
from ..sm90.pair import PairPipeline, first_block_s
from ..sm90.pipeline import Pipeline
from . import boxes
from .arguments import Ragged
from .tile_list import Tile

# Tiles of K left to load when the next tile of rows is picked: late balances best, but finding it takes a while.
LOOKAHEAD = 4


def visibility_of(args: Ragged, work: RaggedWork) -> Visibility:
    return args.batch.visibility(work.queries, work.keys, args.batch.middle(work.queries, work.keys))


def rows_box(view: View, work: RaggedWork, row: Int32, rows: int) -> tma.Coordinates:
    return boxes.locate(view, work.sequence, work.first_query + row, work.head, work.queries - row, rows)


@dataclass(frozen=True)
class Stream:
    """Says where the tiles of K, or those of V, come from and where they go."""

    source: TensorMap
    view: View
    target: Shared
    pipeline: Pipeline


@dataclass(frozen=True)
class Producers:
    config: Sm90Ragged
    memory: Memory
    q_map: TensorMap
    k_map: TensorMap
    v_map: TensorMap
    args: Ragged

    @cute.jit
    def run(self, warp: Int32) -> None:
        layouts, memory = Layouts.of(self.config), self.memory
        if warp == 0:
            self._find_tiles()
        elif warp == 1:
            self._load_queries()
        elif warp == 2:
            self._load_keys((Stream(self.k_map, self.args.k, Shared(layouts.k, memory.k), memory.k_pipeline),), True)
        else:
            self._load_keys((Stream(self.v_map, self.args.v, Shared(layouts.v, memory.v), memory.v_pipeline),), False)

    @cute.jit
    def _find_tiles(self, loads_queries: cutlass.Constexpr[bool] = False) -> None:
        config, tile_list, batch = self.config, self.args.tile_list, self.args.batch
        tile_index = (
            cluster.index() if cutlass.const_expr(config.deep or config.tile_blocks > 1) else cute.arch.block_idx()[0]
        )
        tile_count = tile_list.tile_count(config, batch)
        done = Uint32(0)
        while tile_index < tile_count:
            entry = tile_list.entry(config, batch, tile_index)
            tile = tile_list.tile(config, batch, tile_index, entry)
            if tile_list.wants(config, batch, entry, tile):
                self._announce(self._work(tile), done, loads_queries)
                done += 1
                self.memory.turn_pipeline.wait_empty(done)
            # A cluster takes one tile, since its blocks could not draw the same.
            tile_index = tile_count if cutlass.const_expr(config.deep) else self._draw_tile_index(done)
        self._announce(RaggedWork(*[Int32(0)] * len(RaggedWork._fields)), done)

    @cute.jit
    def _announce(self, work: RaggedWork, done: Uint32, loads_queries: cutlass.Constexpr[bool] = False) -> None:
        with cute.arch.elect_one():
            self.memory.send(done, work)
            if cutlass.const_expr(loads_queries):
                self._load_query(work, done)
        cute.arch.sync_warp()

    @cute.jit
    def _draw_tile_index(self, done: Uint32) -> Int32:
        """A pair of blocks wants every tile that it draws."""
        drawn, in_pairs = Int32(0), self.config.tile_blocks > 1
        if cute.arch.lane_idx() + (cluster.rank() if cutlass.const_expr(in_pairs) else 0) == 0:
            counter = cute.make_ptr(Int32, self.args.tile_list.listed + 4, cutlass.AddressSpace.gmem)
            drawn = cute.arch.atomic_add(counter, Int32(1), sem="relaxed", scope="gpu")
        drawn = cute.arch.make_warp_uniform(drawn)
        if cutlass.const_expr(in_pairs):
            drawn = first_block_s(drawn, self.memory.drawn, self.memory.drawn_pipeline, done - 1)
        return (cluster.count() if cutlass.const_expr(in_pairs) else cute.arch.grid_dim()[0]) + drawn

    def _work(self, tile: Tile) -> RaggedWork:
        config, batch, span = self.config, self.args.batch, tile.span
        dense = self.args.dense(batch.visibility(span.queries, span.keys, span.middle))
        key_tiles = KeyTiles.of(config, dense, span.sequence, tile.head, tile.row)
        row = (
            tile.row + cluster.rank() * (config.tile_rows // config.tile_blocks) if config.tile_blocks > 1 else tile.row
        )
        return RaggedWork(
            *(span.sequence, tile.head, row, key_tiles.count),
            *(span.first_query, span.queries, span.keys, Int32(batch.is_broken(span))),
            *(span.slot, span.first_key, self.args.group.quotient(tile.head), key_tiles.first),
        )

    @cute.jit
    def _load_queries(self) -> None:
        done = Uint32(0)
        work = self.memory.receive(done)
        while work.key_tiles > 0:
            with cute.arch.elect_one():
                self._load_query(work, done)
            cute.arch.sync_warp()
            done += 1
            work = self.memory.receive(done)

    def _load_query(self, work: RaggedWork, use: Uint32) -> None:
        layout, memory = Layouts.of(self.config).q, self.memory
        rows = [work.row + index * WARPGROUP_ROWS for index in range(self.config.warpgroups)]
        places = [rows_box(self.args.q, work, row, WARPGROUP_ROWS) for row in rows]
        for at in places:
            tma.prefetch(self.q_map, layout, at)
        for index, at in enumerate(places):
            fill(self.q_map, layout, at, memory.q_buffer(layout, index), memory.q_pipeline(index), use)

    @cute.jit
    def _load_keys(self, streams: tuple[Stream, ...], sets_pace: cutlass.Constexpr[bool]) -> None:
        """In each round, the lanes look up the next 32 boxes. Those of one tile then start their copies together."""
        rows, box_rows = self.config.tile_keys, Int32(self.args.box_rows)
        own_key = cute.arch.lane_idx() * box_rows
        own_tile, round_tiles = divide(own_key, rows), divide(32 * box_rows, rows)
        targets = [stream.target.from_row(own_key - own_tile * rows) for stream in streams]
        done, use = Uint32(0), Uint32(0)
        work = self.memory.receive(done)
        while work.key_tiles > 0:
            for first in cutlass.range(0, work.key_tiles, round_tiles, unroll=1):
                places = self._key_boxes(streams, work, (work.first_tile + first) * rows + own_key)
                for tile in cutlass.range(cutlass.min(work.key_tiles - first, round_tiles), unroll=1):
                    if cutlass.const_expr(sets_pace):
                        self.memory.turn_pipeline.release(
                            done, first + tile == cutlass.max(work.key_tiles - LOOKAHEAD, 0)
                        )
                    for index in cutlass.range_constexpr(len(streams)):
                        _load_boxes(streams[index], targets[index], places[index], use, own_tile == tile)
                    use += 1
            done += 1
            work = self.memory.receive(done)

    def _key_boxes(self, streams: tuple[Stream, ...], work: RaggedWork, key: Int32) -> list[tma.Coordinates]:
        block, row = self.args.batch.place(work.slot, work.first_key + key, key < work.keys)
        box = (block, row, work.key_head, work.keys - key, Int32(self.args.box_rows))
        return [boxes.locate(stream.view, *box) for stream in streams]


@cute.jit
def _load_boxes(stream: Stream, target: Shared, at: tma.Coordinates, use: Uint32, has_box: cutlass.Boolean) -> None:
    pipeline = stream.pipeline
    with cute.arch.elect_one():
        pipeline.wait_empty(use)
        pipeline.expect(use, target.layout.stage_bytes)
    cute.arch.sync_warp()
    if has_box:
        load = tma.load_half_for_pair if cutlass.const_expr(isinstance(pipeline, PairPipeline)) else tma.load
        load(stream.source, target.layout, at, target.in_stage(pipeline.stage(use)).address, pipeline.full(use))
