"""Notices when a row's one scale is not enough, which is when its channels differ in size by a factor of 2^19 or so.

Q and K. A score errs by at most about 2^-37 of its query's size times its key's size. That is harmless unless this
product is far above the scores that count.

V. `PairedTile.store` marks each row that holds an element too small to keep its bits. Any data has a few such elements,
so it takes many marked rows in a tile, which show a small channel, or a row with several, which shows an outlier.
"""

import math
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from ..common.fragments import across_lanes, select
from .pairs import SMALLEST_SIZE, PairedTile

HARMLESS_PRODUCT = 2.0**14  # relative to the largest score, or to 1
MARKED_SHARE = 4  # One row in so many is too many.


def _own_sizes(tile: PairedTile) -> list[Float32]:
    """The lanes of a warp share the rows. Those of a tile of 16 are each read twice."""
    count = max(tile.layout.rows // 32, 1)
    return tile.read_sizes(cute.arch.lane_idx() * count & (tile.layout.rows - 1), count)


def _count(conditions: list[Boolean]) -> Int32:
    return sum((cute.arch.popc(cute.arch.vote_ballot_sync(x)) for x in conditions), Int32(0))


def _is_imprecise(sizes: list[Float32], rows: int, first_step: Boolean) -> Boolean:
    """A short last tile could hold one marked row by chance, so that counts only where nothing came before."""
    marked, full = _count([x < 0.0 for x in sizes]), _count([cute.math.abs(x) > SMALLEST_SIZE for x in sizes])
    small_channel = (marked * MARKED_SHARE >= full) & (first_step | (marked > max(32 // rows, 1)))
    return small_channel | cute.arch.vote_any_sync((sizes[0] == -math.inf) | (sizes[-1] == -math.inf))


@dataclass(frozen=True)
class Watch:
    """A warp's state is each lane's largest size of a key, or infinity once V has lost bits that count."""

    key_size: cute.Tensor

    @staticmethod
    def create() -> "Watch":
        key_size = cute.make_rmem_tensor(1, Float32)
        key_size.fill(0.0)
        return Watch(key_size)

    def see_keys(self, k: PairedTile) -> None:
        for size in _own_sizes(k):
            self.key_size[0] = cute.arch.fmax(self.key_size[0], size)

    @cute.jit
    def see_values(self, v: PairedTile, first_step: Boolean) -> None:
        sizes = _own_sizes(v)
        if cute.arch.vote_any_sync(sizes[0].bitcast(Int32) | sizes[-1].bitcast(Int32) < 0):
            self._give_up(_is_imprecise(sizes, v.layout.rows, first_step))

    def lost_precision(self, query_sizes: list[Float32], scale: Float32, row_maxes: cute.Tensor) -> Boolean:
        """Whether any of the warp's rows may have."""
        key_size = across_lanes(self.key_size[0], cute.arch.fmax, 32)
        lost = key_size == math.inf
        for row, size in enumerate(query_sizes):
            limit = HARMLESS_PRODUCT * cute.arch.fmax(cute.math.abs(row_maxes[row]), Float32(1.0))
            lost = lost | (size * key_size * cute.math.abs(scale) > limit)
        return cute.arch.vote_any_sync(lost)

    def _give_up(self, when: Boolean) -> None:
        self.key_size[0] = select(when, Float32(math.inf), self.key_size[0])
