"""The Hopper kernel of `ragged/sm90.py`, for K and V in e4m3. It comes in two kinds.

With Q in 16 bits, K and V are widened to float16 in shared memory, and the consumers are the usual ones.
With Q in e4m3, both products run on the FP8 tensor cores (`sm90_consumer.py`). Those need V transposed.

Warps
    The first finds the block's tiles and loads their Q. The second loads K and V. Two more convert (`converters.py`).

Shared memory
    It also has stages of V's bytes as TMA brings them, and of K's if those are converted. Each has its own `Pipeline`.

Two blocks may share a tile (`sm90/pair.py`). TMA and the tiles' layouts count two bytes as one value.
"""

from dataclasses import dataclass

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Float32, GridConstant, Int32, Int64
from cutlass.experimental.cuda import TensorMap

from ..common.access import follow_previous_kernel
from ..common.tiles import Shared
from ..instances import Sm90Fp8
from ..ragged.arguments import Ragged
from ..ragged.sm90 import describe_all, registers_of
from ..ragged.sm90_producers import Producers, Stream
from ..sm90 import cluster
from ..sm90.forward import launch_options, set_up
from ..sm90.forward_memory import WARPS_PER_GROUP, Layouts, Memory
from .converters import Converter
from .descales import Descales
from .sm90_consumer import Fp8Consumer, WidenedConsumer


@dataclass(frozen=True)
class Fp8Producers(Producers):
    config: Sm90Fp8

    @cute.jit
    def run(self, warp: Int32) -> None:
        if warp == 0:
            self._find_tiles(loads_queries=True)
        elif warp == 1:
            self._load_keys(self._streams(), True)
        else:
            Converter(self.config, self.memory, warp - 2).run()

    def _streams(self) -> tuple[Stream, Stream]:
        layouts, memory = Layouts.of(self.config), self.memory
        keys = (Shared(layouts.raw_k, memory.raw_k), memory.raw_k_pipeline)
        if self.config.native:
            keys = (Shared(layouts.k, memory.k), memory.k_pipeline)
        values = (Shared(layouts.raw_v, memory.raw_v), memory.raw_v_pipeline)
        return Stream(self.k_map, self.args.k, *keys), Stream(self.v_map, self.args.v, *values)


@cute.kernel
def attention_fp8(
    config: cutlass.Constexpr[Sm90Fp8],
    q_map: GridConstant[TensorMap],
    k_map: GridConstant[TensorMap],
    v_map: GridConstant[TensorMap],
    out_map: GridConstant[TensorMap],
    descales: Descales,
    q_kind: Int64,
    args: Ragged,
) -> None:
    warp, memory = set_up(config, (q_map, k_map, v_map))
    follow_previous_kernel(config.arch)
    if warp < WARPS_PER_GROUP:
        cute.arch.setmaxregister_decrease(registers_of(config)[0])
        Fp8Producers(config, memory, q_map, k_map, v_map, args).run(warp)
        _leave(config)
    else:
        cute.arch.setmaxregister_increase(registers_of(config)[1])
        _consume(config, memory, out_map, args, warp - WARPS_PER_GROUP, descales, q_kind)
        _leave(config)


def _leave(config: Sm90Fp8) -> None:
    """A block of a pair must outlive the other's arrivals at its barriers."""
    if config.tile_blocks > 1:
        cluster.meet()


def _consume(
    config: Sm90Fp8, memory: Memory, out_map: TensorMap, args: Ragged, warp: Int32, descales: Descales, q_kind: Int64
) -> None:
    consumer, q_unit = Fp8Consumer if config.native else WidenedConsumer, cute.make_rmem_tensor(1, Float32)
    q_unit.fill(1.0)
    consumer(config, memory, out_map, args.dense(), warp, args, descales, q_kind, q_unit).run()


def start(config: Sm90Fp8, descales: Descales, q_kind: Int64, args: Ragged, stream: cuda.CUstream) -> None:
    args = args._replace(**{name: getattr(args, name).in_pairs() for name in ("qkv" if config.native else "kv")})
    layouts = Layouts.of(config)
    maps = describe_all(args, layouts._replace(k=layouts.raw_k, v=layouts.raw_v))
    attention_fp8(config, *maps, descales, q_kind, args).launch(
        **launch_options(config, Int32(args.blocks)), stream=stream, use_pdl=True
    )
