"""Lists the key tiles that a mask leaves to each tile of rows, in the form that `KeyTiles` reads.

A block makes one list. Each warp sorts key tiles into hidden, untouched and mixed, and stops reading one as soon as
two of its elements differ. The first warp then drops the hidden ones.
"""

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint32

from .common.fragments import select
from .common.mask import Mask, load_element
from .common.visibility import Visibility
from .instances import ListTiles

MAX_WARPS = 32
ROWS_AT_ONCE = 16
HIDDEN = -1


def _differences(address: Int64, stride: Int64, rows: Int32, width: int, pattern: Int32) -> Int32:
    """The bits in which this lane's part of the next rows differs from `pattern`."""
    found = Int32(0)
    for row in range(ROWS_AT_ONCE):
        found |= pattern ^ cute.arch.inline_ptx(
            f"ld.global.nc.u{8 * width} {{$w0}}, [{{$r0}}];", write_only_types=[Int32], read_only_args=[address]
        )
        address += select(row + 1 < rows, stride, Int64(0))
    return found


@cute.jit
def _all_equal(
    start: Int64,
    row_stride: Int64,
    rows: Int32,
    step: Int64,
    count: Int32,
    width: cutlass.Constexpr[int],
    pattern: Int32,
) -> Boolean:
    """Whether each row holds `pattern` `count` times, `step` bytes apart."""
    row, done, equal = Int32(0), Int32(0), Boolean(True)
    while equal & (row < rows):
        address = start + Int64(row) * row_stride + Int64(cutlass.min(done + cute.arch.lane_idx(), count - 1)) * step
        equal = cute.arch.vote_all_sync(_differences(address, row_stride, rows - row, width, pattern) == 0)
        row += select(done + 32 < count, Int32(0), Int32(ROWS_AT_ONCE))
        done = select(done + 32 < count, done + 32, Int32(0))
    return equal


@cute.jit
def _entry(mask: Mask, tile: Int32, start: Int64, rows: Int32, keys: Int32) -> Int32:
    size, hidden = mask.of_kind("size"), mask.of_kind("hidden")
    first = load_element(start, size)
    uniform = Boolean(False)
    if (first == hidden) | (first == mask.of_kind("neutral")):
        in_words = (mask.key_stride == Int64(size)) & ((Int32(start | mask.row_stride) | keys * size) & 3 == 0)
        if in_words | (size == 4):
            word = first * select(size == 1, Int32(0x01010101), select(size == 2, Int32(0x10001), Int32(1)))
            step = select(in_words, Int64(4), mask.key_stride)
            uniform = _all_equal(start, mask.row_stride, rows, step, keys * size >> 2, 4, word)
        elif size == 2:
            uniform = _all_equal(start, mask.row_stride, rows, mask.key_stride, keys, 2, first)
        else:
            uniform = _all_equal(start, mask.row_stride, rows, mask.key_stride, keys, 1, first)
    return select(uniform, select(first == hidden, Int32(HIDDEN), 2 * tile), 2 * tile + 1)


@cute.jit
def _drop_hidden(listed: cute.Tensor, first: Int32, tiles: Int32) -> None:
    lane, count = cute.arch.lane_idx(), Int32(0)
    for done in cutlass.range(0, tiles, 32, unroll=1):
        entry = Int32(HIDDEN)
        if done + lane < tiles:
            entry = listed[1 + done + lane]
        kept = cute.arch.vote_ballot_sync(entry != HIDDEN)
        if entry != HIDDEN:
            listed[1 + count + cute.arch.popc(kept & ((Int32(1) << lane) - 1))] = entry
        count += cute.arch.popc(kept)
    if lane == 0:
        # The attention kernels take at least one step.
        listed[0] = cutlass.max(count, 1)
        if count == 0:
            listed[1] = 2 * first + 1


@cute.kernel
def attention_list_tiles(
    mask: Mask, visibility: Visibility, heads: Int32, row_tiles: Int32, tile_rows: Int32, tile_keys: Int32
) -> None:
    block, warp = Uint32(cute.arch.block_idx()[0]), cute.arch.make_warp_uniform(cute.arch.warp_idx())
    row_tile, index = Int32(block % Uint32(row_tiles)), block // Uint32(row_tiles)
    sequence, head = Int32(index // Uint32(heads)), Int32(index % Uint32(heads))
    address = cute.make_ptr(Int32, mask.list_of(sequence, head, row_tile), cutlass.AddressSpace.gmem)
    listed = cute.make_tensor(address, cute.make_layout(2**30))

    row = row_tile * tile_rows
    rows = select(mask.row_stride == 0, Int32(1), cutlass.min(visibility.queries - row, tile_rows))
    first, end = visibility.tile_range(row, tile_rows, tile_keys)
    for tile in cutlass.range(first + warp, end, cute.arch.block_dim()[0] >> 5, unroll=1):
        key = tile * tile_keys
        start = mask.start(sequence, head) + Int64(row) * mask.row_stride + Int64(key) * mask.key_stride
        entry = _entry(mask, tile, start, rows, cutlass.min(visibility.keys - key, tile_keys))
        if cute.arch.lane_idx() == 0:
            listed[1 + tile - first] = entry
    cute.arch.sync_threads()
    if warp == 0:
        _drop_hidden(listed, first, end - first)


@cute.jit
def launch(
    config: cutlass.Constexpr[ListTiles],
    mask: Int64,
    lists: Int64,
    kind: Int64,
    sequence_stride: Int64,
    head_stride: Int64,
    row_stride: Int64,
    key_stride: Int64,
    list_sequence_stride: Int64,
    list_head_stride: Int64,
    list_row_stride: Int64,
    queries: Int64,
    keys: Int64,
    diagonal: Int64,
    lowest: Int64,
    sequences: Int64,
    heads: Int64,
    row_tiles: Int64,
    tile_rows: Int64,
    tile_keys: Int64,
    stream: cuda.CUstream,
) -> None:
    """`sequences`, `heads` and `row_tiles` are 1 where one list serves all."""
    strides = (sequence_stride, head_stride, row_stride, key_stride)
    warps = cutlass.min(Int32((keys + tile_keys - 1) // tile_keys), MAX_WARPS)
    attention_list_tiles(
        Mask(mask, Int32(kind), *strides, lists, list_sequence_stride, list_head_stride, list_row_stride),
        Visibility(Int32(queries), Int32(keys), Int32(diagonal), Int32(lowest)),
        Int32(heads),
        Int32(row_tiles),
        Int32(tile_rows),
        Int32(tile_keys),
    ).launch(
        grid=(Int32(sequences * heads * row_tiles), 1, 1),
        block=(32 * warps, 1, 1),
        max_number_threads=(32 * MAX_WARPS, 1, 1),
        stream=stream,
    )
