"""A warp's scores once more, as the forward pass made them. Its rows may be queries or keys."""

import math
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common.access import load_if
from ..common.dropout import as_bits, is_set, own_distances
from ..common.fragments import ROWS, WARP_ROWS, first_row, once_if, scale_scores, select
from ..common.options import Alibi
from ..common.softcap import bend
from ..common.visibility import Visibility
from ..masks.warp_mask import WarpMask
from .arguments import Backward, Run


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
    width: int
    buffer: Int32 | None  # for the mask's values
    on_wgmma: bool = False

    @staticmethod
    def of_dense(
        args: Backward, sequence: Int32, head: Int32, warp_row: Int32, first: Int32, width: int
    ) -> "ScoreTile":
        """Its rows are queries of a call without offsets, and its mask is not staged."""
        queries, keys = (Run(Int32(0), Int32(side.rows)) for side in (args.queries, args.keys))
        visibility, middle = args.visibility(queries, keys, False), args.middle(queries, keys)
        return ScoreTile(args, False, visibility, sequence, head, middle, warp_row, first, width, None)

    @staticmethod
    def has_options(args: Backward) -> Boolean:
        return (args.softcap != 0.0) | (args.slopes != 0) | (args.dropout.seed != 0)

    @property
    def mask(self) -> WarpMask:
        return WarpMask.of(
            self.args.mask, self.by_keys, self.width, self.sequence, self.head, self.warp_row, self.buffer
        )

    @cute.jit
    def finish(self, scores: cute.Tensor, mixed: Boolean, derivatives: cute.Tensor | None) -> None:
        """Turn products into scores. Options and a mask's values need `derivatives`, which get the softcap's."""
        if cutlass.const_expr(derivatives is None):
            scale_scores(scores, self.args.scale)
            if cutlass.const_expr(self.width <= 32):
                for _ in cutlass.range(once_if(mixed | self.is_at_edge()), unroll=1):
                    self._hide(scores, mixed)
            else:
                self._hide(scores, mixed)
        else:
            self.mask.scale_and_apply(scores, self.first, self.cap(scores, derivatives), mixed)
            self._alibi().apply(scores, self.first)
            self.hide_edges(scores)

    @cute.jit
    def cap(self, scores: cute.Tensor, derivatives: cute.Tensor | None) -> Float32:
        """Apply the softcap, if there is one. Return the factor that the scores then lack."""
        factor = self.args.scale
        if self.args.softcap != 0.0:
            self._cap(scores, derivatives)
            factor = self.args.softcap
        return factor

    def is_at_edge(self) -> Boolean:
        starts_early = self.first < self.visibility.first_key(self.warp_row + (WARP_ROWS - 1))
        return starts_early | (self.first + self.width > self.visibility.key_count(self.warp_row))

    @cute.jit
    def hide_edges(self, scores: cute.Tensor) -> None:
        visibility, hidden = self.visibility, Float32(-math.inf)
        if self.first < visibility.first_key(self.warp_row + (WARP_ROWS - 1)):
            visibility.hide_before_window(scores, self.warp_row, self.first, hidden)
        if self.first + self.width > visibility.key_count(self.warp_row):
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
    def _hide(self, scores: cute.Tensor, mixed: Boolean) -> None:
        if mixed:
            self.mask.afresh(self.first).hide(scores, self.first)
        self.hide_edges(scores)

    def _kept(self, count: int) -> Int32:
        dropout, lengths = self.args.dropout, self.visibility.keys - self.visibility.queries
        if self.by_keys:
            choices = dropout.by_keys(
                self.sequence, self.head, own_distances(self.warp_row, -lengths), self.first, count
            )
        else:
            queries = [self.warp_row + first_row() + 8 * row for row in range(ROWS)]
            choices = dropout.by_queries(self.sequence, [self.head] * ROWS, queries, self.first - lengths, count)
        (kept,) = as_bits(choices)
        return kept

    def _drop(self, values: cute.Tensor, kept: Int32, keep_scale: bool = True) -> None:
        for bit in range(cute.size(values)):
            value = values[bit] * self.args.dropout.keep_scale if keep_scale else values[bit]
            values[bit] = select(is_set([kept], bit), value, Float32(0.0))

    def _cap(self, scores: cute.Tensor, derivatives: cute.Tensor | None) -> None:
        bend(scores, self.args.scale, self.args.softcap, self.on_wgmma)
        if derivatives is not None:
            for index in range(cute.size(scores)):
                derivatives[index] = 1.0 - scores[index] * scores[index]

    def _alibi(self) -> Alibi:
        args = self.args
        address = args.slopes + 4 * (Int64(self.sequence) * args.slope_stride + Int64(self.head))
        slope = load_if(args.slopes != 0, address, Float32(0.0))[0]
        centre = self.warp_row + first_row() + (-self.middle if self.by_keys else self.middle)
        return Alibi(args.slopes != 0, (slope, slope), (centre, centre + 8))
