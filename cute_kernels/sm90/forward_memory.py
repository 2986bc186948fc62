"""The forward kernel's shared memory."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32

from ..common.access import load_shared_vector, store
from ..common.fragments import WARP_ROWS, element_type
from ..common.tiles import TileLayout, shared_base, shared_total
from ..instances import BIASED, SPARSE, WARPGROUP_ROWS, Sm90Forward, Sm90Fp8
from ..masks.notes import Notes
from ..masks.staging import buffer_bytes
from .cluster import Exchange
from .pair import NUMBER_BYTES, PairPipeline
from .pipeline import Pipeline

WARPS_PER_GROUP = WARPGROUP_ROWS // WARP_ROWS
WORK_STAGES = 2
LOADING_WARPS = 3  # of a ragged kernel
CONVERTING_WARPS = 2  # of those, in a kernel for e4m3
SUM_CHANNELS = 8  # that such a kernel adds to V, for the row sums


class Work(NamedTuple):
    """Names one block's tile. A `key_tiles` of 0 ends the kernel.

    As it is sent, the low bits of `row` count the last warpgroups that a cut leaves idle, so it fits one vector.
    """

    sequence: Int32
    head: Int32
    row: Int32
    key_tiles: Int32


class RaggedWork(NamedTuple):
    """Adds to `Work` what the other warps must know of the sequence."""

    sequence: Int32
    head: Int32
    row: Int32
    key_tiles: Int32
    first_query: Int32
    queries: Int32
    keys: Int32
    broken: Int32
    # For the warps that load K and V:
    slot: Int32
    first_key: Int32
    key_head: Int32
    first_tile: Int32


AnyWork: TypeAlias = Any  # a `Work`, or a NamedTuple that starts with its fields


def _work_bytes(ragged: bool) -> int:
    return 4 * len((RaggedWork if ragged else Work)._fields)


class Layouts(NamedTuple):
    q: TileLayout  # each warpgroup's
    k: TileLayout
    v: TileLayout
    out: TileLayout  # each warp's
    bias: TileLayout  # it shares K's barriers
    raw_k: TileLayout  # in e4m3, before it is converted
    raw_v: TileLayout

    @staticmethod
    def of(config: Sm90Forward) -> "Layouts":
        dtype, raw_columns = element_type(config.dtype), config.head_dim // (2 if config.fp8 else 1)
        raw = TileLayout(cutlass.Float8E4M3FN, config.tile_keys, raw_columns, _raw_stages(config))
        layouts = Layouts(
            TileLayout(dtype, WARPGROUP_ROWS, config.head_dim, config.q_stages, config.deep),
            TileLayout(dtype, config.tile_keys, config.head_dim, config.k_stages, config.deep),
            TileLayout(dtype, config.tile_keys, config.value_dim, config.v_stages, config.deep),
            TileLayout(dtype, WARP_ROWS, config.value_dim),
            TileLayout(dtype, config.tile_rows, config.tile_keys, config.k_stages * (config.scope == BIASED)),
            raw,
            raw,
        )
        if not _is_native(config):
            return layouts
        return layouts._replace(
            q=replace(raw, rows=WARPGROUP_ROWS, stages=config.q_stages),
            k=replace(raw, stages=config.k_stages),
            v=TileLayout(raw.dtype, config.value_dim + SUM_CHANNELS, config.tile_keys // 2, config.v_stages),
            raw_k=replace(raw, stages=0),
        )


def _raw_stages(config: Sm90Forward) -> int:
    return config.raw_stages if isinstance(config, Sm90Fp8) else 0


def _is_native(config: Sm90Forward) -> bool:
    return isinstance(config, Sm90Fp8) and config.native


def notes_at(config: Sm90Forward, address: Int32) -> Notes:
    """A note is read after its K is released, so there is one more than K has stages."""
    return Notes(address, config.k_stages + 1, config.tile_rows, config.tile_keys, False, config.scope == SPARSE)


def _pipelines(config: Sm90Forward) -> list[Pipeline]:
    """List those of `Memory`, without their addresses."""
    shared, raw_stages = PairPipeline if config.tile_blocks > 1 else Pipeline, _raw_stages(config)
    kinds = (
        (Pipeline, config.ragged),
        (shared, config.tile_blocks > 1),
        (Pipeline, WORK_STAGES),
        (shared, config.k_stages),
        (Pipeline, config.v_stages),
        (Pipeline, raw_stages),
        (shared, raw_stages),
        (Pipeline, config.q_stages),
    )
    return [kind(0, int(stages)) for kind, stages in kinds]


def _region_sizes(config: Sm90Forward) -> list[int]:
    q, k, v, out, bias, raw_k, raw_v = (layout.bytes for layout in Layouts.of(config))
    warps = config.warpgroups * WARPS_PER_GROUP
    masks = config.stages_mask * warps * buffer_bytes(config.tile_keys)
    masks += config.noted * notes_at(config, Int32(0)).bytes
    tiles = [config.warpgroups * q, k, v, raw_k, raw_v, config.staged_output * warps * out, bias, masks]
    tiles.append(config.deep * warps * Exchange.bytes(config.tile_keys))
    return [
        *tiles,
        WORK_STAGES * _work_bytes(config.ragged),
        (config.tile_blocks > 1) * NUMBER_BYTES,
        *(Pipeline.bytes(pipeline.stages) for pipeline in _pipelines(config)[:-1]),
        config.warpgroups * Pipeline.bytes(config.q_stages),
    ]


def shared_bytes(config: Sm90Forward) -> int:
    return shared_total(config, _region_sizes(config))


@dataclass(frozen=True)
class Memory:
    """Addresses in shared memory, in their order there."""

    q: Int32
    k: Int32
    v: Int32
    raw_k: Int32
    raw_v: Int32
    out: Int32
    bias: Int32
    masks: Int32
    exchanges: Int32
    work: Int32
    drawn: Int32  # the next tile's index, in a pair of blocks
    turn_pipeline: Pipeline  # only in a ragged kernel
    drawn_pipeline: Pipeline
    work_pipeline: Pipeline
    k_pipeline: Pipeline
    v_pipeline: Pipeline
    raw_k_pipeline: Pipeline
    raw_v_pipeline: Pipeline
    q_pipelines: Pipeline  # the first warpgroup's; the others' follow
    ragged: bool

    @staticmethod
    def carve(config: Sm90Forward) -> "Memory":
        base, kinds = shared_base(), _pipelines(config)
        addresses = [base + offset for offset in accumulate([0, *_region_sizes(config)[:-1]])]
        pipelines = [replace(x, address=at) for x, at in zip(kinds, addresses[-len(kinds) :], strict=True)]
        fields: list[Any] = [*addresses[: -len(kinds)], *pipelines, config.ragged]
        return Memory(*fields)

    def initialize(self, config: Sm90Forward) -> None:
        self.turn_pipeline.initialize(1)
        self.drawn_pipeline.initialize(1)
        self.work_pipeline.initialize(config.warpgroups * WARPS_PER_GROUP + self.ragged * LOADING_WARPS)
        sharing = CONVERTING_WARPS if _is_native(config) else 1
        self.k_pipeline.initialize(config.warpgroups * WARPS_PER_GROUP)
        self.v_pipeline.initialize(config.warpgroups * WARPS_PER_GROUP, sharing)
        for pipeline in (self.raw_k_pipeline, self.raw_v_pipeline):
            pipeline.initialize(sharing)
        for warpgroup in range(config.warpgroups):
            self.q_pipeline(warpgroup).initialize(WARPS_PER_GROUP)
        Exchange.of(self.exchanges, 0, config.tile_keys).initialize(config.deep * config.warpgroups * WARPS_PER_GROUP)

    def q_pipeline(self, warpgroup: Int32 | int) -> Pipeline:
        stages = self.q_pipelines.stages
        return Pipeline(self.q_pipelines.address + warpgroup * Pipeline.bytes(stages), stages)

    def q_buffer(self, layout: TileLayout, warpgroup: Int32 | int) -> Int32:
        return self.q + warpgroup * layout.bytes

    def send(self, use: Uint32, work: Work | RaggedWork) -> None:
        self.work_pipeline.wait_empty(use)
        for done in range(0, len(work), 4):
            store("shared", self._slot(use) + 4 * done, list(work[done : done + 4]))
        self.work_pipeline.publish(use)

    def receive(self, use: Uint32) -> AnyWork:
        self.work_pipeline.wait_full(use)
        fields = [
            field
            for offset in range(0, _work_bytes(self.ragged), 16)
            for field in load_shared_vector(self._slot(use) + offset, Int32)
        ]
        # Uniform values keep the loop counters and the matrix descriptors in uniform registers.
        work = (RaggedWork if self.ragged else Work)(*(cute.arch.make_warp_uniform(field) for field in fields))
        self.work_pipeline.release(use)
        return work

    def _slot(self, use: Uint32) -> Int32:
        return self.work + self.work_pipeline.stage(use) * _work_bytes(self.ragged)
