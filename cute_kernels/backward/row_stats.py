"""Making and reading each query's `RowStats`."""

import math
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common.access import View, load_if, load_shared_vector, store
from ..common.fragments import Dtype, across_lanes, add, first_column, fold, select, unpack
from ..common.softmax import exp
from .arguments import ROW_STATS_BYTES, Backward, RowStats


def weight(score: Float32, origin: Float32) -> Float32:
    """A huge score may have been rounded another way in the forward pass, and so pass the lse. It must not overflow."""
    return exp(-cute.math.abs(score - origin))


def read_row_stats(address: Int32) -> RowStats:
    """`address` is in shared memory."""
    return RowStats(*load_shared_vector(address, Float32))


@dataclass(frozen=True)
class Query:
    """Four lanes share one query."""

    args: Backward
    sequence: Int32
    head: Int32
    row: Int32  # in the tensors
    present: Boolean

    def open(self, dtype: Dtype, columns: int, deep: bool = False, dot: Float32 | None = None) -> RowStats:
        """With `deep`, there are as many runs of `columns` as the output needs. A known `dot` is not made again."""
        args, place = self.args, 4 * self._index()
        lse = load_if(self.present, args.lse.address + place, Float32(-math.inf))[0]
        grad_lse = load_if(self.present & (args.grad_lse != 0), args.grad_lse + place, Float32(0.0))[0]
        if dot is None:
            dot = self._sum_runs(dtype, columns) if deep else self.dot(dtype, columns, 0)
        delta = across_lanes(dot, add) - grad_lse
        unseen = lse == -math.inf
        return RowStats(
            select(unseen, Float32(math.inf), lse), select(unseen, Float32(0.0), delta), *[Float32(1.0)] * 2
        )

    def close(self, opened: RowStats, own_row_sum: Float32) -> RowStats:
        """`own_row_sum` is this lane's part of the weights' sum. The result is stored too."""
        row_sum = select(
            self.args.partial != 0, Float32(1.0), across_lanes(own_row_sum, add) + self._sink_share(opened)
        )
        stats = opened._replace(factor=select(row_sum < 2.0**-100, Float32(0.0), cute.arch.rcp_approx(row_sum)))
        self.store(stats)
        return stats

    def store(self, stats: RowStats) -> None:
        whole = stats._replace(grad_sink=-self._sink_share(stats) * stats.factor * stats.delta)
        address = self.args.row_stats + ROW_STATS_BYTES * self._index()
        store("global", address, list(whole), self.present & (first_column() == 0))

    def sink(self) -> Float32:
        return load_if(self.args.sinks != 0, self.args.sinks + 4 * Int64(self.head), Float32(-math.inf))[0]

    def _sink_share(self, stats: RowStats) -> Float32:
        return weight(self.sink(), stats.origin)

    def _index(self) -> Int64:
        return self.args.row_index(self.sequence, self.head, self.row)

    @cute.jit
    def _sum_runs(self, dtype: cutlass.Constexpr[Dtype], columns: cutlass.Constexpr[int]) -> Float32:
        total = Float32(0.0)
        for first in cutlass.range(0, Int32(self.args.out.columns), columns // 2, unroll=1):
            total += self.dot(dtype, columns // 2, first)
        return total

    def dot(self, dtype: Dtype, columns: int, first: Int32 | int) -> Float32:
        """Return this lane's part of out·grad_out."""
        views = (x.from_column(first, dtype.width // 8) for x in (self.args.out, self.args.grad_out))
        return fold([a * b for a, b in zip(*(self._values(x, dtype, columns) for x in views), strict=True)], add)

    def _values(self, view: View, dtype: Dtype, columns: int) -> list[Float32]:
        size = dtype.width // 8
        own = 8 // size * first_column()
        start = view.rows().at(self.sequence, self.row, self.head, size) + Int64(own * size)
        return [
            value
            for done in range(0, columns, 64 // size)
            for present in [self.present & (Int32(view.columns) - own > done)]
            for word in load_if(present, start + done * size, Int32(0), 4)
            for value in unpack(word, dtype)
        ]
