"""The fused kernel's producer: one thread that picks the block's tiles of keys, and loads all that they need."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from ...common.access import copy_bulk, store
from ...common.divisor import divide, divide_up
from ...common.fragments import select
from ...common.tile_order import TileOrder
from ...sm90 import tma
from ..arguments import Backward
from ..block import Block, Step
from ..copies import Maps, box_of, load_tiles
from .memory import WARPGROUPS, Memory
from .scratch import Scratch, terms_bytes


class Grid(NamedTuple):
    workers: Int64
    section: Int64  # of `TileOrder`
    counter: Int64  # its address


@dataclass(frozen=True)
class Producer:
    memory: Memory
    maps: Maps
    grid: Grid
    scratch: Scratch
    args: Backward

    @cute.jit
    def run(self) -> None:
        memory, order, worker = self.memory, self._order(), cute.arch.block_idx()[0]
        ticket, tiles, use = worker, Uint32(0), Uint32(0)
        while ticket < order.tiles():
            block = self._locate(order, ticket)
            if block.has_rows:
                use = self._load_tile(block, tiles, use)
                tiles += 1
            ticket = order.next_ticket(worker, cute.arch.grid_dim()[0], Int32(0))
        memory.owned_ring.wait_freed(tiles)
        store("shared", memory.work, [Int32(-1)] * 4)
        memory.owned_ring.publish(tiles)

    @cute.jit
    def _load_tile(self, block: Block, tiles: Uint32, use: Uint32) -> Uint32:
        steps = block.steps()
        step = steps.first
        self._prefetch_owned(block)
        for done in cutlass.range(steps.count, unroll=1):
            self._load_step(block, step, use)
            # A stage is free earlier than K and V are.
            if done == 0:
                self._load_owned(block, tiles)
            step = steps.after(step, block.step_rows)
            use += 1
        return use

    def _order(self) -> TileOrder:
        """With offsets, all slots count as one sequence's."""
        args, keys = self.args, self.args.keys
        heads = divide(Int32(args.heads), Int32(args.group))
        slices = heads * select(keys.offsets != 0, Int32(1), Int32(args.sequences))
        tiles = select(keys.offsets != 0, Int32(keys.slots), divide_up(Int32(keys.rows), self.memory.config.tile_rows))
        counter = cute.make_ptr(Int32, self.grid.counter, cutlass.AddressSpace.gmem)
        return TileOrder(slices, heads, tiles, Int32(self.grid.section), counter)

    def _locate(self, order: TileOrder, ticket: Int32) -> Block:
        """The order starts with the last tiles, and of keys the first take longest."""
        sequence, head, tile = order.locate(ticket)
        return Block.in_slot(self.memory.config, self.args, "kv", head, (sequence + 1) * order.row_tiles - 1 - tile)

    def _owned_places(self, block: Block) -> list[Step]:
        head, rows = block.owned_head, self.memory.owned[0].layout.rows
        return [Step(head, block.row + index * rows) for index in range(WARPGROUPS)]

    def _prefetch_owned(self, block: Block) -> None:
        for place in self._owned_places(block):
            for index, tile in enumerate(self.memory.owned):
                tma.prefetch(self.maps[index], tile.layout, box_of(block, block.owned, index, place, tile))

    def _load_owned(self, block: Block, use: Uint32) -> None:
        tiles, ring = self.memory.owned, self.memory.owned_ring
        ring.wait_freed(use)
        store("shared", self.memory.work, [block.sequence, block.head, block.row, Int32(0)])
        ring.expect(use, 2 * tiles[0].layout.bytes)
        for index, place in enumerate(self._owned_places(block)):
            load_tiles(block, self.maps[:2], tiles, block.owned, place, index, ring.filled(use))

    def _load_step(self, block: Block, step: Step, use: Uint32) -> None:
        memory, ring, size = self.memory, self.memory.ring, terms_bytes(self.memory.config)
        ring.wait_freed(use)
        ring.expect(use, 2 * memory.streamed[0].layout.stage_bytes + size)
        load_tiles(block, self.maps[2:], memory.streamed, block.streamed, step, ring.stage(use), ring.filled(use))
        copy_bulk(memory.terms(use), self.scratch.terms_of(memory.config, block.slot_of(step)), size, ring.filled(use))
