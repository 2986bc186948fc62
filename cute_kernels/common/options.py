"""What general kernels add to plain attention: a window, a mask or ALiBi, a softcap, sinks and dropout."""

import math
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..instances import PLAIN, SPARSE, ForwardInstance, Sm90Forward
from ..masks.warp_mask import WarpMask
from .access import load_if
from .arguments import Forward
from .divisor import divide, divide_up
from .dropout import OwnRows
from .fragments import WARP_ROWS, column_offset, first_column, first_row, scale_scores, select
from .softcap import bend


@dataclass(frozen=True)
class KeyTiles:
    """The key tiles that a tile of rows visits, at least one.

    Its entries are those of `Lists`. Without a list they are consecutive. After a list, even an empty one, come tiles
    that lie past the last key.
    """

    first: Int32  # of the tiles that are not read from a list
    count: Int32
    listed: Int64 | None = None  # the address of the entries; None if the kernel takes no mask
    listed_count: Int32 | None = None
    mixed: Int32 | None = None  # 1 if there is a mask, but no list

    @staticmethod
    def of(config: ForwardInstance, args: Forward, sequence: Int32, head: Int32, row: Int32) -> "KeyTiles":
        tile_rows, tile_keys = config.tile_rows, config.tile_keys
        if config.scope == PLAIN:
            return KeyTiles(Int32(0), args.visibility.tiles_touched(row, tile_rows, tile_keys))
        first, end = args.visibility.tile_range(row, tile_rows, tile_keys)
        if not config.masked:
            return KeyTiles(first, end - first)
        exists, listed = args.lists.address != 0, args.lists.of(sequence, head, divide(row, tile_rows))
        count = load_if(exists, listed, Int32(0))[0]
        if args.list_share is not None:
            split, splits = args.list_share
            share = divide_up(count, splits)
            listed, count = listed + 4 * Int64(split * share), cutlass.min(count - split * share, share)
        unlisted, mixed = select(exists, divide_up(args.visibility.keys, tile_keys), first), args.mask.exists & ~exists
        return KeyTiles(unlisted, select(exists, cutlass.max(count, 1), end - first), listed + 4, count, Int32(mixed))

    def number(self, index: Int32) -> Int32:
        return self.first + index if self.listed is None else self.entry(index) >> 1

    def entry(self, index: Int32) -> Int32:
        unlisted = 2 * (self.first + index)
        if self.listed is None:
            return unlisted
        return load_if(index < self.listed_count, self.listed + Int64(4 * index), unlisted + self.mixed)[0]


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
    tile_keys: int
    on_wgmma: bool  # in 16 bits
    warp_row: Int32
    general: bool  # or else there is only the scale, the causal mask and `mask`
    mask: WarpMask | None
    rows: OwnRows
    alibi: Alibi | None = None

    @staticmethod
    def of(
        config: ForwardInstance, args: Forward, sequence: Int32, head: Int32, warp_row: Int32, buffer: Int32
    ) -> "Options":
        staging = buffer if config.stages_mask else None
        mask = WarpMask.of(args.mask, False, config.tile_keys, sequence, head, warp_row, staging)
        query, middle = warp_row + first_row(), args.visibility.keys - args.visibility.queries
        rows = OwnRows(sequence, (head, head), (query, query + 8), middle)
        on_wgmma, general = isinstance(config, Sm90Forward), config.scope >= SPARSE
        return Options(args, config.tile_keys, on_wgmma, warp_row, general, mask if config.masked else None, rows)

    def first_key(self, entry: Int32) -> Int32:
        return (entry >> 1) * self.tile_keys

    def shifted(self, lses: list[Float32]) -> list[Float32]:
        """Give each lse back what was taken from its row's values."""
        assert self.mask is not None
        return [lse + shift for lse, shift in zip(lses, self.mask.row_shifts(), strict=True)]

    def are_idle(self, last_row: Int32) -> cutlass.Boolean:
        """Whether the rows up to that one would do as well without `general`."""
        args = self.args
        idle = (args.softcap == 0.0) & (args.dropout.seed == 0) & (args.visibility.first_key(last_row) <= 0)
        return idle if self.alibi is None else idle & ~self.alibi.used

    def fetch(self, entry: Int32) -> None:
        """Start copying what `apply` needs of the mask."""
        if self.mask is not None:
            self.mask.fetch(self.first_key(entry), entry & 1 != 0)

    @cute.jit
    def apply(self, scores: cute.Tensor, entry: Int32) -> None:
        """Turn products into finished scores: scaled, capped and masked."""
        visibility, warp_row, first_key = self.args.visibility, self.warp_row, self.first_key(entry)
        factor = self.cap(scores) if cutlass.const_expr(self.general) else self.args.scale
        if cutlass.const_expr(self.mask is None):
            scale_scores(scores, factor)
        else:
            self.mask.scale_and_apply(scores, first_key, factor, entry & 1 != 0)  # type: ignore[union-attr]
        if cutlass.const_expr(self.general):
            self._bias(scores, first_key)
            if first_key < visibility.first_key(warp_row + (WARP_ROWS - 1)):
                visibility.hide_before_window(scores, warp_row, first_key, Float32(-math.inf))
        if first_key + self.tile_keys > visibility.key_count(warp_row):
            visibility.hide(scores, warp_row, first_key, Float32(-math.inf))

    @cute.jit
    def cap(self, scores: cute.Tensor) -> Float32:
        """Apply the softcap, if there is one. Return the factor that the scores then lack."""
        factor = self.args.scale
        if self.args.softcap != 0.0:
            bend(scores, self.args.scale, self.args.softcap, self.on_wgmma)
            factor = self.args.softcap
        return factor

    @cute.jit
    def drop(self, weights: cute.Tensor, entry: Int32) -> None:
        if cutlass.const_expr(self.general):
            if self.args.dropout.seed != 0:
                self.rows.drop(self.args.dropout, weights, self.first_key(entry))

    def _bias(self, scores: cute.Tensor, first_key: Int32) -> None:
        if self.alibi is not None:
            self.alibi.apply(scores, first_key)


def rescaled(config: ForwardInstance, args: Forward, factors: list[Float32]) -> list[Float32]:
    """The output's factors, making up for the weights that were dropped."""
    return [factor * args.dropout.keep_scale for factor in factors] if config.scope >= SPARSE else factors


def sink_of(args: Forward, head: Int32) -> Float32:
    return load_if(args.sinks != 0, args.sinks + 4 * Int64(head), Float32(-math.inf))[0]
