"""The fused kernel's shared memory.

K | V | stages of Q | stages of grad_out | two buffers of dSᵀ | stages of the terms | the tile that K and V belong to |
barriers: a `Ring` for K, V and their tile, one for dSᵀ, and one for the stages
"""

from dataclasses import dataclass, replace
from itertools import accumulate

from cutlass import Int32, Uint32

from ...common.fragments import element_type
from ...common.tiles import Shared, TileLayout, shared_base, shared_total
from ...instances import WARPGROUP_ROWS, FusedBackward
from ...sm90.ring import Ring
from .scratch import VECTOR_BYTES, WARPS, terms_bytes

WARPGROUPS = FusedBackward.tile_rows // WARPGROUP_ROWS
STAGES = 3


def _layouts(config: FusedBackward) -> list[TileLayout]:
    owned = TileLayout(element_type(config.dtype), WARPGROUP_ROWS, config.head_dim, WARPGROUPS)
    grads = replace(owned, columns=config.step_queries, stages=2 * WARPGROUPS)
    return [owned] * 2 + [replace(owned, rows=config.step_queries, stages=STAGES)] * 2 + [grads]


def _regions(config: FusedBackward) -> list[int]:
    tiles = (x.bytes for x in _layouts(config))
    return [*tiles, STAGES * terms_bytes(config), VECTOR_BYTES, *map(Ring.bytes, (1, 1, STAGES))]


@dataclass(frozen=True)
class Memory:
    config: FusedBackward
    owned: tuple[Shared, ...]  # K and V; a stage is a warpgroup's
    streamed: tuple[Shared, ...]  # Q and grad_out
    grads: Shared  # a stage is a warpgroup's, in one of the two buffers
    all_terms: Int32
    work: Int32  # the sequence, the head and the first key, or -1 at the end
    owned_ring: Ring
    grads_ring: Ring  # only its `freed` barrier, at which the consumers meet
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
        *addresses, terms, work, owned, met, ring = accumulate(_regions(config)[:-1], initial=shared_base())
        k, v, q, grad_out, grads = (Shared(*pair) for pair in zip(_layouts(config), addresses, strict=True))
        rings = (Ring(owned, 1), Ring(met, 1), Ring(ring, STAGES))
        return Memory(config, (k, v), (q, grad_out), grads, terms, work, *rings)

    def initialize(self) -> None:
        for ring in (self.owned_ring, self.grads_ring, self.ring):
            ring.initialize(WARPS)

    def terms(self, use: Uint32) -> Int32:
        return self.all_terms + self.ring.stage(use) * terms_bytes(self.config)
