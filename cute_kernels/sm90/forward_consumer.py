"""The forward kernel's consumers: a warpgroup computes 64 rows of each tile."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32
from cutlass.experimental.cuda import TensorMap

from ..common.access import wait_for_copies
from ..common.arguments import Forward
from ..common.fragments import (
    ROWS,
    WARP_ROWS,
    by_rows,
    make_accumulator,
    make_packed,
    scale_scores,
    select,
)
from ..common.options import KeyTiles, Options, rescaled, sink_of
from ..common.output import normalize
from ..common.softmax import LOG2_E, Softmax
from ..common.tiles import Shared, load_operand, store_operand
from ..common.visibility import Visibility
from ..instances import BIASED, PLAIN, SPARSE, WARPGROUP_ROWS, WINDOWED, Sm90Forward
from ..masks.bias_tiles import BiasTile
from ..masks.staging import buffer_bytes
from . import tma, wgmma
from .cluster import Exchange
from .forward_memory import WARPS_PER_GROUP, AnyWork, Layouts, Memory, notes_at


@dataclass(frozen=True)
class Consumer:
    config: Sm90Forward
    memory: Memory
    out_map: TensorMap
    args: Forward
    warp: Int32  # among the consumers' warps

    @property
    def warpgroup(self) -> Int32:
        return self.warp >> 2

    @cute.jit
    def run(self) -> None:
        config, memory = self.config, self.memory
        q = make_packed(config.head_dim)
        scores = make_accumulator(config.tile_keys)
        done = Uint32(0)  # tiles
        use = Uint32(0)  # key tiles
        following, use = self._reach_window(self._receive(done), use)
        shifts = cute.make_rmem_tensor(ROWS, Float32)
        exchange = Exchange.of(memory.exchanges, self.warp, config.tile_keys)
        self._load_shifts(shifts, following)
        self._open(scores, q, following.key_tiles, done, use)
        wgmma.wait_for_gemms()
        while following.key_tiles > 0:
            work = following
            output = make_accumulator(config.value_dim)
            weights = make_packed(config.tile_keys)
            own = self._for_tile(work)
            softmax = Softmax.create(config, own._scale_log2())
            tiles = self._own_tiles(work)
            own._attend(work, tiles, q, scores, weights, output, softmax, shifts, exchange, done, use)

            last = use + Uint32(tiles - 1)
            done += 1
            use += Uint32(work.key_tiles)
            memory.v_pipeline.wait_full(last)
            self._gemm_pv(output, weights, last, tiles > 1)
            if cutlass.const_expr(config.opens_early):
                # The tensor cores start on the next tile while this one is stored.
                if tiles < work.key_tiles:
                    wgmma.wait_for_gemms()
                    self._skip(last, use)
                following = self._receive(done)
                self._load_shifts(shifts, following)
                self._open(scores, q, following.key_tiles, done, use)
                wgmma.wait_for_gemms(1)
                memory.v_pipeline.release(last, tiles == work.key_tiles)
                own._store(work, output, softmax)
            else:
                wgmma.wait_for_gemms()
                # Skip first: the producer names the next tile only near this one's end.
                self._skip(last, use)
                following = self._receive(done)
                self._load_shifts(shifts, following)
                own._store(work, output, softmax)
                following, use = self._reach_window(following, use)
                self._open(scores, q, following.key_tiles, done, use)
            wgmma.wait_for_gemms()
        # Shared memory must outlive the stores that read it.
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    def _for_tile(self, work: AnyWork) -> "Consumer":
        """A tile may have its own scale."""
        return self

    def _prepare_q(self, done: Uint32) -> None:
        """It may have to be changed where it lies."""

    def _receive(self, done: Uint32) -> AnyWork:
        """An idle warpgroup gets rows past the end, for which it computes one step and stores nothing."""
        work = self.memory.receive(done)
        if not self.config.cuts_tiles:
            return work
        idle = work.row & (WARPGROUP_ROWS - 1)
        busy = self.warpgroup + idle < self.config.warpgroups
        return work._replace(row=select(busy, work.row - idle, self.args.visibility.queries))

    @cute.jit
    def _open(self, scores: cute.Tensor, q: cute.Tensor, key_tiles: Int32, done: Uint32, use: Uint32) -> None:
        """Start a tile's first product. After the last tile it runs on stale data, which spares a branch around it."""
        if key_tiles > 0:
            self.memory.q_pipeline(self.warpgroup).wait_full(done)
            self._prepare_q(done)
            self.memory.k_pipeline.wait_full(use)
        if cutlass.const_expr(self.config.q_in_registers):
            tile = self._shared_q(done)
            load_operand(q, tile.layout, tile.address, (self.warp & (WARPS_PER_GROUP - 1)) * WARP_ROWS)
        self._gemm_qk(scores, q, done, use)

    @cute.jit
    def _attend(
        self,
        work: AnyWork,
        tiles: Int32,
        q: cute.Tensor,
        scores: cute.Tensor,
        weights: cute.Tensor,
        output: cute.Tensor,
        softmax: Softmax,
        shifts: cute.Tensor,
        exchange: Exchange,
        done: Uint32,
        use: Uint32,
    ) -> None:
        """Run the main loop, from the first key tile's scores to the last one's weights."""
        config, memory = self.config, self.memory
        q_pipeline = memory.q_pipeline(self.warpgroup)
        warp_row = work.row + self.warp * WARP_ROWS
        visibility = self._visibility(work)
        unmasked = visibility.tiles_unmasked(warp_row, config.tile_keys)
        options = self._options(work, warp_row)
        key_tiles = self._key_tiles(work, options)
        entry, first_tile = key_tiles.entry(Int32(1)), self._own_range(work)[0]

        noted = self._noted_entry(use) if cutlass.const_expr(config.scope == BIASED) else Int32(0)
        self._release_keys(options, scores, shifts, noted, use)
        q_pipeline.release(done, True if cutlass.const_expr(config.q_in_registers) else tiles == 1)
        if cutlass.const_expr(config.deep):
            exchange.invite()
            exchange.add_up([scores])
        if cutlass.const_expr(config.general):
            first = key_tiles.entry(Int32(0))
            options.fetch(first)
            self._apply(options, scores, first, entry)
        elif cutlass.const_expr(config.scope == WINDOWED):
            self._hide_edges(visibility, scores, warp_row, first_tile, softmax)
        elif cutlass.const_expr(config.noted):
            first = self._noted_entry(use)
            self._hide_noted(scores, warp_row, first, use, softmax)
        elif unmasked == 0:
            visibility.hide(by_rows(scores), warp_row, Int32(0), softmax.hidden_score())
        softmax.start(by_rows(scores), from_end=config.scope == WINDOWED)
        softmax.softmax_step(by_rows(scores), weights, None)
        if cutlass.const_expr(config.scope >= SPARSE):
            options.drop(weights, first)

        for tile in cutlass.range(1, tiles, unroll=1):
            current, following = use + Uint32(tile), key_tiles.entry(tile + 1)
            if cutlass.const_expr(config.deep):
                exchange.invite()
            memory.k_pipeline.wait_full(current)
            self._gemm_qk(scores, q, done, current)
            memory.v_pipeline.wait_full(current - 1)
            self._gemm_pv(output, weights, current - 1, tile > 1)
            noted = self._noted_entry(current)
            wgmma.wait_for_gemms(1)
            self._release_keys(options, scores, shifts, noted, current)
            if cutlass.const_expr(not config.q_in_registers):
                q_pipeline.release(done, tile == tiles - 1)
            if cutlass.const_expr(config.deep):
                exchange.add_up([scores])
            if cutlass.const_expr(config.general):
                self._apply(options, scores, entry, following)
            elif cutlass.const_expr(config.scope == WINDOWED):
                self._hide_edges(visibility, scores, warp_row, first_tile + tile, softmax)
            elif cutlass.const_expr(config.noted):
                self._hide_noted(scores, warp_row, noted, current, softmax)
            elif tile >= unmasked:
                visibility.hide(by_rows(scores), warp_row, tile * config.tile_keys, softmax.hidden_score())
            wgmma.wait_for_gemms()
            memory.v_pipeline.release(current - 1)
            softmax.softmax_step(by_rows(scores), weights, by_rows(output))
            if cutlass.const_expr(config.general):
                options.drop(weights, entry)
                entry = following
            elif cutlass.const_expr(config.noted):
                options.drop(weights, noted)

    def _load_shifts(self, shifts: cute.Tensor, work: AnyWork) -> None:
        """They are loaded a while before their tile starts."""
        if self.config.scope == BIASED:
            mask = self._options(work, work.row + self.warp * WARP_ROWS).mask
            shifts[0], shifts[1] = mask.row_shifts()  # type: ignore[union-attr]

    @cute.jit
    def _release_keys(
        self, options: Options, scores: cute.Tensor, shifts: cute.Tensor, entry: Int32, use: Uint32
    ) -> None:
        """A biased kernel first finishes the scores, since the bias lies in K's stage."""
        if cutlass.const_expr(self.config.scope == BIASED):
            layout, factor = Layouts.of(self.config).bias, options.cap(by_rows(scores))
            if entry & 1 != 0:
                address = self.memory.bias + self.memory.k_pipeline.stage(use) * layout.stage_bytes
                BiasTile(layout, address, self.warp * WARP_ROWS).add(by_rows(scores), factor, shifts)
                # The next copy could overtake these loads.
                cute.arch.fence_view_async_shared()
                cute.arch.sync_warp()
            else:
                scale_scores(by_rows(scores), factor)
        self.memory.k_pipeline.release(use)

    def _visibility(self, work: AnyWork) -> Visibility:
        return self.args.visibility

    def _options(self, work: AnyWork, warp_row: Int32) -> Options:
        buffer = self.memory.masks + self.warp * buffer_bytes(self.config.tile_keys)
        args = self.args._replace(visibility=self._visibility(work))
        return Options.of(self.config, args, work.sequence, work.head, warp_row, buffer)

    def _key_tiles(self, work: AnyWork, options: Options) -> KeyTiles:
        """Some kernels' consumers read `Notes` instead."""
        if self.config.noted:
            return KeyTiles(Int32(0), work.key_tiles)
        return KeyTiles.of(self.config, options.args, work.sequence, work.head, work.row)

    def _noted_entry(self, use: Uint32) -> Int32:
        return notes_at(self.config, self.memory.masks).read(use, 1)[0] if self.config.noted else Int32(0)

    @cute.jit
    def _hide_noted(self, scores: cute.Tensor, warp_row: Int32, entry: Int32, use: Uint32, softmax: Softmax) -> None:
        if cutlass.const_expr(self.config.scope == SPARSE):
            if entry & 1 != 0:
                notes_at(self.config, self.memory.masks).hide(use, self.warp, by_rows(scores), softmax.hidden_score())
        self._hide_edges(self.args.visibility, scores, warp_row, entry >> 1, softmax)

    def _apply(self, options: Options, scores: cute.Tensor, entry: Int32, following: Int32) -> None:
        if self.config.stages_mask:
            wait_for_copies()
        options.apply(by_rows(scores), entry)
        options.fetch(following)

    def _scale_log2(self) -> Float32:
        return Float32(LOG2_E) if self.config.scales_scores else self.args.scale_log2

    @cute.jit
    def _hide_edges(
        self, visibility: Visibility, scores: cute.Tensor, warp_row: Int32, tile: Int32, softmax: Softmax
    ) -> None:
        first_key = tile * self.config.tile_keys
        if first_key + self.config.tile_keys > visibility.key_count(warp_row):
            visibility.hide(by_rows(scores), warp_row, first_key, softmax.hidden_score())
        if first_key < visibility.first_key(warp_row + (WARP_ROWS - 1)):
            visibility.hide_before_window(by_rows(scores), warp_row, first_key, softmax.hidden_score())

    def _own_range(self, work: AnyWork) -> tuple[Int32, Int32]:
        """The key tiles that this warpgroup's rows see."""
        row = work.row + self.warpgroup * WARPGROUP_ROWS
        return self._visibility(work).tile_range(row, WARPGROUP_ROWS, self.config.tile_keys)

    def _own_tiles(self, work: AnyWork) -> Int32:
        """Without a mask's list, a warpgroup stops at the last key tile that its own rows see."""
        if self.config.scope >= SPARSE:
            return work.key_tiles
        first, end = self._own_range(work)
        return end if self.config.scope == PLAIN else end - first

    def _reach_window(self, work: AnyWork, use: Uint32) -> tuple[AnyWork, Uint32]:
        """Free the key tiles that only earlier rows see. Returns the work without them, and the next use."""
        if self.config.scope != WINDOWED:
            return work, use
        row = work.row & -self.config.tile_rows if self.config.tile_blocks > 1 else work.row
        first, _ = self._visibility(work).tile_range(row, self.config.tile_rows, self.config.tile_keys)
        unseen = select(work.key_tiles > 0, cutlass.max(self._own_range(work)[0] - first, 0), Int32(0))
        self._pass(use, use + Uint32(unseen))
        return work._replace(key_tiles=work.key_tiles - unseen), use + Uint32(unseen)

    def _shared_q(self, done: Uint32) -> Shared:
        layout = Layouts.of(self.config).q
        stage = self.memory.q_pipeline(self.warpgroup).stage(done)
        return Shared(layout, self.memory.q_buffer(layout, self.warpgroup) + stage * layout.stage_bytes)

    def _gemm_qk(self, scores: cute.Tensor, q: cute.Tensor, done: Uint32, use: Uint32) -> None:
        k = Shared(Layouts.of(self.config).k, self.memory.k)
        operand = q if self.config.q_in_registers else self._shared_q(done)
        wgmma.gemm(scores, operand, k, b_stage=self.memory.k_pipeline.stage(use), wait=False)

    def _gemm_pv(self, output: cute.Tensor, weights: cute.Tensor, use: Uint32, accumulate: cutlass.Boolean) -> None:
        v = Shared(Layouts.of(self.config).v, self.memory.v, transposed=True)
        wgmma.gemm(output, weights, v, b_stage=self.memory.v_pipeline.stage(use), accumulate=accumulate, wait=False)

    def _skip(self, last: Uint32, end: Uint32) -> None:
        """Free the last V that this warpgroup read, and the key tiles that only later rows see."""
        self.memory.v_pipeline.release(last)
        self._pass(last + 1, end)

    @cute.jit
    def _pass(self, use: Uint32, end: Uint32) -> None:
        while use != end:
            self.memory.k_pipeline.wait_full(use)
            self.memory.k_pipeline.release(use)
            self.memory.v_pipeline.wait_full(use)
            self.memory.v_pipeline.release(use)
            use += 1

    @cute.jit
    def _store(self, work: AnyWork, output: cute.Tensor, softmax: Softmax) -> None:
        warp_row = work.row + self.warp * WARP_ROWS
        if cutlass.const_expr(self.config.scope == PLAIN):
            factors, lses = softmax.finish(self.args.scale)
        else:
            scale = Float32(1.0) if cutlass.const_expr(self.config.scales_scores) else self.args.scale
            factors, lses = softmax.finish_beside(sink_of(self.args, work.head), scale)
        if cutlass.const_expr(self.config.scales_scores):
            lses = self._options(work, warp_row).shifted(lses)
        packed = normalize(by_rows(output), rescaled(self.config, self.args, factors), softmax.dtype)
        if cutlass.const_expr(self.config.staged_output):
            self._store_staged(packed, tma.Position(warp_row, work.head, work.sequence))
        else:
            self.args.results.store_out(packed, work.sequence, work.head, warp_row)
        self.args.results.store_lse(lses, work.sequence, work.head, warp_row)

    @cute.jit
    def _store_staged(self, packed: cute.Tensor, at: tma.Coordinates) -> None:
        layout = Layouts.of(self.config).out
        address = self.memory.out + self.warp * layout.stage_bytes
        # The previous tile's store may still be reading this buffer.
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.sync_warp()
        store_operand(packed, layout, address, Int32(0))
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            tma.store(self.out_map, layout, at, address)
