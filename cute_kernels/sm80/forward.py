"""Flash attention forward on mma.sync. A block takes one tile, and an SM's other blocks fill its waits.

Warps
    Each computes one or two bands of 16 query rows, and all of them copy.

Shared memory, at most 99 KB
    Q | one tile of K | one tile of V | each warp's rows of the mask, if the kernel takes one

Barriers: two of the whole block in each step
    K has landed and V's buffer is free, so V is copied under Q·Kᵀ
    V has landed and K's buffer is free, so the next K is copied under the softmax and P·V

A deep kernel has the main loop of `deep.py` instead.
"""

from dataclasses import dataclass, replace
from itertools import accumulate

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from ..common.access import wait_for_copies
from ..common.arguments import Forward
from ..common.fragments import (
    WARP_ROWS,
    by_rows,
    element_bytes,
    element_type,
    make_accumulator,
    make_packed,
)
from ..common.options import KeyTiles, Options, rescaled, sink_of
from ..common.output import normalize
from ..common.softmax import LOG2_E, Softmax
from ..common.tiles import Operand, Shared, TileLayout, load_operand, shared_base, shared_total
from ..instances import Sm80Forward
from ..masks.staging import buffer_bytes
from . import deep, mma
from .copier import Copier


def _layouts(config: Sm80Forward) -> list[TileLayout]:
    sizes = [
        (config.tile_rows, config.head_dim, 1 + config.deep),
        (config.tile_keys, config.head_dim // (1 + config.fp8), 1 + config.deep),
        (config.tile_keys, config.value_columns // (1 + config.fp8), 1),
    ]
    dtype, halves = element_type(config.dtype), element_bytes(config.dtype) // 2
    return [TileLayout(dtype, rows, columns * halves, stages) for rows, columns, stages in sizes]


def _threads(config: Sm80Forward) -> int:
    return 32 * config.warps * config.slices


def shared_bytes(config: Sm80Forward) -> int:
    masks = config.stages_mask * config.warps * buffer_bytes(config.tile_keys)
    return shared_total(config, [*(layout.bytes for layout in _layouts(config)), masks])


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
        softmax = Softmax.create(config, scale_log2)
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
    column: Int32 | int  # the first of V's that this warp takes

    @staticmethod
    def locate(config: Sm80Forward, args: Forward) -> "Block":
        sequence, head, row_tile = args.order.locate(cute.arch.block_idx()[0])
        return Block.at(config, args, sequence, head, row_tile * config.tile_rows)

    @staticmethod
    def at(config: Sm80Forward, args: Forward, sequence: Int32, head: Int32, row: Int32) -> "Block":
        kv_head = Int32(Uint32(head) // Uint32(args.group_size))
        layouts, warp = _layouts(config), cute.arch.make_warp_uniform(cute.arch.warp_idx())
        column = warp // config.warps * config.value_dim if config.slices > 1 else 0
        warp = warp % config.warps if config.slices > 1 else warp
        *addresses, masks = accumulate((layout.bytes for layout in layouts), initial=shared_base())
        queries, keys = args.visibility.queries, args.visibility.keys
        sources = ((args.q, head, queries), (args.k, kv_head, keys), (args.v, kv_head, keys))
        q, k, v = (
            Copier(
                Shared(layout, address, rows is args.v),
                _threads(config),
                rows.in_halves(element_bytes(config.dtype)),
                rows.at(sequence, Int32(0), own_head, element_bytes(config.dtype)),
                length,
            )
            for layout, address, (rows, own_head, length) in zip(layouts, addresses, sources, strict=True)
        )
        scale_log2 = Float32(LOG2_E) if config.general else args.scale_log2
        rows = [row + (warp * config.bands + index) * WARP_ROWS for index in range(config.bands)]
        options = Options.of(config, args, sequence, head, rows[0], masks + warp * buffer_bytes(config.tile_keys))
        bands = tuple(Band.create(config, first, scale_log2) for first in rows)
        return Block(config, args, sequence, head, row, q, k, v, bands, options, column)

    def run(self) -> None:
        deep.attend(self) if self.config.deep else self._attend()
        self._store()

    def own_values(self) -> Shared:
        layout, size = self.v.target.layout, element_bytes(self.config.dtype)
        own = replace(layout, columns=layout.columns // self.config.slices)
        return Shared(own, self.v.target.address + self.column * (size * layout.rows))

    @cute.jit
    def _attend(self) -> None:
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
            output, factors, place = (
                by_rows(band.output),
                rescaled(self.config, args, factors),
                (self.sequence, self.head, band.row),
            )
            if self.config.dtype == "float32":
                args.results.store_floats(output, factors, *place)
            else:
                args.results.store_out(normalize(output, factors, softmax.dtype), *place)
            lses = self.options.shifted(lses) if self.config.general else lses
            args.results.store_lse(lses, *place)


@cute.kernel
def attention_forward_mma(config: cutlass.Constexpr[Sm80Forward], args: Forward) -> None:
    block = Block.locate(config, args)
    if cutlass.const_expr(not config.masked) or args.wants(block.sequence, block.head):
        block.run()


def launch_options(config: Sm80Forward, blocks: Int32) -> dict[str, object]:
    return {
        "grid": (blocks, 1, 1),
        "block": (_threads(config), 1, 1),
        "smem": shared_bytes(config),
        "min_blocks_per_mp": config.blocks_per_sm,
        "preferred_smem_carveout": -1,  # the driver's choice, and not one made for the build machine's GPU
    }


def start(config: Sm80Forward, args: Forward, blocks: Int32, stream: cuda.CUstream) -> None:
    attention_forward_mma(config, args).launch(**launch_options(config, blocks), stream=stream)
