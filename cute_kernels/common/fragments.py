"""Accumulators as a thread holds them, for wgmma and mma.sync alike.

In each 16x8 block, lane l has rows l//4 and l//4 + 8, and columns 2*(l%4) and the next.
"""

from collections.abc import Callable

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

Dtype = type[cutlass.Numeric]
ELEMENT_BYTES = 2
WARP_ROWS = 16
ROWS = 2
CHAINS = 2

Reduction = Callable[[Float32, Float32], Float32]


def element_type(name: str) -> Dtype:
    types: dict[str, Dtype] = {"bfloat16": cutlass.BFloat16, "float16": cutlass.Float16, "float32": Float32}
    return types[name]


def element_bytes(name: str) -> int:
    return 4 if name == "float32" else ELEMENT_BYTES


def make_accumulator(columns: int) -> cute.Tensor:
    """Make one thread's share of a float32 result that is `columns` wide."""
    return cute.make_rmem_tensor(((2, 2, columns // 8), 1, 1), Float32)


def by_rows(accumulator: cute.Tensor) -> cute.Tensor:
    """View a fragment as (row, column), counting only what this thread holds."""
    blocks = cute.size(accumulator) // 4
    return cute.make_tensor(accumulator.iterator, cute.make_layout((ROWS, (2, blocks)), stride=(2, (1, 4))))


def make_packed(columns: int) -> cute.Tensor:
    """Registers for a 16-bit fragment of a `columns`-wide tile, as (row, 8-column block).

    Their order is that of an A operand, so the result of one product can feed the next.
    """
    return cute.make_rmem_tensor((ROWS, columns // 8), Int32)


def column_offset(index: int) -> int:
    """The tile column of a thread's `index`-th value in a row, less `first_column()`."""
    return 8 * (index // 2) + index % 2


def first_column() -> Int32:
    return 2 * (cute.arch.lane_idx() & 3)


def first_row() -> Int32:
    """This thread's upper row among its warp's 16."""
    return cute.arch.lane_idx() >> 2


def pack(low: Float32, high: Float32, dtype: Dtype) -> Int32:
    """Round two values into one register."""
    kind = "bf16x2" if dtype is cutlass.BFloat16 else "f16x2"
    return cute.arch.inline_ptx(
        f"cvt.rn.{kind}.f32 {{$w0}}, {{$r0}}, {{$r1}};",
        write_only_types=[Int32],
        read_only_args=[high, low],
        has_side_effects=False,
    )


def transposed(word: Int32) -> Int32:
    """A warp's 8x8 block of packed values, with rows and columns exchanged."""
    instruction = "movmatrix.sync.aligned.m8n8.trans.b16 {$w0}, {$r0};"
    return cute.arch.inline_ptx(instruction, write_only_types=[Int32], read_only_args=[word])


def unpack(word: Int32, dtype: Dtype) -> list[Float32]:
    if dtype is Float32:
        return [word.bitcast(Float32)]
    if dtype is cutlass.BFloat16:
        return [(word << 16).bitcast(Float32), (word & -(2**16)).bitcast(Float32)]
    instruction = "{ .reg .b16 a, b; mov.b32 {a, b}, {$r0}; cvt.f32.f16 {$w0}, a; cvt.f32.f16 {$w1}, b; }"
    return list(
        cute.arch.inline_ptx(instruction, write_only_types=[Float32] * 2, read_only_args=[word], has_side_effects=False)
    )


def scale_scores(scores: cute.Tensor, factor: Float32) -> None:
    for index in range(cute.size(scores)):
        scores[index] *= factor


def add(a: Float32, b: Float32) -> Float32:
    return a + b


def fold(values: list[Float32], combine: Reduction) -> Float32:
    """Along a few independent chains, so that no instruction waits for the one before."""
    chains = values[:CHAINS]
    for index, value in enumerate(values[CHAINS:]):
        chains[index % CHAINS] = combine(chains[index % CHAINS], value)
    total = chains[0]
    for value in chains[1:]:
        total = combine(total, value)
    return total


def across_lanes(value: Float32, combine: Reduction, lanes: int = 4) -> Float32:
    """Combine each run of so many lanes; by default, the four that share a row."""
    for bit in range(lanes.bit_length() - 1):
        value = combine(value, cute.arch.shuffle_sync_bfly(value, 1 << bit))
    return value


def running_sum(value: Int32) -> Int32:
    """Over this lane and those before it."""
    lane = cute.arch.lane_idx()
    for distance in (1, 2, 4, 8, 16):
        value += select(lane >= distance, cute.arch.shuffle_sync(value, (lane - distance) & 31), Int32(0))
    return value


def once_if(condition: cutlass.Boolean) -> Int32:
    """Return the count of a loop that stands for a branch. ptxas would predicate a short branch, and run all of it."""
    return cute.arch.make_warp_uniform(Int32(condition))


def select(condition: cutlass.Boolean, if_true: cutlass.Numeric, if_false: cutlass.Numeric) -> cutlass.Numeric:
    """A conditional expression that keeps its operands' type and never branches."""
    return type(if_true)(cutlass.select_(condition, if_true, if_false))
