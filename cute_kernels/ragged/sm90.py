"""The Hopper kernel on ragged batches. `sm90/forward.py` has its warps, shared memory and barriers.

Here the producer is a whole warp. It checks a sequence's pages, and each lane looks up and copies one box of keys.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Float32, GridConstant, Int32, Int64, Uint32
from cutlass.experimental.cuda import TensorMap

from ..common.access import follow_previous_kernel, store
from ..common.fragments import ELEMENT_BYTES, ROWS, WARP_ROWS, by_rows, first_row, select
from ..common.options import Alibi, KeyTiles, Options, sink_of
from ..common.output import PackedStore, normalize
from ..common.softmax import Softmax
from ..common.tiles import TileLayout
from ..common.visibility import Visibility
from ..instances import WARPGROUP_ROWS, Sm90Ragged
from ..sm90 import tma
from ..sm90.forward import GENERAL_REGISTERS, REGISTERS, launch_options, set_up
from ..sm90.forward_consumer import Consumer
from ..sm90.forward_memory import WARPS_PER_GROUP, Layouts, RaggedWork
from ..sm90.forward_producer import Producer
from ..sm90.ring import Ring
from . import boxes
from .arguments import Ragged, View, spoiled


class Job(NamedTuple):
    """A `RaggedWork`, and where its keys lie."""

    sequence: Int32
    head: Int32
    row: Int32
    key_tiles: Int32
    first_query: Int32
    queries: Int32
    keys: Int32
    broken: Int32
    slot: Int32
    first_key: Int32


def _visibility(args: Ragged, work: RaggedWork | Job) -> Visibility:
    return args.batch.visibility(work.queries, work.keys, work.keys - work.queries)


def _rows_box(view: View, work: RaggedWork | Job, row: Int32, rows: int) -> tma.Coordinates:
    return boxes.locate(view, work.sequence, work.first_query + row, work.head, work.queries - row, rows)


@dataclass(frozen=True)
class RaggedProducer(Producer):
    ragged: Ragged
    tickets: Int32

    @cute.jit
    def _next_ticket(self, worker: Int32, workers: Int32, done: Uint32) -> Int32:
        drawn = Int32(0)
        if cute.arch.lane_idx() == 0:
            counter = cute.make_ptr(Int32, self.ragged.works.listed + 4, cutlass.AddressSpace.gmem)
            drawn = cute.arch.atomic_add(counter, Int32(1), sem="relaxed", scope="gpu")
        return workers + cute.arch.make_warp_uniform(drawn)

    @cute.jit
    def _announce(self, ticket: Int32, done: Uint32) -> Job:
        job = Job(*[Int32(0)] * len(Job._fields))
        if ticket < self.tickets:
            job = self._locate(ticket)
            with cute.arch.elect_one():
                self._prefetch_q(job)
        with cute.arch.elect_one():
            self.memory.send(done, RaggedWork(*job[: len(RaggedWork._fields)]))
        cute.arch.sync_warp()
        return job

    def _locate(self, ticket: Int32) -> Job:
        config, works, batch = self.config, self.ragged.works, self.ragged.batch
        tile = works.tile(config, batch, ticket, works.entry(config, batch, ticket))
        span = tile.span
        sizes = (span.first_query, span.queries, span.keys, Int32(batch.is_broken(span)), span.slot, span.first_key)
        job = Job(span.sequence, tile.head, tile.row, Int32(0), *sizes)
        return job._replace(key_tiles=self._key_tiles(job).count)

    def _key_tiles(self, job: Job) -> KeyTiles:
        return KeyTiles.of(
            self.config, self.ragged.dense(_visibility(self.ragged, job)), job.sequence, job.head, job.row
        )

    def _q_position(self, job: Job, warpgroup: int) -> tma.Coordinates:
        return _rows_box(self.ragged.q, job, job.row + warpgroup * WARPGROUP_ROWS, WARPGROUP_ROWS)

    @cute.jit
    def _load_q(self, job: Job, use: Uint32) -> None:
        with cute.arch.elect_one():
            Producer._load_q(self, job, use)
        cute.arch.sync_warp()

    def _load_k(self, job: Job, head: Int32, tile: Int32, use: Uint32) -> None:
        layout, memory = Layouts.of(self.config).k, self.memory
        self._fill(self.k_map, layout, self._key_box(self.ragged.k, job, head, tile), memory.k, memory.k_ring, use)

    def _load_v(self, job: Job, head: Int32, tile: Int32, use: Uint32) -> None:
        layout, memory = Layouts.of(self.config).v, self.memory
        self._fill(self.v_map, layout, self._key_box(self.ragged.v, job, head, tile), memory.v, memory.v_ring, use)

    def _own_row(self) -> Int32:
        return cute.arch.lane_idx() * Int32(self.ragged.box_rows)

    def _key_box(self, view: View, job: Job, head: Int32, tile: Int32) -> tma.Coordinates:
        key = tile * self.config.tile_keys + self._own_row()
        block, row = self.ragged.batch.place(job.slot, job.first_key + key, key < job.keys)
        return boxes.locate(view, block, row, head, job.keys - key, Int32(self.ragged.box_rows))

    @cute.jit
    def _fill(
        self,
        source: TensorMap,
        layout: cutlass.Constexpr[TileLayout],
        at: tma.Coordinates,
        buffer: Int32,
        ring: Ring,
        use: Uint32,
    ) -> None:
        with cute.arch.elect_one():
            ring.wait_freed(use)
            ring.expect(use, layout.stage_bytes)
        cute.arch.sync_warp()
        if self._own_row() < layout.rows:
            address = buffer + ring.stage(use) * layout.stage_bytes + self._own_row() * layout.swizzle_bytes
            tma.load(source, layout, at, address, ring.filled(use))


@dataclass(frozen=True)
class RaggedConsumer(Consumer):
    ragged: Ragged

    def _visibility(self, work: RaggedWork) -> Visibility:
        return _visibility(self.ragged, work)

    def _options(self, work: RaggedWork, warp_row: Int32) -> Options:
        options = Consumer._options(self, work, warp_row)
        if not self.config.general:
            return options
        slope, centre = self.ragged.slope(work.sequence, work.head), work.keys - work.queries + warp_row + first_row()
        return replace(options, alibi=Alibi(self.ragged.slopes != 0, (slope, slope), (centre, centre + 8)))

    def _store(self, work: RaggedWork, output: cute.Tensor, softmax: Softmax) -> None:
        out, lse = self.ragged.outputs[:2]
        warp_row, scale = work.row + self.warp * WARP_ROWS, Float32(1.0) if self.config.general else self.args.scale
        factors, lses = softmax.finish_beside(spoiled(sink_of(self.args, work.head), work.broken != 0), scale)
        packed, lane = normalize(by_rows(output), factors, softmax.dtype), PackedStore.of_lane()
        if self.config.staged_output:
            self._store_staged(packed, _rows_box(out, work, warp_row, WARP_ROWS))
        for row in range(ROWS):
            query = warp_row + first_row() + 8 * row
            place, present = (work.sequence, work.first_query + query, work.head), query < work.queries
            if not self.config.staged_output:
                address = out.rows().at(*place, ELEMENT_BYTES) + Int64(lane.column * ELEMENT_BYTES)
                lane.store_row(packed, row, address, select(present, Int32(out.columns) - lane.column, Int32(0)))
            store("global", lse.rows().at(*place, 4), [lses[row]], (lse.address != 0) & present & (lane.column == 0))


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
    follow_previous_kernel(config.arch)
    registers = GENERAL_REGISTERS if cutlass.const_expr(config.warpgroups == 2) else REGISTERS[config.warpgroups]
    if warp < WARPS_PER_GROUP:
        cute.arch.setmaxregister_decrease(registers[0])
        if warp == 0:
            tickets = args.works.tickets(config, args.batch)
            RaggedProducer(config, memory, q_map, k_map, v_map, args.dense(), args, tickets).run()
    else:
        cute.arch.setmaxregister_increase(registers[1])
        RaggedConsumer(config, memory, out_map, args.dense(), warp - WARPS_PER_GROUP, args).run()


def start(config: Sm90Ragged, args: Ragged, stream: cuda.CUstream) -> None:
    layouts, heads, box_rows = Layouts.of(config), args.outputs.heads, Int32(args.box_rows)
    attention_ragged(
        config,
        boxes.describe(args.q, heads, layouts.q, WARPGROUP_ROWS),
        boxes.describe(args.k, heads // args.group.value, layouts.k, box_rows),
        boxes.describe(args.v, heads // args.group.value, layouts.v, box_rows),
        boxes.describe(args.outputs.out, heads, layouts.out, WARP_ROWS),
        args,
    ).launch(**launch_options(config, Int32(args.blocks)), stream=stream, use_pdl=True)
