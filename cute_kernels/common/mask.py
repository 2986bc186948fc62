"""A mask tensor, read in place.

Each warp copies its 16 rows of a key tile into its own shared memory, a step ahead. Rows are copied in aligned chunks
of 16 bytes and keep their misalignment there, so odd lengths cost little more than even ones.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32

from ..instances import MASK_DTYPES
from .access import copy_async
from .fragments import ROWS, WARP_ROWS, column_offset, first_column, first_row, select
from .visibility import Visibility

CHUNK = 16
GATHERED_AT_ONCE = 8


class Kind(NamedTuple):
    size: int
    hidden: int  # the bits that hide a key
    neutral: int  # and those that leave its score alone
    apply: str  # PTX that sets $w0 from the score $r0 and the element at $r1


_KINDS = {
    "bool": Kind(
        1,
        0,
        1,
        ".reg .b32 x; .reg .pred seen; ld.shared.u8 x, [{$r1}]; setp.ne.b32 seen, x, 0; "
        "selp.f32 {$w0}, {$r0}, 0fFF800000, seen;",
    ),
    "float16": Kind(
        2, 0xFC00, 0, ".reg .b16 h; .reg .f32 x; ld.shared.b16 h, [{$r1}]; cvt.f32.f16 x, h; add.f32 {$w0}, {$r0}, x;"
    ),
    "bfloat16": Kind(2, 0xFF80, 0, ".reg .b32 x; ld.shared.u16 x, [{$r1}]; shl.b32 x, x, 16; add.f32 {$w0}, {$r0}, x;"),
    "float32": Kind(4, -0x800000, 0, ".reg .f32 x; ld.shared.f32 x, [{$r1}]; add.f32 {$w0}, {$r0}, x;"),
}
KINDS = tuple(_KINDS[name] for name in MASK_DTYPES)


class Mask(NamedTuple):
    """Strides count bytes, and are 0 where the mask is broadcast."""

    address: Int64
    kind: Int32  # index into KINDS
    sequence_stride: Int64
    head_stride: Int64
    row_stride: Int64
    key_stride: Int64
    lists: Int64  # what `list_tiles` made of it, or 0 if there is no mask
    list_sequence_stride: Int64
    list_head_stride: Int64
    list_row_stride: Int64

    def of_kind(self, field: str) -> Int32:
        value = Int32(0)
        for index, kind in enumerate(KINDS):
            value = select(self.kind == index, Int32(getattr(kind, field)), value)
        return value

    def start(self, sequence: Int32, head: Int32) -> Int64:
        return self.address + Int64(sequence) * self.sequence_stride + Int64(head) * self.head_stride

    def list_of(self, sequence: Int32, head: Int32, row_tile: Int32) -> Int64:
        offset = Int64(sequence) * self.list_sequence_stride + Int64(head) * self.list_head_stride
        return self.lists + offset + Int64(row_tile) * self.list_row_stride


def buffer_bytes(tile_keys: int) -> int:
    """Return the bytes of one warp's buffer."""
    return WARP_ROWS * (4 * tile_keys + CHUNK)


def _lane_at(first_key: Int32) -> Int32:
    """The lane's number, seeming to depend on the key, so that no address is kept in a register between steps."""
    return cute.arch.lane_idx() | (first_key >> 31)


def _by_size(instruction: str) -> str:
    """The instruction in the width that $r0 gives in bytes."""
    cases = (
        f"setp.eq.b32 fits, {{$r0}}, {size}; @fits {instruction.replace('BITS', str(8 * size))}" for size in (1, 2, 4)
    )
    return f"{{ .reg .pred fits; {' '.join(cases)} }}"


def load_element(address: Int64, size: Int32) -> Int32:
    return cute.arch.inline_ptx(
        _by_size("ld.global.nc.uBITS {$w0}, [{$r1}];"), write_only_types=[Int32], read_only_args=[size, address]
    )


@dataclass(frozen=True)
class WarpMask:
    """A warp's rows of the mask. Rows past the end repeat the last; keys past the end hold anything."""

    mask: Mask
    visibility: Visibility
    tile_keys: int
    buffer: Int32
    start: Int64  # of this head
    warp_row: Int32

    @cute.jit
    def fetch(self, first_key: Int32) -> None:
        """Start the copy. Wait for it before `apply`."""
        size = self.mask.of_kind("size")
        keys = cutlass.min(self.visibility.keys - first_key, self.tile_keys)
        cute.arch.sync_warp()
        # A chunk may reach past this tile, but not past the row: its last keys are gathered.
        ends = Int32(self.start | self.mask.row_stride) | self.visibility.keys * size
        spare = self.visibility.keys - first_key - select(ends & (CHUNK - 1) == 0, Int32(0), Int32(CHUNK))
        copied = select(self.mask.key_stride == Int64(size), cutlass.min(cutlass.max(spare, 0), keys), Int32(0))
        if copied > 0:
            self._copy(first_key, copied * size)
        if copied < keys:
            self._gather(first_key, copied, keys, size)

    @cute.jit
    def apply(self, scores: cute.Tensor, first_key: Int32) -> None:
        cute.arch.sync_warp()
        for index in cutlass.range_constexpr(len(KINDS)):
            if self.mask.kind == index:
                self._apply(scores, first_key, index)

    def _source(self, row: Int32, first_key: Int32) -> Int64:
        last = self.visibility.queries - 1
        first = cutlass.min(self.warp_row, last)
        shared = (
            self.start + Int64(Uint32(first)) * self.mask.row_stride + Int64(Uint32(first_key)) * self.mask.key_stride
        )
        return shared + Int64(Uint32(cutlass.min(row, last - first))) * self.mask.row_stride

    def _row_buffer(self, row: Int32) -> Int32:
        return self.buffer + row * (buffer_bytes(self.tile_keys) // WARP_ROWS)

    def _place(self, row: Int32, first_key: Int32) -> Int32:
        return self._row_buffer(row) + (Int32(self._source(row, first_key)) & (CHUNK - 1))

    @cute.jit
    def _copy(self, first_key: Int32, row_bytes: Int32) -> None:
        """Eight lanes take a row."""
        lane = _lane_at(first_key)
        sources = tuple(self._source((lane >> 3) + 4 * index, first_key) for index in range(WARP_ROWS // 4))
        for done in cutlass.range(0, row_bytes + (CHUNK - 1), 8 * CHUNK, unroll=1):
            self._copy_chunks(sources, self._row_buffer(lane >> 3), done + (lane & 7) * CHUNK, row_bytes)

    def _copy_chunks(self, sources: tuple[Int64, ...], buffer: Int32, offset: Int32, row_bytes: Int32) -> None:
        for index, source in enumerate(sources):
            left = row_bytes + (Int32(source) & (CHUNK - 1)) - offset
            target = buffer + offset + 4 * index * (buffer_bytes(self.tile_keys) // WARP_ROWS)
            copy_async(target, (source & -CHUNK) + Int64(offset), Int32(CHUNK), left > 0)

    @cute.jit
    def _gather(self, first_key: Int32, begin: Int32, keys: Int32, size: Int32) -> None:
        """Copy the mask element by element. Two lanes take a row."""
        lane = _lane_at(first_key)
        source, place = self._source(lane & 15, first_key), self._place(lane & 15, first_key)
        for done in cutlass.range(begin, keys, 2 * GATHERED_AT_ONCE, unroll=1):
            self._gather_keys(source, place, done + (lane >> 4), keys, size)

    def _gather_keys(self, source: Int64, place: Int32, first: Int32, keys: Int32, size: Int32) -> None:
        own = [cutlass.min(first + 2 * index, keys - 1) for index in range(GATHERED_AT_ONCE)]
        values = [load_element(source + Int64(key) * self.mask.key_stride, size) for key in own]
        for key, value in zip(own, values, strict=True):
            cute.arch.inline_ptx(
                _by_size("st.shared.uBITS [{$r1}], {$r2};"), read_only_args=[size, place + key * size, value]
            )

    def _apply(self, scores: cute.Tensor, first_key: Int32, index: int) -> None:
        kind = KINDS[index]
        for row in range(ROWS):
            place = self._place(first_row() + 8 * row, first_key) + first_column() * kind.size
            for column in range(cute.size(scores, [1])):
                scores[row, column] = cute.arch.inline_ptx(
                    f"{{ {kind.apply} }}",
                    write_only_types=[Float32],
                    read_only_args=[scores[row, column], place + column_offset(column) * kind.size],
                )
