"""Loads, stores and copies on plain addresses. Global ones are 64 bits wide, and shared ones 32."""

from enum import Enum
from typing import Any, NamedTuple, TypeAlias

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

Policy: TypeAlias = Int64 | int | None  # of L2's evictions
LINE_BYTES = 128  # of L2


class Rows(NamedTuple):
    """A (B, S, H, D) tensor whose rows are contiguous and 16-byte aligned. Strides count elements."""

    address: Int64
    sequence_stride: Int64
    row_stride: Int64
    head_stride: Int64
    columns: Int32

    def at(self, sequence: Int32, row: Int32, head: Int32, element_bytes: Int64 | int) -> Int64:
        index = Int64(sequence) * self.sequence_stride + Int64(row) * self.row_stride + Int64(head) * self.head_stride
        return self.address + index * element_bytes

    def from_column(self, first: Int32, element_bytes: int) -> "Rows":
        return self._replace(address=self.address + Int64(first * element_bytes), columns=self.columns - first)

    def in_halves(self, element_bytes: int) -> "Rows":
        """Count strides and columns in 16 bits."""
        return Rows(self.address, *(x * (element_bytes // 2) for x in self[1:]))


class View(NamedTuple):
    """`Rows`, as the launcher passes them. A tensor that holds all sequences in a run has no sequence stride."""

    address: Int64
    sequence_stride: Int64
    row_stride: Int64
    head_stride: Int64
    columns: Int64

    def rows(self) -> Rows:
        return Rows(*self[:4], Int32(self.columns))

    def from_column(self, first: Int32, element_bytes: int) -> "View":
        return self._replace(address=self.address + Int64(first * element_bytes), columns=self.columns - Int64(first))

    def in_pairs(self) -> "View":
        """Count two bytes as one value."""
        return View(self.address, *(x // 2 for x in self[1:]))


class Strided(NamedTuple):
    """A (B, S, H, D) tensor with any strides, which count bytes."""

    address: Int64
    sequence_stride: Int64
    row_stride: Int64
    head_stride: Int64
    column_stride: Int64

    def at(self, *indices: Int32) -> Int64:
        return self.address + sum(Int64(index) * stride for index, stride in zip(indices, self[1:], strict=True))


class Reading(Enum):
    SETTLED = "nc"  # written before this kernel started
    ONCE = "nc.L2::cache_hint"  # the same, and the first to leave L2
    FRESH = "cg"  # written by the kernel that this one waited for


def load_if(
    present: Boolean, address: Int64, otherwise: cutlass.Numeric, count: int = 1, reading: Reading = Reading.SETTLED
) -> list[cutlass.Numeric]:
    """`count` 32-bit values of `otherwise`'s type."""
    targets, once = [f"{{$w{index}}}" for index in range(count)], reading is Reading.ONCE
    lines = [
        ".reg .pred present; setp.ne.b32 present, {$r0}, 0;",
        ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;" * once,
        *(f"mov.b32 {target}, {{$r2}};" for target in targets),
        f"@present ld.global.{reading.value}{f'.v{count}' * (count > 1)}.b32",
        f"{{{', '.join(targets)}}}, [{{$r1}}]{', policy' * once};",
    ]
    values = cute.arch.inline_ptx(
        f"{{ {' '.join(lines)} }}",
        write_only_types=[type(otherwise)] * count,
        read_only_args=[Int32(present), address, otherwise],
    )
    return list(values) if count > 1 else [values]


def load_shared(address: Int32, kind: type[cutlass.Numeric]) -> cutlass.Numeric:
    return cute.arch.inline_ptx("ld.shared.b32 {$w0}, [{$r0}];", write_only_types=[kind], read_only_args=[address])


def load_shared_vector(address: Int32, kind: type[cutlass.Numeric], count: int = 4) -> list[cutlass.Numeric]:
    """Load two or four 32-bit values."""
    targets = ", ".join(f"{{$w{index}}}" for index in range(count))
    instruction = f"ld.shared.v{count}.b32 {{{targets}}}, [{{$r0}}];"
    return list(cute.arch.inline_ptx(instruction, write_only_types=[kind] * count, read_only_args=[address]))


def eviction_policy(turn: str) -> Int64:
    """Make a cache policy for lines that leave L2 "first", or in their "normal" turn."""
    instruction = f"createpolicy.fractional.L2::evict_{turn}.b64 {{$w0}};"
    return cute.arch.inline_ptx(instruction, write_only_types=[Int64], has_side_effects=False)


def access_memory(instruction: str, operands: list[Any], when: Boolean | None, policy: Policy) -> None:
    """HINT marks where the instruction would say that it takes a policy."""
    if isinstance(policy, Int64):
        instruction, operands = f"{instruction}, {{$r{len(operands)}}}", [*operands, policy]
    elif policy is not None:
        instruction += f", {policy}"
    hint = "" if policy is None else ".L2::cache_hint"
    cute.arch.inline_ptx(instruction.replace("HINT", hint) + ";", read_only_args=operands, predicate=when)


def store(
    space: str,
    address: Int32 | Int64,
    values: list[Int32] | list[Float32],
    when: Boolean | None = None,
    policy: Policy = None,
) -> None:
    """Store one, two or four 32-bit values in "global" or "shared" memory."""
    sources = ", ".join(f"{{$r{index + 1}}}" for index in range(len(values)))
    vector = f".v{len(values)}" * (len(values) > 1)
    access_memory(f"st.{space}HINT{vector}.b32 [{{$r0}}], {{{sources}}}", [address, *values], when, policy)


def copy_async(target: Int32, source: Int64, size: Int32, when: Boolean | None = None, policy: Policy = None) -> None:
    """Fill 16 bytes of shared memory: `size` from `source`, and the rest with zeros."""
    access_memory("cp.async.cg.shared.globalHINT [{$r0}], [{$r1}], 16, {$r2}", [target, source, size], when, policy)


def copy_async_through_l1(target: Int32, source: Int64, when: Boolean) -> None:
    """Copy 16 bytes that many warps read. They would all queue at one slice of L2."""
    access_memory("cp.async.ca.shared.global [{$r0}], [{$r1}], 16, 16", [target, source], when, None)


def copy_bulk(target: Int32, source: Int64, size: int, barrier: Int32) -> None:
    """Start a copy to shared memory that counts its bytes on `barrier`. Needs compute capability 9.0."""
    copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    cute.arch.inline_ptx(f"{copy} [{{$r0}}], [{{$r1}}], {size}, [{{$r2}}];", read_only_args=[target, source, barrier])


def prefetch_row(address: Int64, size: Int32, most: int, when: Boolean) -> None:
    """Bring `size` bytes into L2, which are at most `most`. One bulk prefetch for each lane would take far longer."""
    for done in range(0, most, LINE_BYTES):
        wanted = when & (size > done)
        cute.arch.inline_ptx("prefetch.global.L2 [{$r0}];", read_only_args=[address + done], predicate=wanted)


def wait_for_copies() -> None:
    cute.arch.inline_ptx("cp.async.wait_all;")


def follow_previous_kernel(arch: str) -> None:
    """With programmatic dependent launch, this must precede any use of global memory. The next may then start."""
    if arch != "8.0":
        cute.arch.inline_ptx("griddepcontrol.wait;")
        cute.arch.inline_ptx("griddepcontrol.launch_dependents;")
