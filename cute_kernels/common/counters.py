"""32-bit counters in global memory, through which running blocks share out work and wait for one another."""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

POLL_NANOSECONDS = 500


def take_number(counter: Int64) -> Int32:
    """The next one, for a whole warp."""
    instruction = "{ .reg .pred first; setp.eq.b32 first, {$r1}, 0; mov.b32 {$w0}, 0; "
    instruction += "@first atom.relaxed.gpu.global.add.u32 {$w0}, [{$r0}], 1; }"
    number = cute.arch.inline_ptx(instruction, write_only_types=[Int32], read_only_args=[counter, cute.arch.lane_idx()])
    return cute.arch.make_warp_uniform(number)


def count_up(counter: Int64, when: Boolean | None = None) -> None:
    """Whoever waits for it also sees the writes that this thread has made or waited for."""
    cute.arch.inline_ptx("red.release.gpu.global.add.u32 [{$r0}], 1;", read_only_args=[counter], predicate=when)


@cute.jit
def wait_for_count(counter: Int64, count: Int32, pause: cutlass.Constexpr[int] = POLL_NANOSECONDS) -> None:
    while _read(counter) < count:
        cute.arch.inline_ptx(f"nanosleep.u32 {pause};")


def _read(counter: Int64) -> Int32:
    instruction = "ld.acquire.gpu.global.b32 {$w0}, [{$r0}];"
    return cute.arch.inline_ptx(instruction, write_only_types=[Int32], read_only_args=[counter])
