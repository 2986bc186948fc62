"""Results that go from registers straight to global memory."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from .access import Policy, Rows, access_memory, store
from .fragments import (
    ELEMENT_BYTES,
    ROWS,
    Dtype,
    by_rows,
    element_type,
    first_column,
    first_row,
    make_packed,
    pack,
    select,
)


def normalize(output: cute.Tensor, factors: list[Float32], dtype: Dtype) -> cute.Tensor:
    """Scale each row of an accumulator and round it."""
    blocks = cute.size(output, [1]) // 2
    packed = make_packed(8 * blocks)
    for row, factor in enumerate(factors):
        for block in range(blocks):
            packed[row, block] = pack(output[row, 2 * block] * factor, output[row, 2 * block + 1] * factor, dtype)
    return packed


def as_factor(dtype: str, values: cute.Tensor) -> cute.Tensor:
    """Round an accumulator for the next product."""
    return values if dtype == "float32" else normalize(by_rows(values), [Float32(1.0)] * ROWS, element_type(dtype))


class PackedStore(NamedTuple):
    """Neighbouring lanes trade halves of two 8-column blocks, so that each store fills whole 32-byte sectors."""

    odd: Boolean
    column: Int32  # this lane's first

    @staticmethod
    def of_lane() -> "PackedStore":
        lane = cute.arch.lane_idx()
        return PackedStore((lane & 1) != 0, (lane & 1) * 8 + (lane & 2) * 2)

    def store_row(self, packed: cute.Tensor, row: int, address: Int64, limit: Int32, policy: Policy = None) -> None:
        """`address` is that of `column`, and the row has `limit` columns from there on."""
        for block in range(0, cute.size(packed, [1]), 2):
            left, right = packed[row, block], packed[row, block + 1]
            traded = cute.arch.shuffle_sync_bfly(select(self.odd, left, right), 1)
            instruction = f"st.globalHINT.v2.b32 [{{$r0}} + {8 * block * ELEMENT_BYTES}], {{{{$r1}}, {{$r2}}}}"
            operands = [address, select(self.odd, traded, left), select(self.odd, right, traded)]
            access_memory(instruction, operands, limit > 8 * block, policy)


def store_float_row(output: cute.Tensor, row: int, factor: Float32, address: Int64, limit: Int32) -> None:
    """`address` is that of `first_column()`, and the row has `limit` columns from there on."""
    for block in range(cute.size(output, [1]) // 2):
        values = [output[row, 2 * block + half] * factor for half in range(2)]
        store("global", address + 32 * block, values, limit > 8 * block)


class Results(NamedTuple):
    out: Rows  # whole 16-byte vectors of columns
    lse: Int64  # address of contiguous (B, H, Sq), or 0
    heads: Int32
    queries: Int32

    def store_out(self, packed: cute.Tensor, sequence: Int32, head: Int32, warp_row: Int32) -> None:
        out, lane = self.out, PackedStore.of_lane()
        start = Int64(sequence) * out.sequence_stride + Int64(head) * out.head_stride + Int64(lane.column)
        for row in range(ROWS):
            index = warp_row + first_row() + 8 * row
            address = out.address + (start + Int64(index) * out.row_stride) * ELEMENT_BYTES
            lane.store_row(packed, row, address, select(index < self.queries, out.columns - lane.column, Int32(0)))

    def store_floats(
        self, output: cute.Tensor, factors: list[Float32], sequence: Int32, head: Int32, warp_row: Int32
    ) -> None:
        for row, factor in enumerate(factors):
            index = warp_row + first_row() + 8 * row
            address = self.out.at(sequence, index, head, 4) + Int64(first_column() * 4)
            limit = select(index < self.queries, self.out.columns - first_column(), Int32(0))
            store_float_row(output, row, factor, address, limit)

    @cute.jit
    def store_lse(self, lses: list[Float32], sequence: Int32, head: Int32, warp_row: Int32) -> None:
        if self.lse != 0:
            # The first two lanes of each four store one row each.
            half = cute.arch.lane_idx() & 3
            index = warp_row + first_row() + 8 * half
            if (half < ROWS) & (index < self.queries):
                offset = Int64(sequence * self.heads + head) * Int64(self.queries) + Int64(index)
                target = cute.make_ptr(Float32, self.lse + 4 * offset, cutlass.AddressSpace.gmem)
                cute.make_tensor(target, cute.make_layout(1))[0] = select(half == 0, lses[0], lses[1])
