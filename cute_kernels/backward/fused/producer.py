"""The fused kernel's producer: one thread that picks the block's tiles of keys, and loads all that they need."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from ...common.access import copy_bulk, store
from ...common.counters import count_up, wait_for_count
from ...common.tile_order import TileOrder
from ...sm90 import tma
from ...sm90.forward_producer import fill
from ..arguments import Backward
from ..block import Block, Place, Step
from ..copies import Maps, box_of, load_tiles
from .memory import Memory
from .scratch import EVICT_FIRST, VECTOR_BYTES, Scratch, terms_bytes


class Grid(NamedTuple):
    workers: Int64
    l2_group: Int64  # of `TileOrder`


@dataclass(frozen=True)
class Producer:
    memory: Memory
    maps: Maps
    grid: Grid
    scratch: Scratch
    args: Backward

    @cute.jit
    def run(self) -> None:
        memory, scratch, batch_heads, order = self.memory, self.scratch, self.scratch.batch_heads, self._order()
        tile_index, tiles, use = order.draw(), Uint32(0), Uint32(0)
        while tile_index < order.tiles():
            block = self._locate(order, tile_index)
            index = batch_heads.index_of(self.args, block.sequence, block.part)
            if index >= Int32(batch_heads.held.value):
                wait_for_count(scratch.emptied(index - Int32(batch_heads.held.value)), Int32(batch_heads.slots.value))
                # Recyclers may have written the terms, which bulk copies will read.
                cute.arch.inline_ptx("fence.proxy.async.global;")
            if block.has_rows:
                use = self._load_tile(block, tiles, use)
                tiles += 1
            else:
                count_up(scratch.added(index))
            tile_index = order.draw()
        memory.owned_pipeline.wait_empty(tiles)
        store("shared", memory.work, [Int32(-1)] * 4)
        memory.owned_pipeline.publish(tiles)

    @cute.jit
    def _load_tile(self, block: Block, tiles: Uint32, use: Uint32) -> Uint32:
        origin = self.scratch.batch_heads.origin(self.memory.config, self.args, block.sequence, block.queries)
        steps = block.steps()
        step = steps.first()
        self._prefetch_owned(block)
        # A stage is free earlier than K and V are.
        if cutlass.const_expr(not self.memory.config.masked) or steps.count > 0:
            self._load_step(block, origin, step, use)
        self._load_owned(block, origin, steps.count, tiles)
        for taken in cutlass.range(steps.count - 1, unroll=1):
            step = steps.after(step, taken)
            use += 1
            self._load_step(block, origin, step, use)
        return use + (Uint32(steps.count > 0) if cutlass.const_expr(self.memory.config.masked) else 1)

    def _order(self) -> TileOrder:
        """With offsets, all slots count as one sequence's."""
        batch_heads = self.scratch.batch_heads
        counter = cute.make_ptr(Int32, self.scratch.tile_counter, cutlass.AddressSpace.gmem)
        l2_group = Int32(self.grid.l2_group)
        return TileOrder(
            Int32(batch_heads.total), Int32(batch_heads.heads), Int32(batch_heads.key_tiles), l2_group, counter
        )

    def _locate(self, order: TileOrder, tile_index: Int32) -> Block:
        """The order starts with the last tiles, and of keys the first take longest."""
        sequence, head, tile = order.locate(tile_index)
        config, index = self.memory.config, (sequence + 1) * order.row_tiles - 1 - tile
        slot, share = Block.part_and_share(config, self.args, index)
        own_head = head if share is None else head * Int32(self.args.shares.value) + share
        return Block.in_slot(config, self.args, "kv", own_head, slot)

    def _owned_places(self, block: Block) -> list[Place]:
        head, layout = block.owned_head, self.memory.owned[0].layout
        return [Place(head, block.row + index * layout.rows) for index in range(layout.stages)]

    def _prefetch_owned(self, block: Block) -> None:
        for place in self._owned_places(block):
            for index, tile in enumerate(self.memory.owned):
                box = box_of(block, block.owned, index, place, tile)
                tma.prefetch(self.maps[index], tile.layout, box, EVICT_FIRST)

    def _load_owned(self, block: Block, origin: Int32, steps: Int32, use: Uint32) -> None:
        tiles, pipeline, batch_heads = self.memory.owned, self.memory.owned_pipeline, self.scratch.batch_heads
        pipeline.wait_empty(use)
        origin -= batch_heads.displaced(batch_heads.index_of(self.args, block.sequence, block.part))
        store("shared", self.memory.work, [block.sequence, block.head, block.row, origin])
        if self.memory.config.masked:
            store("shared", self.memory.work + VECTOR_BYTES, [steps])
        pipeline.expect(use, 2 * tiles[0].layout.bytes)
        for index, place in enumerate(self._owned_places(block)):
            load_tiles(block, self.maps[:2], tiles, block.owned, place, index, pipeline.full(use), EVICT_FIRST)

    def _load_step(self, block: Block, origin: Int32, step: Step, use: Uint32) -> None:
        memory, pipeline, size = self.memory, self.memory.pipeline, terms_bytes(self.memory.config)
        pipeline.wait_empty(use)
        tiles = memory.streamed[:1] if memory.config.wide else memory.streamed
        noted = memory.notes.post(use, step.mixed, step.head, step.row) if memory.config.masked else 0
        pipeline.expect(use, sum(tile.layout.stage_bytes for tile in tiles) + size + noted)
        load_tiles(
            block, self.maps[2 : 2 + len(tiles)], tiles, block.streamed, step, pipeline.stage(use), pipeline.full(use)
        )
        terms = self.scratch.terms_of(memory.config, self.scratch.batch_heads.slot(memory.config, origin, step))
        copy_bulk(memory.terms(use), terms, size, pipeline.full(use))
        if memory.config.masked:
            place = (block.sequence, step.head, block.row, step.row)
            memory.notes.send_bits(use, step.mixed, self.args.mask, place, pipeline.full(use))
        if memory.config.wide:
            self._load_grad_out(block, step, use)

    def _load_grad_out(self, block: Block, step: Step, use: Uint32) -> None:
        """Its stage is free only shortly before it is needed, so it is fetched into L2 first."""
        tile = self.memory.streamed[1]
        box = box_of(block, block.streamed, 1, step, tile)
        tma.prefetch(self.maps[3], tile.layout, box)
        fill(self.maps[3], tile.layout, box, tile.address, self.memory.grad_out_pipeline, use)
