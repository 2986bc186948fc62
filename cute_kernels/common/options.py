"""What general kernels add to plain attention: a window, a mask or ALiBi, a softcap, sinks and dropout."""

import math
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32

from ..instances import PLAIN, ForwardInstance
from .access import load_if
from .arguments import Forward
from .dropout import OwnRows
from .fragments import WARP_ROWS, column_offset, first_column, first_row, select
from .mask import WarpMask


@dataclass(frozen=True)
class KeyTiles:
    """The key tiles that a tile of rows visits, at least one.

    An entry is twice a tile's number, plus 1 if the mask must be applied to it. Without a mask they are consecutive.
    """

    first: Int32
    count: Int32
    # The address of the count, then the entries; 0 without a mask, and None if the kernel takes none.
    listed: Int64 | None

    @staticmethod
    def of(config: ForwardInstance, args: Forward, sequence: Int32, head: Int32, row: Int32) -> "KeyTiles":
        tile_rows, tile_keys = config.tile_rows, config.tile_keys
        if config.scope == PLAIN:
            return KeyTiles(Int32(0), args.visibility.tiles_touched(row, tile_rows, tile_keys), None)
        first, end = args.visibility.tile_range(row, tile_rows, tile_keys)
        if not config.masked:
            return KeyTiles(first, end - first, None)
        listed = args.mask.list_of(sequence, head, Int32(Uint32(row) // tile_rows))
        return KeyTiles(first, load_if(listed != 0, listed, end - first)[0], listed)

    def number(self, index: Int32) -> Int32:
        return self.first + index if self.listed is None else self.entry(index) >> 1

    def entry(self, index: Int32) -> Int32:
        """Past the end, one that needs no mask."""
        if self.listed is None:
            return 2 * (self.first + index)
        present = (self.listed != 0) & (index < self.count)
        return load_if(present, self.listed + Int64(4 * index + 4), 2 * (self.first + index))[0]


@dataclass(frozen=True)
class Alibi:
    """Holds, for each of a thread's rows, the slope and the key from which distances count."""

    used: cutlass.Boolean
    slopes: tuple[Float32, ...]
    centres: tuple[Int32, ...]

    @cute.jit
    def apply(self, scores: cute.Tensor, first_key: Int32) -> None:
        if self.used:
            self._apply(scores, first_key)

    def _apply(self, scores: cute.Tensor, first_key: Int32) -> None:
        for row, (slope, centre) in enumerate(zip(self.slopes, self.centres, strict=True)):
            ahead = Float32(first_key + first_column() - centre)
            for column in range(cute.size(scores, [1])):
                distance = cute.math.abs(ahead + float(column_offset(column)))
                scores[row, column] = cute.math.fma(-slope, distance, scores[row, column])


@dataclass(frozen=True)
class Options:
    """Applies the options to a warp's 16 rows."""

    args: Forward
    mask: WarpMask
    general: bool  # or else there is only the scale and the causal mask
    masked: bool
    rows: OwnRows
    alibi: Alibi | None = None

    @staticmethod
    def of(
        config: ForwardInstance, args: Forward, sequence: Int32, head: Int32, warp_row: Int32, buffer: Int32
    ) -> "Options":
        start = args.mask.start(sequence, head)
        mask = WarpMask(args.mask, args.visibility, config.tile_keys, buffer, start, warp_row)
        query, middle = warp_row + first_row(), args.visibility.keys - args.visibility.queries
        rows = OwnRows(sequence, (head, head), (query, query + 8), middle)
        return Options(args, mask, config.general, config.masked, rows)

    def first_key(self, entry: Int32) -> Int32:
        return (entry >> 1) * self.mask.tile_keys

    def are_idle(self, last_row: Int32) -> cutlass.Boolean:
        """Whether the rows up to that one would do as well without `general`. Not for a kernel that takes a mask."""
        args = self.args
        idle = (args.softcap == 0.0) & (args.dropout.seed == 0) & (args.visibility.first_key(last_row) <= 0)
        return idle if self.alibi is None else idle & ~self.alibi.used

    @cute.jit
    def fetch(self, entry: Int32) -> None:
        """Start copying what `apply` needs of the mask."""
        if cutlass.const_expr(self.masked):
            if entry & 1 != 0:
                self.mask.fetch(self.first_key(entry))

    @cute.jit
    def apply(self, scores: cute.Tensor, entry: Int32) -> None:
        """Turn products into finished scores: scaled, capped and masked."""
        visibility, warp_row, first_key = self.args.visibility, self.mask.warp_row, self.first_key(entry)
        self._scale(scores)
        if cutlass.const_expr(self.general):
            if self.args.softcap != 0.0:
                self._cap(scores)
            if cutlass.const_expr(self.masked):
                if entry & 1 != 0:
                    self.mask.apply(scores, first_key)
            self._bias(scores, first_key)
            if first_key < visibility.first_key(warp_row + (WARP_ROWS - 1)):
                visibility.hide_before_window(scores, warp_row, first_key, Float32(-math.inf))
        if first_key + self.mask.tile_keys > visibility.key_count(warp_row):
            visibility.hide(scores, warp_row, first_key, Float32(-math.inf))

    @cute.jit
    def drop(self, weights: cute.Tensor, entry: Int32) -> None:
        if cutlass.const_expr(self.general):
            if self.args.dropout.seed != 0:
                self.rows.drop(self.args.dropout, weights, self.first_key(entry))

    def _bias(self, scores: cute.Tensor, first_key: Int32) -> None:
        if self.alibi is not None:
            self.alibi.apply(scores, first_key)

    def _scale(self, scores: cute.Tensor) -> None:
        for index in range(cute.size(scores)):
            scores[index] *= self.args.scale

    def _cap(self, scores: cute.Tensor) -> None:
        cap, inverse = self.args.softcap, inverse_of_cap(self.args.softcap)
        for index in range(cute.size(scores)):
            scores[index] = cap * cute.math.tanh(scores[index] * inverse)


def inverse_of_cap(cap: Float32) -> Float32:
    """The reciprocal of a cap near float32's largest is subnormal, so take a quarter of the cap."""
    return cute.arch.rcp_approx(select(cap > 1.0, cap * 0.25, cap)) * select(cap > 1.0, Float32(0.25), Float32(1.0))


def rescaled(config: ForwardInstance, args: Forward, factors: list[Float32]) -> list[Float32]:
    """The output's factors, making up for the weights that were dropped."""
    return [factor * args.dropout.keep_scale for factor in factors] if config.general else factors


def sink_of(args: Forward, head: Int32) -> Float32:
    return load_if(args.sinks != 0, args.sinks + 4 * Int64(head), Float32(-math.inf))[0]
