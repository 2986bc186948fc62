"""Flash attention forward on mma.sync. A block takes one tile, and an SM's other blocks fill its waits.

Warps
    Each computes one or two bands of 16 query rows, and all of them copy.

Shared memory, at most 99 KB
    Q | one tile of K | one tile of V | each warp's rows of the mask, if the kernel takes one

Barriers: two of the whole block in each step
    K has landed and V's buffer is free, so V is copied under Q·Kᵀ
    V has landed and K's buffer is free, so the next K is copied under the softmax and P·V
"""

from dataclasses import dataclass
from itertools import accumulate

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32

from ..common.access import Rows, copy_async, wait_for_copies
from ..common.arguments import Forward
from ..common.fragments import ELEMENT_BYTES, WARP_ROWS, by_rows, element_type, make_accumulator, make_packed, select
from ..common.options import KeyTiles, Options, rescaled, sink_of
from ..common.output import normalize
from ..common.softmax import LOG2_E, Softmax
from ..common.tiles import Operand, Shared, TileLayout, load_operand, shared_base, shared_total
from ..instances import Sm80Forward
from ..masks.staging import buffer_bytes
from . import mma


def _layouts(config: Sm80Forward) -> list[TileLayout]:
    sizes = [
        (config.tile_rows, config.head_dim),
        (config.tile_keys, config.head_dim),
        (config.tile_keys, config.value_dim),
    ]
    return [TileLayout(element_type(config.dtype), *size) for size in sizes]


def shared_bytes(config: Sm80Forward) -> int:
    masks = config.stages_mask * config.warps * buffer_bytes(config.tile_keys)
    return shared_total(config, [*(layout.bytes for layout in _layouts(config)), masks])


@dataclass(frozen=True)
class Copier:
    """Does one thread's part in filling a tile from the rows of one head."""

    target: Shared
    threads: int
    source: Rows
    start: Int64
    length: Int32

    def copy(self, first: Int32) -> None:
        """What lies past the tensor's rows or columns becomes zeros."""
        layout, thread = self.target.layout, Uint32(cute.arch.thread_idx()[0])
        lanes = layout.swizzle_bytes // 16
        row, byte = Int32(thread // lanes), Int32(thread % lanes) * 16
        stride = self.source.row_stride * ELEMENT_BYTES
        address = self.start + Int64(byte) + Int64(Uint32(first + row)) * stride
        target = self.target.address + layout.offset(row, byte)
        for done in range(0, layout.rows, self.threads // lanes):
            # A short tile has fewer rows than the threads copy at once.
            inside = row < layout.rows - done if layout.rows - done < self.threads // lanes else None
            for panel in range(layout.panels):
                skipped = panel * layout.swizzle_bytes
                size = cutlass.max(cutlass.min(self.source.columns * ELEMENT_BYTES - byte - skipped, 16), 0)
                copy_async(
                    target + (panel * layout.panel_bytes + done * layout.swizzle_bytes),
                    address + skipped,
                    select(self.length - first - row > done, size, Int32(0)),
                    inside,
                )
            address += stride * (self.threads // lanes)


@dataclass(frozen=True)
class Band:
    """Holds the state of 16 query rows."""

    row: Int32
    scores: cute.Tensor
    weights: cute.Tensor
    output: cute.Tensor
    softmax: Softmax

    @staticmethod
    def create(config: Sm80Forward, row: Int32, scale_log2: Float32) -> "Band":
        output = make_accumulator(config.value_dim)
        output.fill(0.0)
        softmax = Softmax.create(element_type(config.dtype), scale_log2)
        return Band(row, make_accumulator(config.tile_keys), make_packed(config.tile_keys), output, softmax)


@dataclass(frozen=True)
class Block:
    config: Sm80Forward
    args: Forward
    sequence: Int32
    head: Int32
    row: Int32
    q: Copier
    k: Copier
    v: Copier
    bands: tuple[Band, ...]
    options: Options  # of the first band, which is a general kernel's only one

    @staticmethod
    def locate(config: Sm80Forward, args: Forward) -> "Block":
        sequence, head, row_tile = args.order.locate(cute.arch.block_idx()[0])
        return Block.at(config, args, sequence, head, row_tile * config.tile_rows)

    @staticmethod
    def at(config: Sm80Forward, args: Forward, sequence: Int32, head: Int32, row: Int32) -> "Block":
        kv_head = Int32(Uint32(head) // Uint32(args.group_size))
        layouts, warp = _layouts(config), cute.arch.make_warp_uniform(cute.arch.warp_idx())
        *addresses, masks = accumulate((layout.bytes for layout in layouts), initial=shared_base())
        queries, keys = args.visibility.queries, args.visibility.keys
        sources = ((args.q, head, queries), (args.k, kv_head, keys), (args.v, kv_head, keys))
        q, k, v = (
            Copier(
                Shared(layout, address, rows is args.v),
                32 * config.warps,
                rows,
                rows.at(sequence, Int32(0), own_head, ELEMENT_BYTES),
                length,
            )
            for layout, address, (rows, own_head, length) in zip(layouts, addresses, sources, strict=True)
        )
        scale_log2 = Float32(LOG2_E) if config.general else args.scale_log2
        rows = [row + (warp * config.bands + index) * WARP_ROWS for index in range(config.bands)]
        options = Options.of(config, args, sequence, head, rows[0], masks + warp * buffer_bytes(config.tile_keys))
        bands = tuple(Band.create(config, first, scale_log2) for first in rows)
        return Block(config, args, sequence, head, row, q, k, v, bands, options)

    @cute.jit
    def run(self) -> None:
        config = self.config
        self.q.copy(self.row)
        tiles = KeyTiles.of(config, self.args, self.sequence, self.head, self.row)
        entry = tiles.entry(Int32(0))
        self.k.copy(self.options.first_key(entry))
        self.options.fetch(entry)
        if cutlass.const_expr(config.q_in_registers):
            wait_for_copies()
            cute.arch.sync_threads()
        queries = self._read_queries()

        for step in cutlass.range(tiles.count, unroll=1):
            following = tiles.entry(step + 1)
            wait_for_copies()
            cute.arch.sync_threads()
            self.v.copy(self.options.first_key(entry))
            self._gemm_qk(queries)
            wait_for_copies()
            cute.arch.sync_threads()
            if step + 1 < tiles.count:
                self.k.copy(self.options.first_key(following))
            if cutlass.const_expr(config.general):
                self.options.apply(by_rows(self.bands[0].scores), entry)
                self.options.fetch(following)
            for index in cutlass.range_constexpr(config.bands):
                self._softmax_step(index, step)
            self.options.drop(self.bands[0].weights, entry)
            self._gemm_pv()
            entry = following
        self._store()

    def _read_queries(self) -> tuple[Operand, ...]:
        tiles = tuple(self.q.target.from_row(band.row - self.row) for band in self.bands)
        if not self.config.q_in_registers:
            return tiles
        operands = tuple(make_packed(self.config.head_dim) for _ in tiles)
        for operand, tile in zip(operands, tiles, strict=True):
            load_operand(operand, tile.layout, tile.address, 0)
        return operands

    def _gemm_qk(self, queries: tuple[Operand, ...]) -> None:
        mma.gemm([band.scores for band in self.bands], queries, self.k.target)

    def _gemm_pv(self) -> None:
        outputs, weights = [band.output for band in self.bands], [band.weights for band in self.bands]
        mma.gemm(outputs, weights, self.v.target, accumulate=True)

    @cute.jit
    def _softmax_step(self, index: cutlass.Constexpr[int], step: Int32) -> None:
        band, visibility, tile_keys = self.bands[index], self.args.visibility, self.config.tile_keys
        scores = by_rows(band.scores)
        if cutlass.const_expr(not self.config.general):
            if step >= visibility.tiles_unmasked(band.row, tile_keys):
                visibility.hide(scores, band.row, step * tile_keys, band.softmax.hidden_score())
        if step == 0:
            band.softmax.start(scores)
        band.softmax.softmax_step(scores, band.weights, by_rows(band.output))

    def _store(self) -> None:
        args = self.args
        for band in self.bands:
            softmax = band.softmax
            factors, lses = (
                softmax.finish_beside(sink_of(args, self.head), Float32(1.0))
                if self.config.general
                else softmax.finish(args.scale)
            )
            packed = normalize(by_rows(band.output), rescaled(self.config, args, factors), softmax.dtype)
            args.results.store_out(packed, self.sequence, self.head, band.row)
            lses = self.options.shifted(lses) if self.config.general else lses
            args.results.store_lse(lses, self.sequence, self.head, band.row)


@cute.kernel
def attention_forward_mma(config: cutlass.Constexpr[Sm80Forward], args: Forward) -> None:
    block = Block.locate(config, args)
    if cutlass.const_expr(not config.masked) or args.wants(block.sequence, block.head):
        block.run()


def launch_options(config: Sm80Forward, blocks: Int32) -> dict[str, object]:
    return {
        "grid": (blocks, 1, 1),
        "block": (32 * config.warps, 1, 1),
        "smem": shared_bytes(config),
        "min_blocks_per_mp": config.blocks_per_sm,
        "preferred_smem_carveout": -1,  # the driver's choice, and not one made for the build machine's GPU
    }


def start(config: Sm80Forward, args: Forward, blocks: Int32, stream: cuda.CUstream) -> None:
    attention_forward_mma(config, args).launch(**launch_options(config, blocks), stream=stream)
