"""A tile whose rows are the queries of all heads that share one head of K, for the kernels that gather rows."""

from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common.access import View, store
from ..common.arguments import Forward
from ..common.dropout import OwnRows
from ..common.fragments import ROWS, element_bytes, element_type, first_column, first_row, select
from ..common.options import Alibi, Options, sink_of
from ..common.output import PackedStore, normalize, store_float_row
from ..common.softmax import Closed
from ..instances import ForwardInstance
from ..masks.arguments import Lists
from .arguments import Ragged, spoiled
from .tile_list import Entry, Tile


@dataclass(frozen=True)
class PackedTile:
    """Row r is query r // group of head r % group."""

    config: ForwardInstance
    args: Ragged
    tile: Tile
    broken: Boolean

    @staticmethod
    def of(config: ForwardInstance, args: Ragged, tile_index: Int32, entry: Entry) -> "PackedTile":
        tile = args.tile_list.tile(config, args.batch, tile_index, entry)
        return PackedTile(config, args, tile, args.batch.is_broken(tile.span))

    @property
    def element_bytes(self) -> int:
        return element_bytes(self.config.dtype)

    @property
    def key_bytes(self) -> int:
        """The size of an element of K or V."""
        return 1 if self.config.fp8 else self.element_bytes

    @property
    def rows(self) -> Int32:
        return self.tile.span.queries * Int32(self.args.group.value)

    def dense(self) -> Forward:
        tile, span, lists = self.tile, self.tile.span, self.args.lists
        dense = self.args.dense(self.args.batch.visibility(span.queries, span.keys, span.middle, self.args.group))
        own = Lists(lists.of(span.sequence, tile.head, Int32(0)), *[Int64(0)] * 4)
        return dense._replace(lists=own, list_share=(tile.split, tile.splits))

    def for_own_rows(self, options: Options) -> Options:
        span, own = self.tile.span, self._own_rows(options.warp_row)
        slopes = tuple(self.args.slope(span.sequence, head) for _, head in own)
        queries, heads = zip(*own, strict=True)
        alibi = Alibi(self.args.slopes != 0, slopes, tuple(span.middle + query for query in queries))
        mask = options.mask and replace(options.mask, sequence=span.sequence, heads=heads, rows=queries)
        return replace(
            options, mask=mask, alibi=alibi, rows=OwnRows(span.sequence, heads, queries, span.dropout_middle)
        )

    def query_address(self, view: View, row: Int32, size: int = 0) -> Int64:
        """`size` is that of an element, if it is not the instance's."""
        return self._address(view, *self._unpack(row), size or self.element_bytes)

    def key_address(self, view: View, key: Int32) -> Int64:
        span = self.tile.span
        block, row = self.args.batch.place(span.slot, span.first_key + key, key < span.keys)
        return view.rows().at(block, row, self.tile.head, self.key_bytes)

    def sinks(self, warp_row: Int32) -> list[Float32]:
        """The first split has them."""
        args = self.dense()._replace(sinks=select(self.tile.split == 0, self.args.sinks, Int64(0)))
        return [spoiled(sink_of(args, head), self.broken) for _, head in self._own_rows(warp_row)]

    @cute.jit
    def store(self, output: cute.Tensor, closed: list[Closed], warp_row: Int32, first: Int32 | int = 0) -> None:
        """`first` is the output's first column."""
        if cutlass.const_expr(not self.config.splits_keys) or self.tile.splits == 1:
            self._store_whole(output, closed, warp_row, first)
        else:
            self._store_part(output, closed, warp_row, first)

    def rounded(self, output: cute.Tensor, factors: list[Float32]) -> cute.Tensor:
        return normalize(output, factors, element_type(self.config.dtype))

    def _unpack(self, row: Int32) -> tuple[Int32, Int32]:
        """The query and the head. Rows past the end count as the last one."""
        query, member = self.args.group.split(cutlass.min(row, self.rows - 1))
        return query, self.tile.head * Int32(self.args.group.value) + member

    def _own_rows(self, warp_row: Int32) -> list[tuple[Int32, Int32]]:
        return [self._unpack(warp_row + first_row() + 8 * row) for row in range(ROWS)]

    def _address(self, view: View, query: Int32, head: Int32, element_bytes: int) -> Int64:
        span = self.tile.span
        return view.rows().at(span.sequence, span.first_query + query, head, element_bytes)

    def _limit(self, warp_row: Int32, row: int, column: Int32) -> Int32:
        present = warp_row + first_row() + 8 * row < self.rows
        return select(present, Int32(self.args.outputs.out.columns) - column, Int32(0))

    def _store_whole(self, output: cute.Tensor, closed: list[Closed], warp_row: Int32, first: Int32 | int) -> None:
        outputs, size, lane = self.args.outputs, self.element_bytes, PackedStore.of_lane()
        column = first + (first_column() if size == 4 else lane.column)
        packed = None if size == 4 else self.rounded(output, [x.factor for x in closed])
        for row, place in enumerate(self._own_rows(warp_row)):
            address = self._address(outputs.out, *place, size) + Int64(column * size)
            limit = self._limit(warp_row, row, column)
            if packed is None:
                store_float_row(output, row, closed[row].factor, address, limit)
            else:
                lane.store_row(packed, row, address, limit)
            wanted = (outputs.lse.address != 0) & (column == 0) & (limit > 0)
            store("global", self._address(outputs.lse, *place, 4), [closed[row].lse()], wanted)

    def _store_part(self, output: cute.Tensor, closed: list[Closed], warp_row: Int32, first: Int32 | int) -> None:
        outputs, column = self.args.outputs, first + first_column()
        for row, (query, head) in enumerate(self._own_rows(warp_row)):
            index = Int64(self.tile.part + query * self.tile.splits) * outputs.heads + Int64(head)
            address = outputs.parts + 4 * (index * outputs.out.columns + Int64(column))
            limit = self._limit(warp_row, row, column)
            store_float_row(output, row, closed[row].factor, address, limit)
            store(
                "global",
                outputs.part_stats + 8 * index,
                [closed[row].row_max, closed[row].row_sum],
                (column == 0) & (limit > 0),
            )
