"""The decoding block of `ragged/sm80.py`, for K and V in e4m3. It serves any number of queries, 16 rows at a time.

K and V stay bytes in shared memory, and become float16 on their way to the tensor cores. So does Q, whatever its dtype:
each row of bfloat16 is first scaled into float16's range.

ldmatrix gives a lane four neighbouring channels of a key, where mma.sync expects two and two. So Q's channels are
stored in that order, and the output's are put back at the end.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..common.access import load_if, store
from ..common.fragments import (
    ROWS,
    by_rows,
    first_column,
    first_row,
    select,
)
from ..common.output import normalize
from ..common.tiles import Operand, load_matrices
from ..instances import E4M3_KIND, FLOAT16_KIND, Sm80Fp8
from ..ragged.arguments import Ragged
from ..ragged.packed import PackedTile
from ..ragged.sm80 import RaggedBlock, launch_options_for, take_tile
from ..sm80 import mma
from .descales import Descales
from .numbers import widen, widened_unit
from .queries import into_range, largest_finite, scaled_to_float16


@dataclass(frozen=True)
class Fp8Tile(PackedTile):
    q_kind: Int64

    def rounded(self, output: cute.Tensor, factors: list[Float32]) -> cute.Tensor:
        """Only float16 queries have a float16 output."""
        packed, others = (normalize(output, factors, dtype) for dtype in (cutlass.BFloat16, cutlass.Float16))
        for index in range(cute.size(packed)):
            packed[index] = select(self.q_kind == FLOAT16_KIND, others[index], packed[index])
        return packed


@dataclass(frozen=True)
class Fp8Block(RaggedBlock):
    descales: Descales
    q_kind: Int64
    units: cute.Tensor  # what each row's products are multiplied by

    @staticmethod
    def run_tile(config: Sm80Fp8, descales: Descales, q_kind: Int64, tile: PackedTile) -> None:
        fields: dict[str, Any] = vars(RaggedBlock.of(config, Fp8Tile(**vars(tile), q_kind=q_kind)))
        Fp8Block(**fields, descales=descales, q_kind=q_kind, units=cute.make_rmem_tensor(ROWS, Float32)).run_alone()

    def _start_queries(self) -> None:
        """They are loaded under the first keys' copies."""

    @cute.jit
    def _await_queries(self) -> tuple[Operand, ...]:
        tile = self.tile.tile
        self.units.fill(self.descales.of_scores(tile.span.sequence, tile.head) * widened_unit(self.config.arch))
        if self.q_kind == E4M3_KIND:
            self._store_queries("e4m3")
        elif self.q_kind == FLOAT16_KIND:
            self._store_queries("float16")
        else:
            self._store_queries("bfloat16")
        cute.arch.sync_warp()
        return self._read_queries()

    def _store_queries(self, dtype: str) -> None:
        target, rows = self.q.target, [self._load_query(row, 1 if dtype == "e4m3" else 2) for row in range(ROWS)]
        for row, words in enumerate(rows):
            if dtype == "e4m3":
                words = [pair for word in words for pair in widen(word, self.config.arch)]
                self.units[row] *= widened_unit(self.config.arch)
            elif dtype == "bfloat16":
                factor, unit = into_range(largest_finite(words), lanes=4)
                words = [scaled_to_float16(word, factor) for word in words]
                self.units[row] *= unit
            for index, word in enumerate(words):
                offset = target.layout.offset(first_row() + 8 * row, 2 * first_column(), 8 * index)
                store("shared", target.address + offset, [word])

    def _load_query(self, row: int, size: int) -> list[Int32]:
        """Load this lane's four of every 16 channels."""
        view, own, first = self.tile.args.q, self.row + first_row() + 8 * row, 2 * first_column()
        address = self.tile.query_address(view, own, size) + Int64(first * size)
        return [
            word
            for done in range(0, self.config.head_dim, 16)
            for present in [(own < self.tile.rows) & (Int32(view.columns) - first > done)]
            for word in load_if(present, address + done * size, Int32(0), size)
        ]

    def _gemm_qk(self, queries: tuple[Operand, ...]) -> None:
        keys, scores = self.k.target, self.bands[0].scores
        scores.fill(0.0)
        for depth in range(self.config.head_dim // 32):
            lefts = [mma.left_operand(queries[0], 2 * depth + half) for half in range(2)]
            for block in range(self.config.tile_keys // 16):
                for index, word in enumerate(
                    load_matrices(keys.address + keys.layout.matrix_offset(16 * block, depth))
                ):
                    mma.add_product(scores, 2 * block + index % 2, lefts[index // 2], widen(word, self.config.arch))
        for row in range(ROWS):
            for column in range(cute.size(by_rows(scores), [1])):
                by_rows(scores)[row, column] *= self.units[row]

    def _gemm_pv(self) -> None:
        """Of every 16 channels, the even ones go into one block of the output, and the odd ones into the next."""
        values, band = self.v.target, self.bands[0]
        for depth in range(self.config.tile_keys // 16):
            left = mma.left_operand(band.weights, depth)
            for block in range(self.config.value_dim // 32):
                words = load_matrices(values.address + values.layout.matrix_offset(16 * depth, block), transposed=True)
                for half in range(2):
                    pairs = (widen(word, self.config.arch, crossed=True) for word in words[2 * half : 2 * half + 2])
                    for parity, right in enumerate(zip(*pairs, strict=True)):
                        mma.add_product(band.output, 4 * block + 2 * half + parity, left, list(right))

    def _store(self) -> None:
        tile, output = self.tile.tile, by_rows(self.bands[0].output)
        unit = self.descales.of_output(tile.span.sequence, tile.head) * widened_unit(self.config.arch)
        lane = cute.arch.lane_idx()
        sources = [(lane & ~3) + 2 * block + (lane >> 1 & 1) for block in range(2)]
        for row in range(ROWS):
            for first in range(0, cute.size(output, [1]), 4):
                held = [output[row, first + index] for index in range(4)]
                for index in range(4):
                    choices = [cute.arch.shuffle_sync(held[index % 2 * 2 + x], sources[index // 2]) for x in range(2)]
                    output[row, first + index] = select((lane & 1) == 0, *choices) * unit
        RaggedBlock._store(self)


@cute.kernel
def attention_fp8_mma(config: cutlass.Constexpr[Sm80Fp8], descales: Descales, q_kind: Int64, args: Ragged) -> None:
    take_tile(config, args, partial(Fp8Block.run_tile, config, descales, q_kind))


def start(config: Sm80Fp8, descales: Descales, q_kind: Int64, args: Ragged, stream: cuda.CUstream) -> None:
    attention_fp8_mma(config, descales, q_kind, args).launch(**launch_options_for(config, args), stream=stream)
