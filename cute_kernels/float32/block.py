"""What both float32 kernels do with a block's tile of rows and its split of the keys. Each warp computes 16 rows.

Each product of two pairs (`pairs`) is three on the tensor cores; low times low is below float32's precision.

Shared memory
    Q for each warpgroup | tiles of K and V | their rows' sizes | each warp's rows of the mask | its `Exchange`, in
    a deep kernel | barriers
"""

import math
from dataclasses import dataclass, replace
from itertools import accumulate

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint32

from ..common.access import Reading, wait_for_copies
from ..common.arguments import Forward
from ..common.fragments import (
    ROWS,
    WARP_ROWS,
    by_rows,
    first_column,
    first_row,
    make_accumulator,
    make_packed,
    once_if,
    select,
)
from ..common.options import KeyTiles, Options, sink_of
from ..common.tiles import Operand, Shared, TileLayout, shared_base, shared_total
from ..instances import WARPGROUP_ROWS, Float32Forward
from ..masks.staging import buffer_bytes
from ..sm80 import mma
from ..sm90 import cluster, wgmma
from ..sm90.cluster import Exchange
from ..sm90.pipeline import Pipeline
from .pairs import FLOAT_BYTES, TOP_EXPONENT, PairedTile
from .softmax import ExactSoftmax, split_weights

WARPGROUP_THREADS = 128


def _layouts(config: Float32Forward) -> list[TileLayout]:
    sizes = [
        (WARPGROUP_ROWS, config.head_dim),
        (config.tile_keys, config.head_dim),
        (config.tile_keys, config.value_dim),
    ]
    return [TileLayout(cutlass.Float16, *size) for size in sizes]


def _region_sizes(config: Float32Forward) -> list[int]:
    """With stages, K and V take turns in one pipeline, which lies where K does."""
    q, k, v = (2 * layout.bytes for layout in _layouts(config))
    k_tiles, v_tiles = (config.stages, 0) if config.stages else (1, 1)
    sizes = [FLOAT_BYTES * rows for rows in (config.tile_rows, k_tiles * config.tile_keys, v_tiles * config.tile_keys)]
    masks = config.stages_mask * config.tile_rows // WARP_ROWS * buffer_bytes(config.tile_keys)
    exchanges = config.deep * config.tile_rows // WARP_ROWS * Exchange.bytes(config.tile_keys)
    return [config.warpgroups * q, k_tiles * k, v_tiles * v, *sizes, masks, exchanges, Pipeline.bytes(config.stages)]


def _first_column(config: Float32Forward) -> Int32:
    return cluster.rank() * config.head_dim


def opaque(value: Int32) -> Int32:
    """Hide from the compiler where a value came from. The whole warp must share the value."""
    return cute.arch.shuffle_sync(value, 0)


def shared_bytes(config: Float32Forward) -> int:
    return shared_total(config, _region_sizes(config))


@dataclass(frozen=True)
class Steps:
    """A split's share of the key tiles."""

    tiles: KeyTiles
    begin: Int32
    end: Int32
    beyond: Int32  # the entry of a tile past the last key, of which nothing is read

    def entry(self, step: Int32) -> Int32:
        return select(step < self.end, self.tiles.entry(step), self.beyond)


@dataclass(frozen=True)
class Block:
    config: Float32Forward
    args: Forward
    sequence: Int32
    head: Int32
    row: Int32
    split: Int32
    warp: Int32
    q: PairedTile  # this warpgroup's
    k: PairedTile
    v: PairedTile
    pipeline: Pipeline
    options: Options
    exchange: Exchange

    @staticmethod
    def locate(config: Float32Forward, args: Forward) -> "Block":
        block, tiles = Uint32(cluster.index() if config.deep else cute.arch.block_idx()[0]), Uint32(args.order.tiles())
        if config.deep:
            v, out = (x.from_column(_first_column(config), FLOAT_BYTES) for x in (args.v, args.results.out))
            args = args._replace(v=v, results=args.results._replace(out=out))
        sequence, head, row_tile = args.order.locate(Int32(block % tiles))
        return replace(Block.at(config, args, sequence, head, row_tile * config.tile_rows), split=Int32(block // tiles))

    @staticmethod
    def at(config: Float32Forward, args: Forward, sequence: Int32, head: Int32, row: Int32) -> "Block":
        kv_head = Int32(Uint32(head) // Uint32(args.group_size))
        thread, warp = cute.arch.thread_idx()[0], cute.arch.make_warp_uniform(cute.arch.warp_idx())
        q_layout, *layouts = _layouts(config)
        q_at, k_at, v_at, q_sizes, k_sizes, v_sizes, masks, exchanges, pipeline, _ = accumulate(
            _region_sizes(config), initial=shared_base()
        )
        reading = Reading.ONCE if config.streams else Reading.SETTLED
        q = PairedTile(
            q_layout,
            q_at + (warp >> 2) * 2 * q_layout.bytes,
            q_sizes + (warp >> 2) * WARPGROUP_ROWS * FLOAT_BYTES,
            args.q,
            args.q.at(sequence, Int32(0), head, FLOAT_BYTES),
            args.visibility.queries,
            thread & (WARPGROUP_THREADS - 1),
            WARPGROUP_THREADS,
            reading,
        )
        places = ((k_at, k_sizes), (k_at, k_sizes) if config.stages else (v_at, v_sizes))
        fillers = (thread, config.warpgroups * WARPGROUP_THREADS)
        k, v = (
            PairedTile(
                layout,
                *place,
                rows,
                rows.at(sequence, Int32(0), kv_head, FLOAT_BYTES),
                args.visibility.keys,
                *fillers,
                reading,
            )
            for layout, place, rows in zip(layouts, places, (args.k, args.v), strict=True)
        )
        v = replace(v, marks_rows=True)
        buffer = masks + warp * buffer_bytes(config.tile_keys)
        options = Options.of(config, args, sequence, head, row + warp * WARP_ROWS, buffer)
        barriers = Pipeline(pipeline, config.stages), options, Exchange.of(exchanges, warp, config.tile_keys)
        return Block(config, args, sequence, head, row, Int32(0), warp, q, k, v, *barriers)

    def sliced(self) -> "Block":
        """In a cluster, the main loop takes only a slice of Q and K too."""
        first = _first_column(self.config)
        return replace(self, q=self.q.from_column(first), k=self.k.from_column(first))

    def located_again(self) -> "Block":
        """Rebuild the block from values that the compiler cannot reuse, so that it keeps none over the main loop."""
        place = (opaque(x) for x in (self.sequence, self.head, self.row))
        return replace(Block.at(self.config, self.args, *place), split=opaque(self.split))

    @property
    def warp_row(self) -> Int32:
        return self.row + self.warp * WARP_ROWS

    def query_sizes(self) -> list[Float32]:
        """Return the sizes of this thread's rows of Q."""
        return [self.q.read_sizes((self.warp & 3) * WARP_ROWS + first_row() + 8 * row, 1)[0] for row in range(ROWS)]

    def steps(self) -> Steps:
        tiles = KeyTiles.of(self.config, self.args, self.sequence, self.head, self.row)
        share = Int32(Uint32(tiles.count + self.args.splits - 1) // Uint32(self.args.splits))
        begin, beyond = self.split * share, Int32(Uint32(self.k.length) // self.config.tile_keys) + 1
        end = cutlass.min(begin + share, tiles.count)
        if self.config.stages and self.config.masked:
            # An empty list would take the tile past the last key, which `presplit` does not make.
            end = select((self.args.lists.address != 0) & (tiles.listed_count == 0), begin, end)
        return Steps(tiles, begin, end, 2 * beyond)

    def load_q(self) -> cute.Tensor:
        values = self.q.make_registers()
        self.q.load(values, self.row + (self.warp >> 2) * WARPGROUP_ROWS)
        return values

    def prefetch(self, entry: Int32) -> None:
        if self.config.streams:
            return
        for tile in (self.k, self.v):
            tile.prefetch(self.options.first_key(entry))

    def start_scores(self, k: PairedTile) -> cute.Tensor:
        if self.config.deep:
            self.exchange.invite()
        scores, (high, low), row = make_accumulator(self.config.tile_keys), self.q.parts(), (self.warp & 3) * WARP_ROWS
        self._multiply(scores, (high, low) if self.config.wgmma else (high.from_row(row), low.from_row(row)), k.parts())
        return by_rows(scores)

    def end_scores(self, scores: cute.Tensor, k: PairedTile) -> None:
        """The last use of K's buffer: the product, and then loads of its sizes."""
        self.wait()
        sizes = self._column_sizes(k)
        for row, own in enumerate(self.query_sizes()):
            unit = own * 2.0 ** (-2 * TOP_EXPONENT)
            for column, size in enumerate(sizes):
                scores[row, column] *= unit * size
        if self.config.deep:
            self.exchange.add_up([scores])

    def in_any_slice(self, condition: Boolean) -> Boolean:
        """Say whether it holds for this warp's rows in any block of the cluster."""
        if not self.config.deep:
            return condition
        votes = make_accumulator(self.config.tile_keys)
        votes.fill(select(condition, Float32(1.0), Float32(0.0)))
        self.exchange.invite()
        self.exchange.add_up([votes])
        return votes[0] > 0.0

    def softmax_step(self, scores: cute.Tensor, entry: Int32, following: Int32, softmax: ExactSoftmax) -> list[Float32]:
        if self.config.stages_mask:
            wait_for_copies()
        self.options.apply(scores, entry)
        self.options.fetch(following)
        decays = softmax.softmax_step(scores)
        if self.config.general:
            self._drop(scores, self.options.first_key(entry))
        return decays

    @cute.jit
    def _drop(self, weights: cute.Tensor, first_key: Int32) -> None:
        dropout = self.args.dropout
        # A loop would make this one kernel spill its output.
        if cutlass.const_expr(self.config.ragged and self.config.head_dim == 128):
            if dropout.seed != 0:
                self.options.rows.drop_floats(dropout, weights, first_key)
        else:
            for _ in cutlass.range(once_if(dropout.seed != 0), unroll=1):
                self.options.rows.drop_floats(dropout, weights, first_key)

    def start_sums(self, weights: cute.Tensor, v: PairedTile) -> tuple[cute.Tensor, list[Float32]]:
        """P·V, and its rows' units."""
        config = self.config
        sums, high, low = (
            make_accumulator(config.value_dim),
            make_packed(config.tile_keys),
            make_packed(config.tile_keys),
        )
        units = split_weights(weights, self._column_sizes(v), high, low)
        self._multiply(sums, (high, low), v.parts(transposed=True))
        return by_rows(sums), units

    def wait(self) -> None:
        if self.config.wgmma:
            wgmma.wait_for_gemms()

    @cute.jit
    def store(self, softmax: ExactSoftmax) -> None:
        """Splits go where `combine` expects them: as more sequences, with their tops and then totals for an lse."""
        args, warp_row = self.args, self.warp_row
        upper, lower = softmax.close([self._sink()] * ROWS)
        sequences = Int32(Uint32(args.order.batch_heads) // Uint32(args.order.heads))
        sequence = self.split * sequences + self.sequence
        args.results.store_floats(softmax.output, [upper.factor, lower.factor], sequence, self.head, warp_row)
        if args.splits == 1:
            args.results.store_lse([upper.lse(), lower.lse()], sequence, self.head, warp_row)
        else:
            args.results.store_lse([upper.row_max, lower.row_max], sequence, self.head, warp_row)
            args.results.store_lse(
                [upper.row_sum, lower.row_sum], sequence + args.splits * sequences, self.head, warp_row
            )

    def _sink(self) -> Float32:
        """The first split has it."""
        none = Float32(-math.inf)
        return select(self.split == 0, sink_of(self.args, self.head), none) if self.config.general else none

    def _multiply(self, accumulator: cute.Tensor, a: tuple[Operand, Operand], b: tuple[Shared, Shared]) -> None:
        """The small terms go first, while truncating the sum costs nothing."""
        for index, (left, right) in enumerate(((a[1], b[0]), (a[0], b[1]), (a[0], b[0]))):
            if self.config.wgmma:
                wgmma.gemm(accumulator, left, right, accumulate=index > 0, wait=False)
            else:
                mma.gemm([accumulator], [left], right, accumulate=index > 0)

    def _column_sizes(self, tile: PairedTile) -> list[Float32]:
        return [size for key in range(0, self.config.tile_keys, 8) for size in tile.read_sizes(first_column() + key, 2)]
