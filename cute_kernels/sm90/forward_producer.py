"""The forward kernel's producer: one thread that picks the block's tiles and loads their Q, K and V."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32
from cutlass.experimental.cuda import TensorMap

from ..common.arguments import Forward
from ..common.fragments import select
from ..common.options import KeyTiles
from ..common.tiles import TileLayout
from ..instances import BIASED, WARPGROUP_ROWS, Sm90Forward
from . import cluster, tma
from .forward_memory import Layouts, Memory, Work, notes_at
from .pipeline import Pipeline

# Key tiles left when the next tile is picked: late balances best, but its Q needs time to reach L2.
LOOKAHEAD = 3


@dataclass(frozen=True)
class Producer:
    config: Sm90Forward
    memory: Memory
    q_map: TensorMap
    k_map: TensorMap
    v_map: TensorMap
    bias_map: TensorMap | None
    args: Forward

    @cute.jit
    def run(self) -> None:
        worker, workers = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        if cutlass.const_expr(self.config.deep):
            worker, workers = cluster.index(), cluster.count()
        done = Uint32(0)
        use = Uint32(0)
        following = self._announce(worker, done)
        while following.key_tiles > 0:
            work = following
            kv_head = Int32(Uint32(work.head) // Uint32(self.args.group_size))
            tiles = self._key_tiles(work)
            # Loads go out in the order in which the consumers free their buffers.
            self._load_k(work, kv_head, tiles.entry(Int32(0)), use)
            self._load_q(work, done)
            done += 1
            for tile in cutlass.range(work.key_tiles, unroll=1):
                if tile < work.key_tiles - 1:
                    self._load_k(work, kv_head, tiles.entry(tile + 1), use + 1)
                self._load_v(work, kv_head, tiles.number(tile), use)
                use += 1
                if tile == cutlass.max(work.key_tiles - LOOKAHEAD, 0):
                    following = self._announce(self.args.order.next_tile_index(worker, workers, Int32(done)), done)

    @cute.jit
    def _announce(self, tile_index: Int32, done: Uint32) -> Work:
        """Tell the consumers their next tile, or that there is none."""
        work, idle = Work(Int32(0), Int32(0), Int32(0), Int32(0)), Int32(0)
        if cutlass.const_expr(self.config.masked):
            tile_index = self._first_wanted(tile_index)
        if tile_index < self._tile_count():
            work, idle = self._locate(tile_index)
            self._prefetch_q(work)
        self.memory.send(done, work._replace(row=work.row + idle))
        return work

    @cute.jit
    def _first_wanted(self, tile_index: Int32) -> Int32:
        """With verdicts, tiles are drawn from a counter."""
        args, order = self.args, self.args.order
        if args.verdicts != 0:
            tile_index = select(args.wants_any(), tile_index, order.tiles())
            while (tile_index < order.tiles()) & ~args.wants(
                *order.locate(cutlass.min(tile_index, order.tiles() - 1))[:2]
            ):
                tile_index = cute.arch.grid_dim()[0] + order.draw()
        return tile_index

    def _tile_count(self) -> Int32:
        tiles = self.args.order.tiles()
        return self.args.tail.tile_count(tiles) if self.config.cuts_tiles else tiles

    def _locate(self, tile_index: Int32) -> tuple[Work, Int32]:
        """Also returns how many warpgroups it leaves idle."""
        groups = self.config.warpgroups
        tile, first, end = self.args.tail.cut(tile_index, groups) if self.config.cuts_tiles else (tile_index, 0, groups)
        sequence, head, row_tile = self.args.order.locate(tile)
        work = Work(sequence, head, (row_tile * groups + first) * WARPGROUP_ROWS, Int32(0))
        return work._replace(key_tiles=self._key_tiles(work).count), Int32(groups - (end - first))

    def _key_tiles(self, work: Work) -> KeyTiles:
        return KeyTiles.of(self.config, self.args, work.sequence, work.head, work.row)

    def _q_position(self, work: Work, warpgroup: int) -> tma.Position:
        return tma.Position(work.row + warpgroup * WARPGROUP_ROWS, work.head, work.sequence)

    def _prefetch_q(self, work: Work) -> None:
        for warpgroup in range(self.config.warpgroups):
            tma.prefetch(self.q_map, Layouts.of(self.config).q, self._q_position(work, warpgroup))

    def _load_q(self, work: Work, use: Uint32) -> None:
        layout = Layouts.of(self.config).q
        for warpgroup in range(self.config.warpgroups):
            buffer = self.memory.q_buffer(layout, warpgroup)
            fill(self.q_map, layout, self._q_position(work, warpgroup), buffer, self.memory.q_pipeline(warpgroup), use)

    def _load_k(self, work: Work, head: Int32, entry: Int32, use: Uint32) -> None:
        layout, pipeline = Layouts.of(self.config).k, self.memory.k_pipeline
        at = tma.Position((entry >> 1) * self.config.tile_keys, head, work.sequence)
        if not self.config.noted:
            fill(self.k_map, layout, at, self.memory.k, pipeline, use)
            return
        notes = notes_at(self.config, self.memory.masks)
        pipeline.wait_empty(use)
        noted = notes.post(use, entry)
        if self.config.scope == BIASED:
            noted = (entry & 1) * Layouts.of(self.config).bias.stage_bytes
        pipeline.expect(use, layout.stage_bytes + noted)
        tma.load(self.k_map, layout, at, self.memory.k + pipeline.stage(use) * layout.stage_bytes, pipeline.full(use))
        if self.config.scope == BIASED:
            self._load_bias(work, entry, use)
        else:
            notes.send_bits(use, entry, self.args.mask, (*work[:3], at.row), pipeline.full(use))

    @cute.jit
    def _load_bias(self, work: Work, entry: Int32, use: Uint32) -> None:
        layout, pipeline = Layouts.of(self.config).bias, self.memory.k_pipeline
        if entry & 1 != 0:
            at, first = tma.Position(work.row, work.head, work.sequence), (entry >> 1) * self.config.tile_keys
            address = self.memory.bias + pipeline.stage(use) * layout.stage_bytes
            tma.load(self.bias_map, layout, at, address, pipeline.full(use), first_column=first)

    def _load_v(self, work: Work, head: Int32, tile: Int32, use: Uint32) -> None:
        at = tma.Position(tile * self.config.tile_keys, head, work.sequence)
        fill(self.v_map, Layouts.of(self.config).v, at, self.memory.v, self.memory.v_pipeline, use)


def fill(
    source: TensorMap, layout: TileLayout, at: tma.Coordinates, buffer: Int32, pipeline: Pipeline, use: Uint32
) -> None:
    pipeline.wait_empty(use)
    pipeline.expect(use, layout.stage_bytes)
    tma.load(source, layout, at, buffer + pipeline.stage(use) * layout.stage_bytes, pipeline.full(use))
