"""The Hopper kernel on ragged batches. `sm90/forward.py` has its warps, shared memory and barriers.

Here all four warps of the first warpgroup produce (`sm90_producers`), and one more barrier, `turn`, paces them.
"""

from dataclasses import dataclass, replace

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, GridConstant, Int32, Int64
from cutlass.experimental.cuda import TensorMap

from ..common.access import follow_previous_kernel, store
from ..common.fragments import ELEMENT_BYTES, ROWS, WARP_ROWS, by_rows, element_type, first_column, first_row, select
from ..common.options import Alibi, Options, rescaled, sink_of
from ..common.output import PackedStore, normalize
from ..common.softmax import Softmax
from ..common.visibility import Visibility
from ..instances import WARPGROUP_ROWS, Sm90Ragged
from ..sm90 import cluster
from ..sm90.forward import GENERAL_REGISTERS, REGISTERS, launch_options, set_up
from ..sm90.forward_consumer import Consumer
from ..sm90.forward_memory import WARPS_PER_GROUP, Layouts, RaggedWork
from . import boxes
from .arguments import Ragged, spoiled
from .sm90_producers import Producers, rows_box, visibility_of


@dataclass(frozen=True)
class RaggedConsumer(Consumer):
    ragged: Ragged

    def _visibility(self, work: RaggedWork) -> Visibility:
        return visibility_of(self.ragged, work)

    def _options(self, work: RaggedWork, warp_row: Int32) -> Options:
        options = Consumer._options(self, work, warp_row)
        if not self.config.general:
            return options
        slope, centre = self.ragged.slope(work.sequence, work.head), work.keys - work.queries + warp_row + first_row()
        return replace(options, alibi=Alibi(self.ragged.slopes != 0, (slope, slope), (centre, centre + 8)))

    @cute.jit
    def _store(self, work: RaggedWork, output: cute.Tensor, softmax: Softmax) -> None:
        """The branches spare short tiles a tenth of their epilogue."""
        warp_row = work.row + self.warp * WARP_ROWS
        scale = Float32(1.0) if cutlass.const_expr(self.config.general) else self.args.scale
        factors, lses = softmax.finish(scale)
        if (self.args.sinks != 0) | (work.broken != 0):
            factors, lses = softmax.finish_beside(spoiled(sink_of(self.args, work.head), work.broken != 0), scale)
        factors = self._output_factors(work, factors)
        self._store_out(work, warp_row, by_rows(output), factors)
        if self.ragged.outputs.lse.address != 0:
            self._store_lse(work, warp_row, lses)

    def _output_factors(self, work: RaggedWork, factors: list[Float32]) -> list[Float32]:
        return rescaled(self.config, self.args, factors)

    def _store_out(self, work: RaggedWork, warp_row: Int32, output: cute.Tensor, factors: list[Float32]) -> None:
        self._store_rounded(work, warp_row, normalize(output, factors, element_type(self.config.dtype)))

    def _store_rounded(self, work: RaggedWork, warp_row: Int32, packed: cute.Tensor) -> None:
        out, lane = self.ragged.outputs.out, PackedStore.of_lane()
        if self.config.staged_output:
            self._store_staged(packed, rows_box(out, work, warp_row, WARP_ROWS))
            return
        for row, (place, present) in enumerate(_own_rows(work, warp_row)):
            address = out.rows().at(*place, ELEMENT_BYTES) + Int64(lane.column * ELEMENT_BYTES)
            lane.store_row(packed, row, address, select(present, Int32(out.columns) - lane.column, Int32(0)))

    def _store_lse(self, work: RaggedWork, warp_row: Int32, lses: list[Float32]) -> None:
        for lse, (place, present) in zip(lses, _own_rows(work, warp_row), strict=True):
            store("global", self.ragged.outputs.lse.rows().at(*place, 4), [lse], present & (first_column() == 0))


def _own_rows(work: RaggedWork, warp_row: Int32) -> list[tuple[tuple[Int32, Int32, Int32], Boolean]]:
    """Return where this thread's rows lie, and whether they exist."""
    queries = (warp_row + first_row() + 8 * row for row in range(ROWS))
    return [((work.sequence, work.first_query + query, work.head), query < work.queries) for query in queries]


@cute.kernel
def attention_ragged(
    config: cutlass.Constexpr[Sm90Ragged],
    q_map: GridConstant[TensorMap],
    k_map: GridConstant[TensorMap],
    v_map: GridConstant[TensorMap],
    out_map: GridConstant[TensorMap],
    args: Ragged,
) -> None:
    warp, memory = set_up(config, (q_map, k_map, v_map))
    if cutlass.const_expr(config.deep):
        out = args.outputs.out.from_column(cluster.rank() * config.value_dim, ELEMENT_BYTES)
        args = args._replace(outputs=args.outputs._replace(out=out))
    follow_previous_kernel(config.arch)
    registers = registers_of(config)
    if warp < WARPS_PER_GROUP:
        cute.arch.setmaxregister_decrease(registers[0])
        Producers(config, memory, q_map, k_map, v_map, args).run(warp)
    else:
        cute.arch.setmaxregister_increase(registers[1])
        RaggedConsumer(config, memory, out_map, args.dense(), warp - WARPS_PER_GROUP, args).run()


def registers_of(config: Sm90Ragged) -> tuple[int, int]:
    return GENERAL_REGISTERS if config.warpgroups == 2 else REGISTERS[config.warpgroups]


def describe_all(args: Ragged, layouts: Layouts) -> list[TensorMap]:
    heads, box_rows = args.outputs.heads, Int32(args.box_rows)
    return [
        boxes.describe(args.q, heads, layouts.q, WARPGROUP_ROWS),
        boxes.describe(args.k, heads // args.group.value, layouts.k, box_rows),
        boxes.describe(args.v, heads // args.group.value, layouts.v, box_rows),
        boxes.describe(args.outputs.out, heads, layouts.out, WARP_ROWS),
    ]


def start(config: Sm90Ragged, args: Ragged, stream: cuda.CUstream) -> None:
    attention_ragged(config, *describe_all(args, Layouts.of(config)), args).launch(
        **launch_options(config, Int32(args.blocks), args.q.columns, args.v.columns), stream=stream, use_pdl=True
    )
