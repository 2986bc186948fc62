"""The fused kernel's shared memory.

K | V | stages of Q | stages of grad_out | two buffers of dSᵀ | the recyclers' pieces | stages of the terms | the `Work`
that K and V belong to | barriers: a `Ring` for K, V and their work, one for dSᵀ, one for added tiles, and one for the
stages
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
from ...sm90.ring import Ring
from .scratch import PIECE_BYTES, VECTOR_BYTES, WARPS, terms_bytes

WARPGROUPS = FusedBackward.tile_rows // WARPGROUP_ROWS
STAGES = 3
RECYCLERS, STAGED_PIECES = 2, 3
# The reporter frees a tile's work only after it has seen the tile before, so the consumers are at most so far ahead.
ADDED_STAGES = 2


class Work(NamedTuple):
    sequence: Int32
    head: Int32
    row: Int32  # the first key, or -1 at the end
    origin: Int32  # where the sums of the sequence's first slot would lie, in its first head


def _layouts(config: FusedBackward) -> list[TileLayout]:
    owned = TileLayout(element_type(config.dtype), WARPGROUP_ROWS, config.head_dim, WARPGROUPS)
    grads = replace(owned, columns=config.step_queries, stages=2 * WARPGROUPS)
    return [owned] * 2 + [replace(owned, rows=config.step_queries, stages=STAGES)] * 2 + [grads]


def _regions(config: FusedBackward) -> list[int]:
    tiles, rings = (x.bytes for x in _layouts(config)), map(Ring.bytes, (1, 1, ADDED_STAGES, STAGES))
    return [*tiles, RECYCLERS * STAGED_PIECES * PIECE_BYTES, STAGES * terms_bytes(config), VECTOR_BYTES, *rings]


@dataclass(frozen=True)
class Memory:
    config: FusedBackward
    owned: tuple[Shared, ...]  # K and V; a stage is a warpgroup's
    streamed: tuple[Shared, ...]  # Q and grad_out
    grads: Shared  # a stage is a warpgroup's, in one of the two buffers
    pieces: Int32
    all_terms: Int32
    work: Int32
    owned_ring: Ring
    grads_ring: Ring  # only its `freed` barrier, at which the consumers meet
    added_ring: Ring  # likewise; they arrive once a tile's sums are added
    ring: Ring

    @staticmethod
    def layouts(config: FusedBackward) -> list[TileLayout]:
        """Of K, V, Q and grad_out."""
        return _layouts(config)[:4]

    @staticmethod
    def size(config: FusedBackward) -> int:
        return shared_total(config, _regions(config))

    @staticmethod
    def of(config: FusedBackward) -> "Memory":
        starts = accumulate(_regions(config)[:-1], initial=shared_base())
        *addresses, pieces, terms, work, owned, met, added, ring = starts
        k, v, q, grad_out, grads = (Shared(*pair) for pair in zip(_layouts(config), addresses, strict=True))
        rings = (Ring(owned, 1), Ring(met, 1), Ring(added, ADDED_STAGES), Ring(ring, STAGES))
        return Memory(config, (k, v), (q, grad_out), grads, pieces, terms, work, *rings)

    def initialize(self) -> None:
        self.owned_ring.initialize(WARPS + 1)
        for ring in (self.grads_ring, self.added_ring, self.ring):
            ring.initialize(WARPS)

    def receive(self, use: Uint32) -> Work:
        """Called by a whole warp."""
        self.owned_ring.wait_filled(use)
        return Work(*map(cute.arch.make_warp_uniform, load_shared_vector(self.work, Int32)))

    def staged(self, recycler: Int32, use: Int32) -> Int32:
        return self.pieces + (recycler * STAGED_PIECES + Int32(Uint32(use) % STAGED_PIECES)) * PIECE_BYTES

    def terms(self, use: Uint32) -> Int32:
        return self.all_terms + self.ring.stage(use) * terms_bytes(self.config)
