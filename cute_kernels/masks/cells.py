"""A warp reads one cell of a mask tensor, and sorts it into hidden, full, low or mixed.

It reads along the dimension that lies closest in memory, so a line is a query's keys or a key's queries. The lines'
bits go through shared memory, from which each lane takes two lines. Shuffles then transpose them.
"""

import math
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from ..common.access import load_if, load_shared, store
from ..common.fragments import across_lanes, element_type, select, unpack
from ..instances import CELL, CELL_BYTES, FULL, HIDDEN, LOW, LOW_VALUE, MASK_DTYPES
from .arguments import ROW_BYTES, Scores

LINES_AT_ONCE = 16
NOT_UNIFORM = -1
SIZES = {"bfloat16": 2, "float16": 2, "float32": 4, "bool": 1}


def load_bits(address: Int64, dtype: str) -> Int32:
    instruction = f"ld.global.nc.u{8 * SIZES[dtype]} {{$w0}}, [{{$r0}}];"
    return cute.arch.inline_ptx(instruction, write_only_types=[Int32], read_only_args=[address])


def _as_float(word: Int32, dtype: str) -> Float32:
    if dtype == "bool":
        return select(word != 0, Float32(0.0), Float32(-math.inf))
    return unpack(word, element_type(dtype))[0]


def is_other(value: Float32) -> Boolean:
    """Say whether a bit cannot stand for the value."""
    return ~((value <= LOW_VALUE) | (value == 0.0))


def _nonzero_bytes(word: Int32) -> Uint32:
    """Return a bit for each of the four."""
    tops = Uint32(((word & 0x7F7F7F7F) + 0x7F7F7F7F) | word) & Uint32(0x80808080)
    return (tops * Uint32(0x00204081)) >> 28


def _transposed(word: Int32) -> Int32:
    """The warp holds 32 x 32 bits, a line in each lane."""
    for width, kept in ((16, 0xFFFF), (8, 0xFF00FF), (4, 0xF0F0F0F), (2, 0x33333333), (1, 0x55555555)):
        other, upper = cute.arch.shuffle_sync_bfly(word, width), cute.arch.lane_idx() & width != 0
        word = select(upper, word & ~kept | other >> width & kept, word & kept | (other & kept) << width)
    return word


@dataclass(frozen=True)
class Cell:
    """Places past the mask's end repeat the last."""

    start: Int64
    line_stride: Int64
    element_stride: Int64
    lines: Int32
    elements: Int32
    by_keys: Boolean  # whether a line is a key's
    buffer: Int32

    @staticmethod
    def at(source: Scores, place: tuple[Int32, ...], queries: Int32, keys: Int32, buffer: Int32) -> "Cell":
        """`place` is that of its first score, and `queries` and `keys` count from there on."""
        down, across = source.query_stride, source.key_stride
        by_keys = (down != 0) & ((across == 0) | (across > down))
        line_stride, lines = select(by_keys, across, down), cutlass.min(select(by_keys, keys, queries), CELL)
        element_stride, elements = select(by_keys, down, across), cutlass.min(select(by_keys, queries, keys), CELL)
        lines = select(line_stride == 0, Int32(1), lines)
        return Cell(source.at(*place), line_stride, element_stride, lines, elements, by_keys, buffer)

    @cute.jit
    def sort(self, kind: Int32, own_entry: Int32, bits: Int64, both_ways: Boolean) -> tuple[Int32, Float32, Boolean]:
        """Return the cell's entry in the table, its highest low value, and whether any value is neither low nor 0.

        The bits of a mixed cell are stored, unless their address is 0.
        """
        low, other, uniform = Float32(-math.inf), Boolean(False), Int32(NOT_UNIFORM)
        for index in cutlass.range_constexpr(len(MASK_DTYPES)):
            if kind == index:
                low, other, uniform = self._read(MASK_DTYPES[index])
        words, every, some = self._own_lines(), uniform == FULL, uniform == FULL
        if uniform == NOT_UNIFORM:
            every = cute.arch.vote_all_sync(words[0] & words[1] & words[2] & words[3] == -1) & ~other
            some = cute.arch.vote_any_sync(words[0] | words[1] | words[2] | words[3] != 0)
        if some & ~every & (bits != 0):
            self._store(words, bits, both_ways)
        unseen = select(low == -math.inf, Int32(HIDDEN), Int32(LOW))
        return select(some, select(every, Int32(FULL), own_entry), unseen), low, other

    @cute.jit
    def _read(self, dtype: cutlass.Constexpr[str]) -> tuple[Float32, Boolean, Int32]:
        """A floating cell's first value is low or 0. If all others are the same, say what their bits would be."""
        size, low, other, uniform = SIZES[dtype], Float32(-math.inf), Boolean(False), Int32(NOT_UNIFORM)
        in_vectors = (self.element_stride == size) & (Int32(self.start | self.line_stride) & 15 == 0)
        in_vectors = in_vectors & (self.elements == CELL)
        if cutlass.const_expr(dtype == "bool"):
            if in_vectors:
                self._pack_bytes()
            else:
                self._read_singly(dtype)
        else:
            first, all_equal = load_bits(self.start, dtype), Boolean(False)
            if in_vectors:
                all_equal = self._all_equal(first * (0x10001 if cutlass.const_expr(size == 2) else 1), size)
            if all_equal:
                value = _as_float(first, dtype)
                low, uniform = select(value == 0.0, low, value), select(value == 0.0, Int32(FULL), Int32(HIDDEN))
            else:
                low, other = self._read_singly(dtype)
        return low, other, uniform

    def _line(self, index: Int32) -> Int64:
        return self.start + Int64(Uint32(cutlass.min(index, self.lines - 1))) * self.line_stride

    def _vectors(self, offset: Int32 | int) -> list[list[Int32]]:
        """Load 64 bytes of each line. Four lanes share one."""
        lane = cute.arch.lane_idx()
        addresses = (self._line((lane >> 2) + done) + Int64(offset + 16 * (lane & 3)) for done in range(0, CELL, 8))
        return [load_if(Boolean(True), address, Int32(0), 4) for address in addresses]

    def _pack_bytes(self) -> None:
        for index, vector in enumerate(self._vectors(0)):
            bits = sum((_nonzero_bytes(word) << 4 * place for place, word in enumerate(vector)), Uint32(0))
            place = self.buffer + 2 * cute.arch.lane_idx() + 8 * index * ROW_BYTES
            cute.arch.inline_ptx("st.shared.u16 [{$r0}], {$r1};", read_only_args=[place, Int32(bits)])

    @cute.jit
    def _all_equal(self, pattern: Int32, size: cutlass.Constexpr[int]) -> Boolean:
        differences = Int32(0)
        for done in cutlass.range(size, unroll=1):
            differences |= self._differences(pattern, CELL * done)
        return cute.arch.vote_all_sync(differences == 0)

    def _differences(self, pattern: Int32, offset: Int32) -> Int32:
        found = Int32(0)
        for vector in self._vectors(offset):
            for word in vector:
                found |= word ^ pattern
        return found

    @cute.jit
    def _read_singly(self, dtype: cutlass.Constexpr[str]) -> tuple[Float32, Boolean]:
        low, other = Float32(-math.inf), Boolean(False)
        for first in cutlass.range(0, self.lines, LINES_AT_ONCE, unroll=1):
            low, other = self._read_lines(dtype, first, low, other)
        return across_lanes(low, cute.arch.fmax, 32), cute.arch.vote_any_sync(other)

    def _read_lines(self, dtype: str, first: Int32, low: Float32, other: Boolean) -> tuple[Float32, Boolean]:
        lane = cute.arch.lane_idx()
        offsets = [Int64(cutlass.min(lane + half, self.elements - 1)) * self.element_stride for half in (0, 32)]
        loaded = [[load_bits(self._line(first + line) + x, dtype) for x in offsets] for line in range(LINES_AT_ONCE)]
        for line, halves in enumerate(loaded):
            words = []
            for value in (_as_float(word, dtype) for word in halves):
                is_low = value <= LOW_VALUE
                words.append(~cute.arch.vote_ballot_sync(is_low))
                low, other = select(is_low, cute.arch.fmax(low, value), low), other | is_other(value)
            store("shared", self.buffer + (first + line) * ROW_BYTES, words, lane == 0)
        return low, other

    def _own_lines(self) -> list[Int32]:
        """Load both halves of this lane's line, and of the line 32 after it."""
        cute.arch.sync_warp()
        lines = (cutlass.min(cute.arch.lane_idx() + done, self.lines - 1) for done in (0, 32))
        return [load_shared(self.buffer + line * ROW_BYTES + half, Int32) for line in lines for half in (0, 4)]

    def _store(self, words: list[Int32], bits: Int64, both_ways: Boolean) -> None:
        turned = [_transposed(words[index]) for index in (0, 2, 1, 3)]
        for own, by_keys in ((words, self.by_keys), (turned, ~self.by_keys)):
            address = bits + Int64(cute.arch.lane_idx() * ROW_BYTES + select(by_keys, Int32(CELL_BYTES), Int32(0)))
            for half in range(2):
                store("global", address + 32 * half * ROW_BYTES, own[2 * half : 2 * half + 2], both_ways | ~by_keys)
