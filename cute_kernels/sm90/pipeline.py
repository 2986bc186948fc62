"""How a producer thread and consumer warps hand buffers to one another."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint32

BARRIER_BYTES = 8


def wait_for_phase(barrier: Int32, parity: Uint32) -> None:
    cute.arch.mbarrier_wait(cute.make_ptr(Int64, barrier, cutlass.AddressSpace.smem), Int32(parity))


@dataclass(frozen=True)
class Pipeline:
    """The `full` and `empty` barriers of buffers that one thread fills and whole warps read.

    Each side counts its uses from 0. Use n takes stage n % stages.
    """

    address: Int32
    stages: int

    @staticmethod
    def bytes(stages: int) -> int:
        return 2 * stages * BARRIER_BYTES

    def initialize(self, reading_warps: int, filling_threads: int = 1) -> None:
        for stage in range(self.stages):
            for barrier, arrivals in ((self.full(stage), filling_threads), (self._empty(stage), reading_warps)):
                cute.arch.inline_ptx(f"mbarrier.init.shared.b64 [{{$r0}}], {arrivals};", read_only_args=[barrier])

    def stage(self, use: Uint32 | int) -> Int32:
        return Int32(Uint32(use) % self.stages)

    def full(self, use: Uint32 | int) -> Int32:
        return self.address + self.stage(use) * BARRIER_BYTES

    def wait_empty(self, use: Uint32) -> None:
        # A new barrier counts as having passed a phase of parity 1, so the first round does not wait.
        wait_for_phase(self._empty(use), self._parity(use) ^ 1)

    def expect(self, use: Uint32, size: Int32 | int) -> None:
        """The stage counts as full once TMA has brought `size` bytes."""
        cute.arch.inline_ptx(
            "mbarrier.arrive.expect_tx.shared.b64 _, [{$r0}], {$r1};", read_only_args=[self.full(use), Int32(size)]
        )

    def publish(self, use: Uint32, when: Boolean | None = None) -> None:
        """The stage was filled by this thread's own stores."""
        cute.arch.inline_ptx("mbarrier.arrive.shared.b64 _, [{$r0}];", read_only_args=[self.full(use)], predicate=when)

    def wait_full(self, use: Uint32) -> None:
        wait_for_phase(self.full(use), self._parity(use))

    def release(self, use: Uint32, when: Boolean | bool = True) -> None:
        """A whole warp must call this."""
        cute.arch.inline_ptx(
            "mbarrier.arrive.shared.b64 _, [{$r0}];",
            read_only_args=[self._empty(use)],
            predicate=(cute.arch.lane_idx() == 0) & when,
        )

    def _empty(self, use: Uint32 | int) -> Int32:
        return self.full(use) + self.stages * BARRIER_BYTES

    def _parity(self, use: Uint32) -> Uint32:
        return (Uint32(use) // self.stages) & 1
