"""Two blocks of a cluster that take the same keys for different rows. Each loads half of every tile, for both.

That halves the reads from L2, which at head size 256 in FP8 take enough power to slow the clock.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Int32, Uint32

from ..common.access import load_shared
from . import cluster
from .pipeline import Pipeline

BLOCKS = 2
NUMBER_BYTES = 16


@dataclass(frozen=True)
class PairPipeline(Pipeline):
    """A stage is empty only once the warps of both blocks have read it."""

    def initialize(self, reading_warps: int, filling_threads: int = 1) -> None:
        Pipeline.initialize(self, BLOCKS * reading_warps, filling_threads)

    def release(self, use: Uint32, when: Boolean | bool = True) -> None:
        lane = cute.arch.lane_idx()
        cute.arch.inline_ptx(
            "mbarrier.arrive.shared::cluster.b64 _, [{$r0}];",
            read_only_args=[cluster.in_block(self._empty(use), lane & (BLOCKS - 1))],
            predicate=(lane < BLOCKS) & when,
        )


@cute.jit
def first_block_s(number: Int32, slot: Int32, pipeline: Pipeline, use: Uint32) -> Int32:
    """Give a warp of each block the number that the first block's has."""
    with cute.arch.elect_one():
        pipeline.expect(use, NUMBER_BYTES)
        if cluster.rank() == 0:
            pipeline.wait_empty(use)
            _send(number, slot, pipeline.full(use))
    pipeline.wait_full(use)
    number = cute.arch.make_warp_uniform(load_shared(slot, Int32))
    pipeline.release(use)
    return number


def _send(number: Int32, slot: Int32, barrier: Int32) -> None:
    for rank in range(BLOCKS):
        target, full = (cluster.in_block(x, Int32(rank)) for x in (slot, barrier))
        cluster.send_vector(target, full, [number] * 4)
