"""Completes the gradients: it adds up their parts, and zeroes the rows of Q, K and V outside all sequences.

Sixteen lanes take one head of one row, and a thread one value of a mask. The parts are added in float32, in a fixed
order. Offsets that fall make sequences overlap, and leave other rows to no block, so then all rows get NaN.

Shared memory
    a word for each warp, which says whether it found offsets that fall
"""

import math
from typing import NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common.access import Reading, View, follow_previous_kernel, load_if, load_shared, store
from ..common.divisor import Divisor
from ..common.elements import size_of, store_float
from ..common.fragments import add, element_type, fold, pack, select, unpack
from ..common.tiles import shared_base
from ..instances import FLOATS, CompleteGradients
from .arguments import Side

THREADS, ROW_LANES = 256, 16
WARPS = THREADS // 32
PARTS_AT_ONCE = 4


class Gradient(NamedTuple):
    """If all is 0, nothing is to be done."""

    target: View
    source: View  # with `parts` heads for each of the target's
    parts: Int64  # or 0 if the kernels wrote the target itself
    side: Side
    heads: Divisor
    length: Divisor  # of the tensor
    rows: Int64  # of all its sequences


class MaskParts(NamedTuple):
    """Both tensors are contiguous."""

    target: Int64
    kind: Int64
    source: Int64  # float32 (parts, count)
    parts: Int64
    count: Int64  # or 0 if nothing is to be done


def _add(sums: cute.Tensor, vectors: list[list[Int32]], dtype: str) -> None:
    for vector in vectors:
        for index, value in enumerate(x for word in vector for x in unpack(word, element_type(dtype))):
            sums[index] += value


def _rounded(sums: cute.Tensor, dtype: str) -> list[Int32]:
    if dtype == "float32":
        return [sums[index].bitcast(Int32) for index in range(4)]
    return [pack(sums[index], sums[index + 1], element_type(dtype)) for index in range(0, 8, 2)]


def _load(source: Int64, stride: Int64, first: Int32, count: Int32) -> list[list[Int32]]:
    parts = [first + index for index in range(PARTS_AT_ONCE)]
    return [load_if(part < count, source + Int64(part) * stride, Int32(0), 4, Reading.FRESH) for part in parts]


@cute.jit
def _sum_vector(
    target: Int64, source: Int64, stride: Int64, count: Int32, start: Float32, dtype: cutlass.Constexpr[str]
) -> None:
    sums = cute.make_rmem_tensor(8, Float32)
    sums.fill(start)
    for first in cutlass.range(0, count, PARTS_AT_ONCE, unroll=1):
        _add(sums, _load(source, stride, first, count), dtype)
    store("global", target, _rounded(sums, dtype))


@cute.jit
def _complete_row(grad: Gradient, kind: Int64, number: Int32, head: Int32, is_inside: Boolean, start: Float32) -> None:
    size, (sequence, row) = size_of(kind), grad.length.split(number)
    target = grad.target.rows().at(sequence, row, head, size)
    source = grad.source.rows().at(sequence, row, head * Int32(grad.parts), size)
    stride, count = grad.source.head_stride * size, select(is_inside, Int32(grad.parts), Int32(0))
    first = 16 * (cute.arch.lane_idx() & (ROW_LANES - 1))
    for byte in cutlass.range(first, Int32(grad.target.columns * size), 16 * ROW_LANES, unroll=1):
        for index in cutlass.range_constexpr(len(FLOATS)):
            if kind == index:
                _sum_vector(target + Int64(byte), source + Int64(byte), stride, count, start, FLOATS[index])


@cute.jit
def _any_offsets_fall(queries: Side, keys: Side, sequences: Int32) -> Boolean:
    """Each block reads them all."""
    found = Boolean(False)
    if queries.offsets != 0:
        shared, thread = shared_base(), cute.arch.thread_idx()[0]
        for sequence in cutlass.range(thread, sequences, THREADS, unroll=1):
            found = found | queries.falls(sequence) | keys.falls(sequence)
        store("shared", shared + 4 * (thread >> 5), [Int32(cute.arch.vote_any_sync(found))], thread & 31 == 0)
        cute.arch.sync_threads()
        found = cute.arch.vote_any_sync(load_shared(shared + 4 * (thread & (WARPS - 1)), Int32) != 0)
    return found


@cute.jit
def _complete(grad: Gradient, kind: Int64, sequences: Int32, broken: Boolean) -> None:
    """Without parts, only the rows before the first sequence and after the last are visited."""
    first, end = grad.side.extent(sequences)
    end, start = select(broken, first, end), select(broken, Float32(math.nan), Float32(0.0))
    skipped = select(grad.parts == 0, end - first, Int32(0))
    items = (Int32(grad.rows) - skipped) * Int32(grad.heads.value)
    own = cute.arch.block_idx()[0] * (THREADS // ROW_LANES) + cute.arch.thread_idx()[0] // ROW_LANES
    for item in cutlass.range(own, items, cute.arch.grid_dim()[0] * (THREADS // ROW_LANES), unroll=1):
        index, head = grad.heads.split(item)
        number = select(index < first, index, index + skipped)
        is_inside = (grad.side.offsets == 0) | ((number >= first) & (number < end))
        _complete_row(grad, kind, number, head, is_inside, start)


def _sum_some(mask: MaskParts, index: Int32, first: Int32) -> Float32:
    parts = [Int64(first + each) for each in range(2 * PARTS_AT_ONCE)]
    addresses = [mask.source + 4 * (part * mask.count + Int64(index)) for part in parts]
    loaded = [load_if(x < mask.parts, y, Float32(0.0), 1, Reading.FRESH) for x, y in zip(parts, addresses, strict=True)]
    return fold([value for (value,) in loaded], add)


@cute.jit
def _complete_mask(mask: MaskParts) -> None:
    own = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    for index in cutlass.range(own, Int32(mask.count), cute.arch.grid_dim()[0] * THREADS, unroll=1):
        total = Float32(0.0)
        for first in cutlass.range(0, Int32(mask.parts), 2 * PARTS_AT_ONCE, unroll=1):
            total += _sum_some(mask, index, first)
        store_float(mask.target + Int64(index) * size_of(mask.kind), mask.kind, total, Boolean(True))


@cute.kernel
def attention_complete_gradients(
    config: cutlass.Constexpr[CompleteGradients],
    q: Gradient,
    k: Gradient,
    v: Gradient,
    mask: MaskParts,
    kind: Int64,
    sequences: Int64,
) -> None:
    follow_previous_kernel(config.arch)
    broken = _any_offsets_fall(q.side, k.side, Int32(sequences))
    _complete(q, kind, Int32(sequences), broken)
    _complete(k, kind, Int32(sequences), broken)
    _complete(v, kind, Int32(sequences), broken)
    _complete_mask(mask)


@cute.jit
def launch(
    config: cutlass.Constexpr[CompleteGradients],
    q: Gradient,
    k: Gradient,
    v: Gradient,
    mask: MaskParts,
    kind: Int64,
    sequences: Int64,
    blocks: Int64,
    stream: cuda.CUstream,
) -> None:
    attention_complete_gradients(config, q, k, v, mask, kind, sequences).launch(
        grid=(Int32(blocks), 1, 1), block=(THREADS, 1, 1), smem=4 * WARPS, stream=stream, use_pdl=config.arch != "8.0"
    )
