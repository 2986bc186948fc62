"""What is known of a whole floating mask, and the proof that its low values may count as hidden.

A value is low from `LOW_VALUE` down. A row is anchored if it sees a key whose value is above `ANCHOR_VALUE`. If no
score exceeds s in size, a low key of such a row weighs at most exp(low + 2s - anchor) of that key. Q's and K's longest
rows give s.
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from ..common.access import Reading, load_if
from ..instances import ANCHOR_VALUE, VANISHING
from .arguments import Scores

# The square of 2, with room for rounding.
SPREAD = 4.1
# What the squares of a row may have lost by underflow.
LEAST_SQUARE = 1e-34

# Each word starts at 0. The first is a value's inverted bits, so that the highest has the largest word.
HIGHEST_LOW, HAS_OTHER_VALUES, HAS_UNANCHORED_ROWS, Q_SQUARE, K_SQUARE = range(5)


class Summary(NamedTuple):
    words: Int64  # their address, or 0 if the mask has no values or no table
    unanchored: Scores  # int32 for each 64 queries: whether one of them is not anchored

    def read(self, word: int) -> Int32:
        return load_if(self.words != 0, self.words + 4 * word, Int32(0), reading=Reading.FRESH)[0]

    def raise_to(self, word: int, value: Int32, when: Boolean | bool = True) -> None:
        """Reading it first spares most of the atomics, which would queue at one address."""
        higher = (Uint32(value) > Uint32(self.read(word))) & (self.words != 0) & when
        instruction = "red.relaxed.gpu.global.max.u32 [{$r0}], {$r1};"
        cute.arch.inline_ptx(instruction, read_only_args=[self.words + 4 * word, value], predicate=higher)

    def low_values_vanish(self, scale: Float32) -> Boolean:
        """In anchored rows. It is false if the rows of Q and K were not measured, or hold a NaN."""
        gap = ANCHOR_VALUE - VANISHING - (~self.read(HIGHEST_LOW)).bitcast(Float32)
        q, k = (self.read(word) for word in (Q_SQUARE, K_SQUARE))
        square = (cute.math.abs(scale) * q.bitcast(Float32)) * (cute.math.abs(scale) * k.bitcast(Float32))
        return (q != 0) & (SPREAD * square < gap * gap)

    def needs_values(self, scale: Float32) -> Boolean:
        """Whether the bits alone would give another result."""
        lows_count = (self.read(HAS_UNANCHORED_ROWS) != 0) | ~self.low_values_vanish(scale)
        return (self.read(HAS_OTHER_VALUES) != 0) | ((self.read(HIGHEST_LOW) != 0) & lows_count)
