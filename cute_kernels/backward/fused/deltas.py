"""How a recycler adds out·grad_out to a slot's deltas. A piece of each tensor fills half of a staged piece."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ...common.access import copy_async, load_shared_vector
from ...common.fragments import ELEMENT_BYTES, WARP_ROWS, element_type, select, unpack
from ...instances import FusedBackward
from ..arguments import Backward
from .memory import Memory, staged_pieces
from .scratch import EVICT_FIRST, PIECE_BYTES, PIECE_COLUMNS, VECTOR_BYTES, Scratch, corner_of, slot_pieces
from .target import SlotPlace

ROW_BYTES = PIECE_COLUMNS * ELEMENT_BYTES
ROW_LANES = ROW_BYTES // VECTOR_BYTES
COPIED_ROWS = 32 // ROW_LANES


@cute.jit
def add_deltas(memory: Memory, scratch: Scratch, args: Backward, recycler: Int32, number: Int32) -> None:
    config, lane = memory.config, cute.arch.lane_idx()
    ahead, pieces = staged_pieces(config), slot_pieces(config)
    place = SlotPlace.load(scratch.place_of(number))
    for piece in cutlass.range(-ahead, pieces, unroll=1):
        staged = memory.staged(recycler, piece + ahead)
        if piece >= 0:
            cute.arch.cp_async_wait_group(ahead - 1)
            target = scratch.term_of(config, number, 1, corner_of(config, piece)[0] + (lane >> 1))
            operands = [target, _row_product(config, staged, lane)]
            cute.arch.inline_ptx("red.global.add.f32 [{$r0}], {$r1};", read_only_args=operands, predicate=lane & 1 == 0)
        if piece + ahead < pieces:
            _fetch(config, args, place, staged, piece + ahead, lane)
        cute.arch.cp_async_commit_group()


def _fetch(config: FusedBackward, args: Backward, place: SlotPlace, staged: Int32, piece: Int32, lane: Int32) -> None:
    first, first_column = corner_of(config, piece)
    row, column = first + (lane >> 3), first_column + (lane & (ROW_LANES - 1)) * (VECTOR_BYTES // ELEMENT_BYTES)
    rows = select(column < Int32(args.out.columns), place.rows - row, Int32(0))
    # The shuffle hides the uniform term. With that and a policy, ptxas makes an illegal instruction of a copy.
    own = cute.arch.shuffle_sync(staged + lane * VECTOR_BYTES, lane)
    for index, view in enumerate((args.out, args.grad_out)):
        source = place._replace(row=place.row + row).address_in(view) + Int64(column * ELEMENT_BYTES)
        for done in range(0, WARP_ROWS, COPIED_ROWS):
            size = select(rows > done, Int32(VECTOR_BYTES), Int32(0))
            copy_async(own + index * PIECE_BYTES // 2 + done * ROW_BYTES, source, size, policy=EVICT_FIRST)
            source += COPIED_ROWS * ELEMENT_BYTES * view.row_stride


def _row_product(config: FusedBackward, staged: Int32, lane: Int32) -> Float32:
    """Two lanes share a row. Each row starts at another place, so that they meet in no bank."""
    dtype, total = element_type(config.dtype), Float32(0.0)
    for done in range(0, ROW_BYTES // 2, 8):
        # The first makes the other lanes' copies visible. The others keep ptxas from reading ahead, and spilling.
        cute.arch.sync_warp()
        own = staged + lane * (ROW_BYTES // 2) + ((4 * lane & 56) ^ done)
        for words in zip(*(load_shared_vector(own + x, Int32, 2) for x in (0, PIECE_BYTES // 2)), strict=True):
            for left, right in zip(*(unpack(word, dtype) for word in words), strict=True):
                total = cute.math.fma(left, right, total)
    cute.arch.sync_warp()
    return total + cute.arch.shuffle_sync_bfly(total, 1)
