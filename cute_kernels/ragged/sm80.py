"""The mma.sync kernel on ragged batches. `sm80/forward.py` has its warps, shared memory and barriers.

A block takes one split of a `PackedTile`, and gathers each row from wherever it lies, so pages may have any size.

For decoding, a block is one warp and has no one to wait for. It refills each buffer as soon as it has read it, so a
copy is always under way, and the SM's other blocks keep the memory busy.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from ..common.access import Policy, View, copy_async, eviction_policy, follow_previous_kernel, prefetch_row
from ..common.divisor import divide, divide_up
from ..common.fragments import ELEMENT_BYTES, by_rows, select
from ..common.options import KeyTiles, rescaled
from ..common.tiles import Operand, Shared
from ..instances import Sm80Ragged
from ..sm80.forward import Block, launch_options
from .arguments import Ragged
from .packed import PackedTile


@dataclass(frozen=True)
class Gatherer:
    """A `Copier` whose lanes each find one row's address, and pass it to those that copy the row."""

    target: Shared
    threads: int
    tile: PackedTile
    source: View
    is_query: bool
    policy: Policy

    @property
    def columns(self) -> Int32:
        """They count 16 bits."""
        size = self.tile.key_bytes
        return Int32(self.source.columns) >> 1 if size == 1 else Int32(self.source.columns) * (size // ELEMENT_BYTES)

    def from_column(self, first: Int32) -> "Gatherer":
        size = self.tile.element_bytes
        return replace(self, source=self.source.from_column(divide(first, size // ELEMENT_BYTES), size))

    def copy(self, first: Int32) -> None:
        layout, thread, lane = self.target.layout, Uint32(cute.arch.thread_idx()[0]), Uint32(cute.arch.lane_idx())
        lanes = layout.swizzle_bytes // 16
        warp_rows, block_rows = 32 // lanes, self.threads // lanes
        length = self.tile.rows if self.is_query else self.tile.tile.span.keys
        row, byte = Int32(thread // lanes), Int32(thread % lanes) * 16
        found = Int32(thread // 32 * warp_rows + lane // warp_rows * block_rows + lane % warp_rows)
        # The swizzle repeats every eight rows.
        targets = {done: self._target(row + done, byte) for done in range(0, 8, block_rows)}
        for turn, done in enumerate(range(0, layout.rows, block_rows)):
            if turn % lanes == 0:
                own = self._address(first + done + found)
            address = cute.arch.shuffle_sync(own, Int32(lane // lanes) + turn % lanes * warp_rows) + Int64(byte)
            target = targets[done % 8] + done // 8 * 8 * layout.swizzle_bytes
            for panel in range(layout.panels):
                skipped = panel * layout.swizzle_bytes
                present = (length - first - row > done) & (self.columns * ELEMENT_BYTES - byte > skipped)
                size = select(present, Int32(16), Int32(0))
                copy_async(target + panel * layout.panel_bytes, address + skipped, size, policy=self.policy)

    def _target(self, row: Int32, byte: Int32) -> Int32:
        """The shuffle hides the uniform term. With that and a policy, ptxas makes an illegal instruction of a copy."""
        address = self.target.address + self.target.layout.offset(row, byte)
        return address if self.policy is None else cute.arch.shuffle_sync(address, cute.arch.lane_idx())

    def _address(self, row: Int32) -> Int64:
        return (self.tile.query_address if self.is_query else self.tile.key_address)(self.source, row)


@dataclass(frozen=True)
class RaggedBlock(Block):
    tile: PackedTile

    @staticmethod
    def of(config: Sm80Ragged, tile: PackedTile) -> "RaggedBlock":
        dense = Block.at(config, tile.dense(), Int32(0), Int32(0), tile.tile.row)
        fields: dict[str, Any] = vars(dense) | {"options": tile.for_own_rows(dense.options), "tile": tile}
        policy = select(tile.args.evicts_first != 0, eviction_policy("first"), eviction_policy("normal"))
        for name in "qkv":
            copier, own = fields[name], policy if _runs_alone(config) else None
            fields[name] = Gatherer(copier.target, copier.threads, tile, getattr(tile.args, name), name == "q", own)
        return RaggedBlock(**fields)

    @cute.jit
    def run_alone(self) -> None:
        """`run` for a block of one warp. Each copy is a group, so waiting for all but one means the older."""
        tiles = KeyTiles.of(self.config, self.args, self.sequence, self.head, self.row)
        self._start_queries()
        first_key = tiles.number(Int32(0)) * self.config.tile_keys
        self._refill(self.k, first_key, Boolean(True))
        self._refill(self.v, first_key, Boolean(True))
        queries = self._await_queries()
        if self._needs_no_options():
            self._without_options()._take_steps(tiles, queries)
        else:
            self._take_steps(tiles, queries)
        self._store()

    @cute.jit
    def run_together(self) -> None:
        if cutlass.const_expr(not self.config.general or self.config.masked or self.config.deep):
            self.run()
        elif self._needs_no_options():
            self._without_options().run()
        else:
            self.run()

    def _start_queries(self) -> None:
        self.q.copy(self.row)

    def _await_queries(self) -> tuple[Operand, ...]:
        _wait_for_older_copy()
        return self._read_queries()

    def _needs_no_options(self) -> Boolean:
        return self.options.are_idle(self.row + (self.config.tile_rows - 1))

    def _without_options(self) -> "RaggedBlock":
        """ptxas predicates their instructions, so that even idle options would take half of each step."""
        return replace(self, options=replace(self.options, general=False))

    @cute.jit
    def _take_steps(self, tiles: KeyTiles, queries: tuple[Operand, ...]) -> None:
        for step in cutlass.range(tiles.count, unroll=1):
            entry, more = tiles.entry(step), step + 1 < tiles.count
            following = tiles.number(step + 1) * self.config.tile_keys
            _wait_for_older_copy()
            self._gemm_qk(queries)
            self._refill(self.k, following, more)
            self.options.apply(by_rows(self.bands[0].scores), entry)
            self._softmax_step(0, step)
            self.options.drop(self.bands[0].weights, entry)
            _wait_for_older_copy()
            self._gemm_pv()
            self._refill(self.v, following, more)

    @cute.jit
    def _refill(self, gatherer: Gatherer, first: Int32, wanted: Boolean) -> None:
        cute.arch.sync_warp()
        if wanted:
            gatherer.copy(first)
        cute.arch.cp_async_commit_group()

    def _store(self) -> None:
        tile, scale = self.tile, Float32(1.0) if self.config.general else self.args.scale
        for band in self.bands:
            closed = band.softmax.close(tile.sinks(band.row), scale)
            factors = rescaled(self.config, self.args, [row.factor for row in closed])
            closed = [row._replace(factor=factor) for row, factor in zip(closed, factors, strict=True)]
            tile.store(by_rows(band.output), closed, band.row, self.column)


def _runs_alone(config: Sm80Ragged) -> bool:
    return config.warps == 1 and not config.deep


def _wait_for_older_copy() -> None:
    cute.arch.cp_async_wait_group(1)
    cute.arch.sync_warp()


def _prefetch(config: Sm80Ragged, args: Ragged, block: Int32) -> None:
    """Memory would idle while a schedule is made and blocks find their tiles, so some first keys are brought into L2.

    They are those of each split, or else, since a schedule's splits are not known yet, those of each sequence.
    """
    tile_list, heads, sequences = args.tile_list, Int32(args.tile_list.heads), Int32(args.batch.sequences)
    index = divide(block, heads)
    turn = divide(index, sequences)
    span, size = args.batch.span(index - turn * sequences), 1 if config.fp8 else ELEMENT_BYTES
    split_keys = divide_up(divide_up(span.keys, config.tile_keys), Int32(tile_list.splits)) * config.tile_keys
    first = turn * select(tile_list.listed != 0, Int32(config.early_keys), split_keys)
    for key in (first + done + cute.arch.lane_idx() for done in range(0, config.early_keys, 32)):
        place = args.batch.place(span.slot, span.first_key + key, key < span.keys)
        for view in (args.k, args.v):
            row = view.rows().at(*place, block - index * heads, size)
            prefetch_row(row, Int32(view.columns) * size, config.head_dim * size, key < span.keys)


@cute.jit
def take_tile(
    config: cutlass.Constexpr[Sm80Ragged], args: Ragged, run: cutlass.Constexpr[Callable[[PackedTile], None]]
) -> None:
    tile_index = cute.arch.block_idx()[0]
    if cutlass.const_expr(_runs_alone(config) and config.arch != "8.0"):
        if tile_index < Int32(args.early_blocks):
            # Only behind a schedule are the lengths settled.
            if args.tile_list.listed == 0:
                follow_previous_kernel(config.arch)
            _prefetch(config, args, tile_index)
    follow_previous_kernel(config.arch)
    entry = args.tile_list.entry(config, args.batch, tile_index)
    if tile_index < args.tile_list.tile_count(config, args.batch):
        tile = PackedTile.of(config, args, tile_index, entry)
        if cutlass.const_expr(_runs_alone(config)) or args.tile_list.wants(config, args.batch, entry, tile.tile):
            run(tile)


def _run_tile(config: Sm80Ragged, tile: PackedTile) -> None:
    block = RaggedBlock.of(config, tile)
    block.run_alone() if _runs_alone(config) else block.run_together()


@cute.kernel
def attention_ragged_mma(config: cutlass.Constexpr[Sm80Ragged], args: Ragged) -> None:
    take_tile(config, args, partial(_run_tile, config))


def launch_options_for(config: Sm80Ragged, args: Ragged) -> dict[str, object]:
    options = launch_options(config, Int32(args.blocks))
    return options | {"smem": cutlass.max(Int32(args.claimed_bytes), options["smem"]), "use_pdl": config.arch != "8.0"}


def start(config: Sm80Ragged, args: Ragged, stream: cuda.CUstream) -> None:
    attention_ragged_mma(config, args).launch(**launch_options_for(config, args), stream=stream)
