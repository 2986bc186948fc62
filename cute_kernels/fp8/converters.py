"""The two warps that pass e4m3 tiles from where TMA left them to where the tensor cores read them.

For 16-bit products, one widens K and the other V. For FP8 products, each transposes half of V's keys. Within every 16
keys it also brings them into the order in which a lane holds its scores, so the weights need no shuffle.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32

from ..common.access import load_shared_vector, store
from ..common.fragments import select
from ..common.tiles import Shared, load_matrices, store_matrices
from ..instances import Sm90Fp8
from ..sm90.forward_memory import CONVERTING_WARPS, Layouts, Memory
from ..sm90.pipeline import Pipeline
from .numbers import permute, widen

# A warp takes 16 keys by 32 channels with each load, and has registers for so many loads.
BLOCK_KEYS, BLOCK_CHANNELS, LOADS_AT_ONCE = 16, 32, 4
EVEN_BYTES, ODD_BYTES = 0x6420, 0x7531
ONES = 0x38383838


@dataclass(frozen=True)
class Converter:
    config: Sm90Fp8
    memory: Memory
    warp: Int32

    @cute.jit
    def run(self) -> None:
        source, target, filled, filling = self._ends()
        if cutlass.const_expr(self.config.native):
            self._store_ones(target)
        done, use = Uint32(0), Uint32(0)
        work = self.memory.receive(done)
        while work.key_tiles > 0:
            for _ in cutlass.range(work.key_tiles, unroll=1):
                filled.wait_full(use)
                filling.wait_empty(use)
                self._convert(source.in_stage(filled.stage(use)), target.in_stage(filling.stage(use)))
                cute.arch.fence_view_async_shared()
                cute.arch.sync_warp()
                filled.release(use)
                filling.publish(use, cute.arch.lane_idx() == 0)
                use += 1
            done += 1
            work = self.memory.receive(done)

    def _ends(self) -> tuple[Shared, Shared, Pipeline, Pipeline]:
        """K and V have the same layouts where both are converted."""
        layouts, memory = Layouts.of(self.config), self.memory
        if self.config.native:
            tiles = (Shared(layouts.raw_v, memory.raw_v), Shared(layouts.v, memory.v))
            return *tiles, memory.raw_v_pipeline, memory.v_pipeline
        own = partial(select, self.warp == 0)
        return (
            Shared(layouts.raw_v, own(memory.raw_k, memory.raw_v)),
            Shared(layouts.v, own(memory.k, memory.v)),
            Pipeline(own(memory.raw_k_pipeline.address, memory.raw_v_pipeline.address), layouts.raw_v.stages),
            Pipeline(own(memory.k_pipeline.address, memory.v_pipeline.address), layouts.v.stages),
        )

    def _store_ones(self, values: Shared) -> None:
        """V gets further channels of ones, whose products are the row sums."""
        own = (self.warp * 32 + cute.arch.lane_idx()) * 16
        for stage in range(values.layout.stages):
            store("shared", values.in_stage(stage).from_row(self.config.value_dim).address + own, [Int32(ONES)] * 4)

    @cute.jit
    def _convert(self, source: Shared, target: Shared) -> None:
        keys = self.config.tile_keys
        if cutlass.const_expr(self.config.native):
            for key in cutlass.range(self.warp * BLOCK_KEYS, keys, CONVERTING_WARPS * BLOCK_KEYS, unroll=1):
                self._transpose(source, target, key)
        else:
            for key in cutlass.range(0, keys, BLOCK_KEYS, unroll=1):
                self._widen(source.from_row(key), target.from_row(key))

    def _widen(self, source: Shared, target: Shared) -> None:
        lane = cute.arch.lane_idx()

        def write(block: int, words: list[Int32]) -> None:
            for half in range(2):
                offset = target.layout.offset(lane & 15, (lane >> 4) * 32, BLOCK_CHANNELS * block + 8 * half)
                pairs = [x for word in words[2 * half : 2 * half + 2] for x in widen(word, self.config.arch)]
                store("shared", target.address + offset, pairs)

        self._each_block(source, lambda address: load_shared_vector(address, Int32), write)

    def _transpose(self, source: Shared, target: Shared, key: Int32) -> None:
        """Half of a matrix's rows are even channels and half are odd, so that they lie in different banks."""
        lane = cute.arch.lane_idx()
        selectors = [
            select(lane < 16, Int32(a), Int32(b)) for a, b in ((EVEN_BYTES, ODD_BYTES), (ODD_BYTES, EVEN_BYTES))
        ]
        channel = (lane & 16) + 2 * (lane & 7) + ((lane >> 3 ^ lane >> 2) & 1)
        address = target.address + target.layout.offset(channel, key)

        def write(block: int, words: list[Int32]) -> None:
            rows = [permute(words[first], words[first + 1], selector) for first in (0, 2) for selector in selectors]
            store_matrices(address + block * BLOCK_CHANNELS * target.layout.swizzle_bytes, rows)

        self._each_block(source.from_row(key), lambda address: load_matrices(address, transposed=True), write)

    def _each_block(
        self, source: Shared, read: Callable[[Int32], list[Int32]], write: Callable[[int, list[Int32]], None]
    ) -> None:
        count = self.config.value_dim // BLOCK_CHANNELS
        for first in range(0, count, LOADS_AT_ONCE):
            blocks = range(first, min(first + LOADS_AT_ONCE, count))
            loaded = [read(source.address + source.layout.matrix_offset(0, block)) for block in blocks]
            for block, words in zip(blocks, loaded, strict=True):
                write(block, words)
