"""A warp's scores once more, as the forward pass made them. Its rows may be queries or keys."""

import math
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common.access import load_if
from ..common.fragments import ROWS, WARP_ROWS, column_offset, first_column, first_row, select
from ..common.options import Alibi, inverse_of_cap
from ..common.visibility import Visibility
from ..ragged.elements import load_float
from .arguments import BOOL_MASK, Backward, Scores


@dataclass(frozen=True)
class ScoreTile:
    """Fragments are indexed (row, column)."""

    args: Backward
    by_keys: bool
    visibility: Visibility
    sequence: Int32
    head: Int32  # of Q
    middle: Int32
    warp_row: Int32
    first: Int32  # column

    @staticmethod
    def has_options(args: Backward) -> Boolean:
        return (args.softcap != 0.0) | (args.mask.address != 0) | (args.slopes != 0) | (args.dropout.seed != 0)

    @cute.jit
    def finish(self, scores: cute.Tensor, derivatives: cute.Tensor | None) -> None:
        """Turn products into scores. The options are applied only with `derivatives`, which get the softcap's."""
        args, visibility, hidden = self.args, self.visibility, Float32(-math.inf)
        self._scale(scores)
        if cutlass.const_expr(derivatives is not None):
            if args.softcap != 0.0:
                self._cap(scores, derivatives)
            if args.mask.address != 0:
                if args.mask_kind == BOOL_MASK:
                    self._hide_masked(scores)
                else:
                    self._add_mask(scores)
            self._alibi().apply(scores, self.first)
        if self.first < visibility.first_key(self.warp_row + (WARP_ROWS - 1)):
            visibility.hide_before_window(scores, self.warp_row, self.first, hidden)
        if self.first + 4 * cute.size(scores, [1]) > visibility.key_count(self.warp_row):
            visibility.hide(scores, self.warp_row, self.first, hidden)

    @cute.jit
    def drop(self, grads: cute.Tensor) -> Int32:
        """Applies dropout to dP. Returns a bit for each element, set if it is kept."""
        kept = Int32(-1)
        if self.args.dropout.seed != 0:
            kept = self._kept(cute.size(grads, [1]))
            self._drop(grads, kept)
        return kept

    @cute.jit
    def drop_again(self, weights: cute.Tensor, kept: Int32) -> None:
        if self.args.dropout.seed != 0:
            self._drop(weights, kept, keep_scale=False)

    @cute.jit
    def add_to_mask_gradient(self, gradients: cute.Tensor) -> None:
        if self.args.grad_mask.address != 0:
            self._add_atomically(gradients)

    def _kept(self, count: int) -> Int32:
        dropout, kept = self.args.dropout, Int32(0)
        rows = [self.warp_row + first_row() + 8 * row for row in range(ROWS)]
        columns = [self.first + first_column() + column_offset(index) for index in range(count)]
        queries, keys = (columns, rows) if self.by_keys else (rows, columns)
        lengths = self.visibility.keys - self.visibility.queries
        for query, state in enumerate(dropout.states(self.sequence, self.head, queries)):
            for key, number in enumerate(keys):
                bit = key + ROWS * query if self.by_keys else query + ROWS * key
                kept |= Int32(dropout.keeps(state, number + lengths if self.by_keys else number - lengths)) << bit
        return kept

    def _drop(self, values: cute.Tensor, kept: Int32, keep_scale: bool = True) -> None:
        for bit in range(cute.size(values)):
            value = values[bit] * self.args.dropout.keep_scale if keep_scale else values[bit]
            values[bit] = select((kept >> bit) & 1 != 0, value, Float32(0.0))

    def _scale(self, scores: cute.Tensor) -> None:
        for index in range(cute.size(scores)):
            scores[index] *= self.args.scale

    def _cap(self, scores: cute.Tensor, derivatives: cute.Tensor) -> None:
        inverse = inverse_of_cap(self.args.softcap)
        for index in range(cute.size(scores)):
            bent = cute.math.tanh(scores[index] * inverse)
            scores[index], derivatives[index] = self.args.softcap * bent, 1.0 - bent * bent

    def _alibi(self) -> Alibi:
        args = self.args
        address = args.slopes + 4 * (Int64(self.sequence) * args.slope_stride + Int64(self.head))
        slope = load_if(args.slopes != 0, address, Float32(0.0))[0]
        centre = self.warp_row + first_row() + (-self.middle if self.by_keys else self.middle)
        return Alibi(args.slopes != 0, (slope, slope), (centre, centre + 8))

    def _hide_masked(self, scores: cute.Tensor) -> None:
        instruction = "{ .reg .pred on; setp.ne.b32 on, {$r0}, 0; mov.b32 {$w0}, 0; @on ld.global.u8 {$w0}, [{$r1}]; }"
        for place, address, present in self._elements(self.args.mask, scores):
            kept = cute.arch.inline_ptx(instruction, write_only_types=[Int32], read_only_args=[Int32(present), address])
            scores[place] = select(kept != 0, scores[place], Float32(-math.inf))

    def _add_mask(self, scores: cute.Tensor) -> None:
        for place, address, present in self._elements(self.args.mask, scores):
            scores[place] += load_float(address, self.args.mask_kind, present)

    def _add_atomically(self, gradients: cute.Tensor) -> None:
        for place, address, present in self._elements(self.args.grad_mask, gradients):
            instruction = "red.global.add.f32 [{$r0}], {$r1};"
            cute.arch.inline_ptx(instruction, read_only_args=[address, gradients[place]], predicate=present)

    def _elements(self, tensor: Scores, like: cute.Tensor) -> list[tuple[tuple[int, int], Int64, Boolean]]:
        """Each of this thread's places in a fragment, its address in the tensor, and whether it lies inside."""
        row, column = self.warp_row + first_row(), self.first + first_column()
        order = -1 if self.by_keys else 1
        start = tensor.at(self.sequence, self.head, *(row, column)[::order])
        row_stride, column_stride = (tensor.query_stride, tensor.key_stride)[::order]
        return [
            (
                (down, index),
                start + 8 * down * row_stride + column_offset(index) * column_stride,
                (self.visibility.queries - row > 8 * down) & (self.visibility.keys - column > column_offset(index)),
            )
            for down in range(ROWS)
            for index in range(cute.size(like, [1]))
        ]
