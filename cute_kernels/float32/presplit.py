"""K and V split ahead of time, for when many tiles of rows read them.

A tile is stored as it lies in shared memory, followed by its rows' sizes, so two bulk copies move it. Each key
tile of each head has one for K, and then one for V.
"""

from dataclasses import replace

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from ..common.access import copy_bulk
from ..common.arguments import Forward
from ..common.tiles import TileLayout, shared_base
from ..instances import Float32Forward
from .pairs import FLOAT_BYTES, PairedTile

THREADS = 256


def _tile_count(config: Float32Forward, args: Forward) -> Uint32:
    return Uint32(args.visibility.keys + (config.tile_keys - 1)) // config.tile_keys


def _pieces(tile: PairedTile, presplit_tile: Int64) -> list[tuple[Int32, Int64, int]]:
    """List where each piece lies in shared and in global memory, and its bytes."""
    parts = 2 * tile.layout.bytes
    return [(tile.address, presplit_tile, parts), (tile.sizes, presplit_tile + parts, tile.layout.rows * FLOAT_BYTES)]


def first_presplit_tile(config: Float32Forward, args: Forward, sequence: Int32, head: Int32) -> Int64:
    """`head` is a query head."""
    index = Uint32(sequence * args.order.heads + head) // Uint32(args.group_size) * _tile_count(config, args)
    return args.scratch + Int64(index) * (2 * config.presplit_bytes)


def load_presplit_tile(tile: PairedTile, presplit_tile: Int64, barrier: Int32) -> None:
    for piece in _pieces(tile, presplit_tile):
        copy_bulk(*piece, barrier)


def _split(config: Float32Forward, args: Forward) -> list[PairedTile]:
    """This block's K and V, into shared memory."""
    block, tiles = Uint32(cute.arch.block_idx()[0]), _tile_count(config, args)
    index, kv_heads = block // tiles, Uint32(args.order.heads) // Uint32(args.group_size)
    layout, base = TileLayout(cutlass.Float16, config.tile_keys, config.head_dim), shared_base()
    paired: list[PairedTile] = []
    for rows in (args.k, args.v):
        start = rows.at(Int32(index // kv_heads), Int32(0), Int32(index % kv_heads), FLOAT_BYTES)
        first = PairedTile(
            layout, base, base + 4 * layout.bytes, rows, start, args.visibility.keys, cute.arch.thread_idx()[0], THREADS
        )
        paired.append(replace(first.in_stage(len(paired)), marks_rows=bool(paired)))
    registers = [tile.make_registers() for tile in paired]
    for tile, values in zip(paired, registers, strict=True):
        tile.load(values, Int32(block % tiles) * config.tile_keys)
    for tile, values in zip(paired, registers, strict=True):
        tile.store(values)
    return paired


def _save(config: Float32Forward, args: Forward, tiles: list[PairedTile], when: cutlass.Boolean) -> None:
    for index, tile in enumerate(tiles):
        presplit_tile = args.scratch + (2 * Int64(cute.arch.block_idx()[0]) + index) * config.presplit_bytes
        for source, target, size in _pieces(tile, presplit_tile):
            cute.arch.inline_ptx(
                f"cp.async.bulk.global.shared::cta.bulk_group [{{$r0}}], [{{$r1}}], {size};",
                read_only_args=[target, source],
                predicate=when,
            )
    cute.arch.cp_async_bulk_commit_group()
    cute.arch.cp_async_bulk_wait_group(0)


@cute.kernel
def attention_presplit_kv(config: cutlass.Constexpr[Float32Forward], args: Forward) -> None:
    cute.arch.inline_ptx("griddepcontrol.launch_dependents;")
    tiles = _split(config, args)
    cute.arch.fence_view_async_shared()
    cute.arch.sync_threads()
    _save(config, args, tiles, cute.arch.thread_idx()[0] == 0)


def presplit_kv(config: Float32Forward, args: Forward, stream: cuda.CUstream) -> None:
    blocks = args.order.batch_heads // args.group_size * Int32(_tile_count(config, args))
    attention_presplit_kv(config, args).launch(
        grid=(blocks, 1, 1), block=(THREADS, 1, 1), smem=2 * config.presplit_bytes, stream=stream
    )
