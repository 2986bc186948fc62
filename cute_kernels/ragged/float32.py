"""The float32 kernel on ragged batches: `float32/forward.py`'s turns, on one split of a `PackedTile`."""

from dataclasses import dataclass
from typing import Any

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from ..common.access import View, follow_previous_kernel
from ..float32.block import Block, opaque
from ..float32.forward import launch_options, take_turns
from ..float32.pairs import FLOAT_BYTES, PairedTile
from ..float32.softmax import ExactSoftmax
from ..instances import Float32Forward, Float32Ragged
from .arguments import Ragged
from .packed import PackedTile


@dataclass(frozen=True, kw_only=True)
class GatheredTile(PairedTile):
    tile: PackedTile
    view: View
    is_query: bool

    def address_of(self, row: Int32, column: Int32) -> Int64:
        find = self.tile.query_address if self.is_query else self.tile.key_address
        return find(self.view, row) + Int64(column) * FLOAT_BYTES


@dataclass(frozen=True)
class RaggedBlock(Block):
    tile: PackedTile

    @staticmethod
    def of(config: Float32Forward, tile: PackedTile) -> "RaggedBlock":
        dense = Block.at(config, tile.dense(), Int32(0), Int32(0), tile.tile.row)
        fields: dict[str, Any] = vars(dense) | {"options": tile.for_own_rows(dense.options), "tile": tile}
        for name in "qkv":
            fields[name] = GatheredTile(
                **vars(fields[name]), tile=tile, view=getattr(tile.args, name), is_query=name == "q"
            )
        return RaggedBlock(**fields)

    def located_again(self) -> "RaggedBlock":
        args, tile_index = self.tile.args, opaque(cute.arch.block_idx()[0])
        return RaggedBlock.of(
            self.config,
            PackedTile.of(self.config, args, tile_index, args.tile_list.entry(self.config, args.batch, tile_index)),
        )

    def store(self, softmax: ExactSoftmax) -> None:
        """Steps of more than 16 keys leave no registers to keep the output's place."""
        tile, warp_row = (self.located_again() if self.config.tile_keys > 16 else self).tile, self.warp_row
        tile.store(softmax.output, softmax.close(tile.sinks(warp_row)), warp_row)


@cute.kernel
def attention_ragged_float32(config: cutlass.Constexpr[Float32Ragged], args: Ragged) -> None:
    follow_previous_kernel(config.arch)
    tile_index = cute.arch.block_idx()[0]
    entry = args.tile_list.entry(config, args.batch, tile_index)
    if tile_index < args.tile_list.tile_count(config, args.batch):
        take_turns(RaggedBlock.of(config, PackedTile.of(config, args, tile_index, entry)))


def start(config: Float32Ragged, args: Ragged, stream: cuda.CUstream) -> None:
    options = launch_options(config, Int32(args.blocks))
    attention_ragged_float32(config, args).launch(**options, stream=stream, use_pdl=config.arch != "8.0")
