"""Heads of more than 256 columns on Hopper: each block of a cluster takes a slice of every tensor's columns.

A block then has only a part of each score. The warps that have the same rows add their parts in one to three rounds. In
round n, a warp trades its sum with the block whose rank differs in bit n, so all end with the same bits.

Shared memory, for each warp: a buffer for its partner's sums | barriers

Barriers, for each warp
    full      the partner's sums have landed
    invited   one for each round: the partner's buffer is free

Whatever is sent to a block is awaited there, so no block can end too early.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32

from ..common.access import load_shared_vector
from ..common.fragments import WARP_ROWS, select
from ..instances import MAX_CLUSTER
from .pipeline import BARRIER_BYTES, wait_for_phase

MAX_ROUNDS = MAX_CLUSTER.bit_length() - 1
VECTOR_BYTES = 16
BARRIERS_BYTES = (1 + MAX_ROUNDS) * BARRIER_BYTES


def _special(name: str) -> Int32:
    return cute.arch.inline_ptx(f"mov.u32 {{$w0}}, %{name};", write_only_types=[Int32], has_side_effects=False)


def rank() -> Int32:
    return _special("cluster_ctarank")


def index() -> Int32:
    return _special("clusterid.x")


def count() -> Int32:
    return _special("nclusterid.x")


def size_for(width: int, *columns: Int32 | Int64) -> Int32:
    """Return the blocks of a cluster, which are a power of two. Each takes `width` columns."""
    widest = cutlass.max(*map(Int32, columns))
    return select(widest <= 2 * width, Int32(2), select(widest <= 4 * width, Int32(4), Int32(MAX_CLUSTER)))


def grid_for(tiles: Int32, width: int, *columns: Int32 | Int64) -> dict[str, object]:
    size = size_for(width, *columns)
    return {"grid": (tiles * size, 1, 1), "cluster": (size, 1, 1)}


def meet() -> None:
    """Wait for all threads of the cluster, whose barriers may then be used."""
    cute.arch.inline_ptx("barrier.cluster.arrive;")
    cute.arch.inline_ptx("barrier.cluster.wait;")


def in_block(address: Int32, other: Int32) -> Int32:
    instruction = "mapa.shared::cluster.u32 {$w0}, {$r0}, {$r1};"
    return cute.arch.inline_ptx(instruction, write_only_types=[Int32], read_only_args=[address, other])


def send_vector(target: Int32, barrier: Int32, values: list[Int32] | list[Float32], offset: int = 0) -> None:
    """Store four words in any block's shared memory, and count their bytes on its barrier."""
    cute.arch.inline_ptx(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
        f"[{{$r0}} + {offset}], {{{{$r2}}, {{$r3}}, {{$r4}}, {{$r5}}}}, [{{$r1}}];",
        read_only_args=[target, barrier, *values],
    )


@dataclass(frozen=True)
class Exchange:
    """Serves one warp."""

    buffer: Int32
    columns: int  # of all the fragments that are traded at once
    counts: cute.Tensor  # the sums that are done, and their rounds

    @staticmethod
    def bytes(columns: int) -> int:
        return 4 * WARP_ROWS * columns + BARRIERS_BYTES

    @staticmethod
    def of(address: Int32, warp: Int32 | int, columns: int) -> "Exchange":
        counts = cute.make_rmem_tensor(2, Uint32)
        counts.fill(0)
        return Exchange(address + warp * Exchange.bytes(columns), columns, counts)

    def initialize(self, warps: int) -> None:
        """One thread does this for so many warps, from its own on. If each warp does, synccheck overflows."""
        for warp, barrier in product(range(warps), range(1 + MAX_ROUNDS)):
            address = self._barrier(barrier) + warp * Exchange.bytes(self.columns)
            cute.arch.inline_ptx("mbarrier.init.shared.b64 [{$r0}], 1;", read_only_args=[address])

    def invite(self, turn: Int32 | int = 0, when: cutlass.Boolean | bool = True) -> None:
        """Call this once before each `add_up`. The earlier that is, the shorter the partner waits."""
        sends, size = (cute.arch.lane_idx() == 0) & when, 4 * WARP_ROWS * self.columns
        expect = f"mbarrier.arrive.expect_tx.shared.b64 _, [{{$r0}}], {size};"
        cute.arch.inline_ptx(expect, read_only_args=[self._barrier(0)], predicate=sends)
        invited = in_block(self._barrier(1 + turn), select(sends, self._partner(turn), Int32(0)))
        cute.arch.inline_ptx(
            "mbarrier.arrive.shared::cluster.b64 _, [{$r0}];", read_only_args=[invited], predicate=sends
        )

    @cute.jit
    def add_up(self, fragments: Sequence[cute.Tensor]) -> None:
        turns = cute.arch.popc(_special("cluster_nctarank") - 1)
        for turn in cutlass.range(turns, unroll=1):
            self._trade(fragments, turn)
            self.invite(turn + 1, turn + 1 < turns)
        self.counts[0] += 1

    def _trade(self, fragments: Sequence[cute.Tensor], turn: Int32) -> None:
        vectors = [(x, first) for x in fragments for first in range(0, cute.size(x), 4)]
        own = self.buffer + cute.arch.lane_idx() * VECTOR_BYTES
        target, full = (in_block(x, self._partner(turn)) for x in (own, self._barrier(0)))
        wait_for_phase(self._barrier(1 + turn), self.counts[0] & 1)
        for place, (x, first) in enumerate(vectors):
            send_vector(target, full, [x[first + each] for each in range(4)], 32 * VECTOR_BYTES * place)
        wait_for_phase(self._barrier(0), self.counts[1] & 1)
        self.counts[1] += 1
        for place, (x, first) in enumerate(vectors):
            for each, value in enumerate(load_shared_vector(own + 32 * VECTOR_BYTES * place, Float32), first):
                x[each] += value
        # The partner's next stores could overtake these loads.
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()

    def _partner(self, turn: Int32 | int) -> Int32:
        return rank() ^ (Int32(1) << turn)

    def _barrier(self, number: Int32 | int) -> Int32:
        return self.buffer + 4 * WARP_ROWS * self.columns + number * BARRIER_BYTES
