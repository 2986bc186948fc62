// The order in which a persistent grid takes its tiles: that of cute_kernels/common/tile_order.py, which explains it.
#pragma once

#include <cstdint>

#include "launcher/named_fields.h"

namespace attention {

struct TileOrder {
  int32_t* counter;  // zeroed before the launch, or null to deal the tiles out in a fixed order
  int64_t row_tiles, tiles, l2_group, blocks;
  // Each tile after the first `whole` is cut into `pieces` of rows, so that the last round occupies more SMs.
  int64_t whole, pieces;
  NAMED_FIELDS(counter, row_tiles, tiles, l2_group, blocks, whole, pieces)

  __device__ int tile_count() const { return whole + (tiles - whole) * pieces; }

  // A tile index's tile, and its piece or -1.
  __device__ int2 cut(int tile_index) const {
    if (tile_index < whole) return make_int2(tile_index, -1);
    const uint32_t past = tile_index - whole;
    return make_int2(whole + past / uint32_t(pieces), past % uint32_t(pieces));
  }

  // The batch-head (sequence * heads + head) and the row tile.
  __device__ int2 locate(int tile) const {
    const uint32_t batch_heads = uint32_t(tiles) / uint32_t(row_tiles), group_tiles = l2_group * row_tiles;
    const uint32_t left = tiles - 1 - tile, end = batch_heads - left / group_tiles * uint32_t(l2_group);
    const uint32_t width = min(end, uint32_t(l2_group)), place = left % group_tiles;
    return make_int2(end - 1 - place % width, place / width);
  }

  // The same, in an order that starts with row tile 0 of every batch-head.
  __device__ int2 locate_first_rows_first(int tile) const {
    const int batch_heads = uint32_t(tiles) / uint32_t(row_tiles);
    if (tile < batch_heads) return make_int2(tile, 0);
    const auto [batch_head, row_tile] =
        TileOrder{nullptr, row_tiles - 1, tiles - batch_heads, l2_group}.locate(tile - batch_heads);
    return make_int2(batch_head, row_tile + 1);
  }

  // For a block that has `done` tiles behind it. Its first tile index is its own number.
  __device__ int next_tile_index(int done) const {
    if (counter) return gridDim.x + atomicAdd(counter, 1);
    return done * gridDim.x + (done % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  }
};

}  // namespace attention
