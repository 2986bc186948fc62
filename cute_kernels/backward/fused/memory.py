"""The fused kernel's shared memory.

K | V | stages of Q | stages of grad_out | dS | P | P in float32 | the recyclers' pieces | stages of the terms |
stages of a mask's `Notes` | the `Work` that K and V belong to | a `Pipeline` for each of `Memory`'s

Only a wide kernel keeps P here. The others have two buffers of dSᵀ, and one pipeline for both Q and grad_out.
"""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Uint32

from ...common.access import load_shared_vector
from ...common.fragments import element_type
from ...common.tiles import Shared, TileLayout, shared_base, shared_total
from ...instances import WARPGROUP_ROWS, FusedBackward
from ...masks.notes import Notes
from ...sm90.pipeline import Pipeline
from ..arguments import Backward
from ..block import Block
from .scratch import PIECE_BYTES, PIECE_COLUMNS, VECTOR_BYTES, WARPGROUPS, WARPS, terms_bytes

RECYCLERS = 2
# The reporter frees a tile's work only after it has seen the tile before, so the consumers are at most so far ahead.
ADDED_STAGES = 2


class Work(NamedTuple):
    sequence: Int32
    head: Int32  # of the gradients
    row: Int32  # the first key, or -1 at the end
    origin: Int32  # where the sums of the sequence's first slot would lie, in its first head

    def block(self, config: FusedBackward, args: Backward) -> Block:
        return Block.at(config, args, "kv", self.sequence, self.head, self.row)


def staged_pieces(config: FusedBackward) -> int:
    """Return how many pieces each recycler stages in shared memory."""
    return 1 if config.wide else 3


def panel_of(tile: Shared, index: Int32 | int, stage: Int32 | int = 0) -> Shared:
    """Up to 64 columns of one stage, to be summed over its rows."""
    layout = replace(tile.layout, columns=min(tile.layout.columns, PIECE_COLUMNS), stages=1)
    return Shared(layout, tile.address + stage * tile.layout.stage_bytes + index * layout.panel_bytes, transposed=True)


def _layouts(config: FusedBackward) -> list[TileLayout]:
    """Return the layouts of K, V, Q, grad_out, dS and P."""
    streamed = TileLayout(element_type(config.dtype), config.step_queries, config.head_dim)
    if config.wide:
        owned, scores = replace(streamed, rows=config.tile_rows), replace(streamed, columns=config.tile_rows)
        grad_out = replace(streamed, stages=1 + (config.head_dim < 256))
        return [owned, owned, replace(streamed, stages=2), grad_out, scores, scores]
    owned = replace(streamed, rows=WARPGROUP_ROWS, stages=WARPGROUPS)
    grads = replace(owned, columns=config.step_queries, stages=2 * WARPGROUPS)
    return [owned, owned, *[replace(streamed, stages=3)] * 2, grads, replace(grads, stages=0)]


def _pipeline_stages(config: FusedBackward) -> tuple[int, ...]:
    _, _, q, grad_out, _, weights = _layouts(config)
    return 1, 1, ADDED_STAGES, q.stages, grad_out.stages * config.wide, weights.stages


def _notes(config: FusedBackward, address: Int32) -> Notes:
    return Notes(
        address, _layouts(config)[2].stages * config.masked, config.tile_rows, config.step_queries, by_keys=True
    )


def _regions(config: FusedBackward) -> list[int]:
    layouts = _layouts(config)
    pieces, terms = RECYCLERS * staged_pieces(config) * PIECE_BYTES, layouts[2].stages * terms_bytes(config)
    others = (pieces, terms, _notes(config, Int32(0)).bytes, VECTOR_BYTES * (1 + config.masked))
    return [*(x.bytes for x in layouts), 2 * layouts[-1].bytes, *others, *map(Pipeline.bytes, _pipeline_stages(config))]


@dataclass(frozen=True)
class Memory:
    config: FusedBackward
    owned: tuple[Shared, ...]  # K and V; unless wide, a stage is a warpgroup's
    streamed: tuple[Shared, ...]  # Q and grad_out
    grads: Shared  # unless wide, a stage is a warpgroup's, in one of the two buffers
    weights: Shared
    passed: Int32  # P in float32
    pieces: Int32
    all_terms: Int32
    notes: Notes
    work: Int32  # with a mask, the number of its steps follows
    owned_pipeline: Pipeline  # K, V and their work
    grads_pipeline: Pipeline  # unless wide, only its `empty` barrier, at which the consumers meet
    added_pipeline: Pipeline  # only its `empty` barrier; the consumers arrive once a tile's sums are added
    pipeline: Pipeline  # Q and the terms
    grad_out_pipeline: Pipeline
    weights_pipeline: Pipeline

    @staticmethod
    def layouts(config: FusedBackward) -> list[TileLayout]:
        """Return the layouts of K, V, Q and grad_out."""
        return _layouts(config)[:4]

    @staticmethod
    def size(config: FusedBackward) -> int:
        return shared_total(config, _regions(config))

    @staticmethod
    def of(config: FusedBackward) -> "Memory":
        starts = accumulate(_regions(config)[:-1], initial=shared_base())
        k, v, q, grad_out, grads, weights = (Shared(layout, next(starts)) for layout in _layouts(config))
        passed, pieces, terms, notes, work = (next(starts) for _ in range(5))
        pipelines = (Pipeline(*pair) for pair in zip(starts, _pipeline_stages(config), strict=True))
        others = (passed, pieces, terms, _notes(config, notes), work)
        return Memory(config, (k, v), (q, grad_out), grads, weights, *others, *pipelines)

    def initialize(self) -> None:
        self.owned_pipeline.initialize(WARPS + 1)
        for pipeline in (self.grads_pipeline, self.weights_pipeline):
            pipeline.initialize(WARPS, WARPS // WARPGROUPS)
        for pipeline in (self.added_pipeline, self.pipeline, self.grad_out_pipeline):
            pipeline.initialize(WARPS)

    def receive(self, use: Uint32) -> Work:
        """A whole warp must call this."""
        self.owned_pipeline.wait_full(use)
        return Work(*map(cute.arch.make_warp_uniform, load_shared_vector(self.work, Int32)))

    def staged(self, recycler: Int32, use: Int32) -> Int32:
        count = staged_pieces(self.config)
        return self.pieces + (recycler * count + Int32(Uint32(use) % count)) * PIECE_BYTES

    def terms(self, use: Uint32) -> Int32:
        return self.all_terms + self.pipeline.stage(use) * terms_bytes(self.config)
