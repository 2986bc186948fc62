"""The whole backward pass of sequences that fit one tile, on mma.sync. It reads each input once, and not the output.

A block takes a run of sequences in one head, and loads the next while it works on one. A warp first has 16 queries.
It sees all their keys, so it finds their softmax itself, and Q's gradient. The warps then trade P and dS through shared
memory, and each has 16 keys for the other two gradients. A mask that the sequences share stays in registers, and so
does the sum of its gradient.

Shared memory: two stages of Q, grad_out, K and V | P | dS

Barriers: two of the whole block for each sequence
    its stage has landed, and the other stage, P and dS are free
    P and dS are stored
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..common.access import View, follow_previous_kernel, load_if, store, wait_for_copies
from ..common.divisor import divide
from ..common.fragments import (
    ELEMENT_BYTES,
    ROWS,
    WARP_ROWS,
    across_lanes,
    add,
    by_rows,
    element_type,
    first_column,
    first_row,
    fold,
    make_accumulator,
    make_packed,
    once_if,
    select,
)
from ..common.output import Results, as_factor, normalize
from ..common.softmax import exp, origin_for
from ..common.tiles import Shared, TileLayout, load_matrices, shared_base, shared_total
from ..instances import WholeBackward
from ..sm80 import mma
from ..sm80.copier import Copier
from .arguments import Backward
from .mask_gradient import Sums
from .scores import ScoreTile

STAGES, TENSORS = 2, 4
COLUMNS_AT_ONCE = 4  # of the mask, for each thread


class Work(NamedTuple):
    share: Int64  # of the sequences, for each block
    sums: Sums  # at address 0 if the mask needs no gradient
    sums_each: Int64  # whether each sequence has its own, or else each block
    blocks: Int64


def _layouts(config: WholeBackward) -> tuple[TileLayout, TileLayout]:
    """Return the layouts of an input, and of P or dS."""
    scores = TileLayout(element_type(config.dtype), config.tile_rows, config.tile_rows)
    return replace(scores, columns=config.head_dim, stages=STAGES), scores


def _threads(config: WholeBackward) -> int:
    return 32 * config.tile_rows // WARP_ROWS


@dataclass(frozen=True)
class Block:
    config: WholeBackward
    work: Work
    args: Backward
    head: Int32
    memory: Int32
    warp_row: Int32

    @cute.jit
    def run(self, part: Int32) -> None:
        work, mask = self.work, self.args.mask
        values, sums = (by_rows(make_accumulator(self.config.tile_rows)) for _ in range(2))
        values.fill(0.0)
        sums.fill(0.0)
        first = part * Int32(work.share)
        end = cutlass.min(first + Int32(work.share), Int32(self.args.sequences))
        self._copy(first)
        for sequence in cutlass.range(first, end, unroll=1):
            # Seeming to depend on the sequence, no address is kept in a register from one to the next.
            own = replace(self, head=self.head | sequence >> 31, warp_row=self.warp_row | sequence >> 31)
            if mask.has_values & ((sequence == first) | (mask.values.sequence_stride != 0)):
                own._load_values(values, sequence)
            wait_for_copies()
            cute.arch.sync_threads()
            if sequence + 1 < end:
                own._copy(sequence + 1)
            own._take_queries(sequence, values, sums)
            cute.arch.sync_threads()
            own._take_keys(sequence)
            if (work.sums.place.address != 0) & ((work.sums_each != 0) | (sequence + 1 == end)):
                place = (select(work.sums_each != 0, sequence, part), own.head, own.warp_row, Int32(0))
                work.sums.store(sums, *place)
                sums.fill(0.0)

    def _inputs(self, sequence: Int32) -> list[Shared]:
        layout = _layouts(self.config)[0]
        return [Shared(layout, self.memory + x * layout.bytes).in_stage(sequence & 1) for x in range(TENSORS)]

    def _traded(self) -> list[Shared]:
        inputs, layout = _layouts(self.config)
        return [Shared(layout, self.memory + (TENSORS * inputs.bytes + x * layout.bytes)) for x in range(2)]

    def _tile(self, sequence: Int32) -> ScoreTile:
        return ScoreTile.of_dense(self.args, sequence, self.head, self.warp_row, sequence >> 31, self.config.tile_rows)

    def _copy(self, sequence: Int32) -> None:
        args = self.args
        sources = ((args.q, args.queries), (args.grad_out, args.queries), (args.k, args.keys), (args.v, args.keys))
        for tile, (view, side) in zip(self._inputs(sequence), sources, strict=True):
            start = view.rows().at(sequence, Int32(0), self.head, ELEMENT_BYTES)
            Copier(tile, _threads(self.config), view.rows(), start, Int32(side.rows)).copy(Int32(0))

    @cute.jit
    def _load_values(self, values: cute.Tensor, sequence: Int32) -> None:
        """With all loads under way at once, their addresses would spill."""
        for first in cutlass.range(0, self.config.tile_rows, 4 * COLUMNS_AT_ONCE, unroll=1):
            self._append_values(values, sequence, first)

    def _append_values(self, values: cute.Tensor, sequence: Int32, first: Int32) -> None:
        """A loop cannot index registers, so the earlier columns move to the left."""
        mask, kept = self._tile(sequence).mask, cute.size(values, [1]) - COLUMNS_AT_ONCE
        for row, shift in enumerate(mask.row_shifts()):
            for column in range(kept):
                values[row, column] = values[row, column + COLUMNS_AT_ONCE]
            for column in range(COLUMNS_AT_ONCE):
                values[row, kept + column] = mask.value(first, row, column) - shift

    def _take_queries(self, sequence: Int32, values: cute.Tensor, sums: cute.Tensor) -> None:
        q, grad_out, k, v = self._inputs(sequence)
        scores, grads = (make_accumulator(self.config.tile_rows) for _ in range(2))
        for result, left, right in ((scores, q, k), (grads, grad_out, v)):
            mma.gemm([result], [left.from_row(self.warp_row)], right)
        for index in range(cute.size(values)):
            by_rows(scores)[index] = cute.math.fma(by_rows(scores)[index], self.args.scale, values[index])
        self._differentiate(sequence, by_rows(scores), by_rows(grads))
        for index in range(cute.size(sums)):
            sums[index] += by_rows(grads)[index]
        weights, rounded = (as_factor(self.config.dtype, x) for x in (scores, grads))
        for packed, tile in zip((weights, rounded), self._traded(), strict=True):
            self._store_rows(packed, tile)
        self._store_product(rounded, k, self.args.scale, self.args.grad_q, sequence, self.args.queries.rows)

    @cute.jit
    def _differentiate(self, sequence: Int32, scores: cute.Tensor, grads: cute.Tensor) -> None:
        """S and dP become P and dS."""
        tile, mask, kept = self._tile(sequence), self.args.mask, Int32(0)
        for _ in cutlass.range(once_if(mask.exists & ~mask.has_values), unroll=1):
            tile.mask.hide(scores, tile.first)
        tile.hide_edges(scores)
        for _ in cutlass.range(once_if(self.args.dropout.seed != 0), unroll=1):
            kept = tile.drop(grads)
        self._softmax(sequence, scores, grads)
        for _ in cutlass.range(once_if(self.args.dropout.seed != 0), unroll=1):
            tile.drop_again(scores, kept)

    def _softmax(self, sequence: Int32, scores: cute.Tensor, grads: cute.Tensor) -> None:
        args, columns = self.args, range(cute.size(scores, [1]))
        for row in range(ROWS):
            query = self.warp_row + first_row() + 8 * row
            present = (args.grad_lse != 0) & (query < Int32(args.queries.rows))
            (grad_lse,) = load_if(present, args.grad_lse + 4 * args.row_index(sequence, self.head, query), Float32(0.0))
            origin = origin_for(across_lanes(fold([scores[row, x] for x in columns], cute.arch.fmax), cute.arch.fmax))
            weights = [exp(scores[row, x] - origin) for x in columns]
            row_sum = across_lanes(fold(weights, add), add)
            weights = [x * select(row_sum == 0.0, Float32(0.0), cute.arch.rcp_approx(row_sum)) for x in weights]
            delta = across_lanes(fold([weights[x] * grads[row, x] for x in columns], add), add) - grad_lse
            for column, weight in enumerate(weights):
                scores[row, column], grads[row, column] = weight, weight * (grads[row, column] - delta)

    def _take_keys(self, sequence: Int32) -> None:
        (q, grad_out, _, _), (weights, grads), args = self._inputs(sequence), self._traded(), self.args
        for left, right, factor, view in (
            (weights, grad_out, args.dropout.keep_scale, args.grad_v),
            (grads, q, args.scale, args.grad_k),
        ):
            self._store_product(self._load_columns(left), right, factor, view, sequence, args.keys.rows)

    def _store_rows(self, packed: cute.Tensor, tile: Shared) -> None:
        for row in range(ROWS):
            for block in range(cute.size(packed, [1])):
                offset = tile.layout.offset(self.warp_row + first_row(), ELEMENT_BYTES * first_column(), 8 * block)
                store("shared", tile.address + offset + 8 * row * tile.layout.swizzle_bytes, [packed[row, block]])

    def _load_columns(self, tile: Shared) -> cute.Tensor:
        """Read this warp's 16 columns as the rows of an operand."""
        layout, lane, operand = tile.layout, cute.arch.lane_idx(), make_packed(tile.layout.rows)
        offset = layout.offset((lane & 7) + (lane >> 4) * 8, ELEMENT_BYTES * (self.warp_row + (lane & 8)))
        for block in range(layout.rows // 16):
            for index, word in enumerate(
                load_matrices(tile.address + offset + 16 * block * layout.swizzle_bytes, True)
            ):
                operand[4 * block + index] = word
        return operand

    def _store_product(
        self, left: cute.Tensor, right: Shared, factor: Float32, view: View, sequence: Int32, rows: Int64
    ) -> None:
        product = make_accumulator(self.config.head_dim)
        mma.gemm([product], [left], replace(right, transposed=True))
        packed = normalize(by_rows(product), [factor] * ROWS, right.layout.dtype)
        Results(view.rows(), Int64(0), Int32(0), Int32(rows)).store_out(packed, sequence, self.head, self.warp_row)


@cute.kernel
def attention_backward_whole(config: cutlass.Constexpr[WholeBackward], work: Work, args: Backward) -> None:
    block, heads = cute.arch.block_idx()[0], Int32(args.heads)
    part, warp_row = divide(block, heads), cute.arch.make_warp_uniform(cute.arch.warp_idx()) * WARP_ROWS
    follow_previous_kernel(config.arch)
    Block(config, work, args, block - part * heads, shared_base(), warp_row).run(part)


@cute.jit
def launch(config: cutlass.Constexpr[WholeBackward], work: Work, args: Backward, stream: cuda.CUstream) -> None:
    inputs, scores = _layouts(config)
    attention_backward_whole(config, work, args).launch(
        grid=(Int32(work.blocks), 1, 1),
        block=(_threads(config), 1, 1),
        smem=shared_total(config, [TENSORS * inputs.bytes, 2 * scores.bytes]),
        min_blocks_per_mp=config.blocks_per_sm,
        preferred_smem_carveout=-1,
        stream=stream,
        use_pdl=config.arch != "8.0",
    )
