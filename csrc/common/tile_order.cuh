// The order in which a persistent grid takes its tiles: that of cute_kernels/common/tile_order.py, which explains it.
#pragma once

#include <cstdint>

namespace attention {

struct TileOrder {
  int32_t* counter;  // zeroed before the launch, or null to deal the tiles out in a fixed order
  int64_t row_tiles, tiles, section, blocks;
  // Each tile after the first `whole` is cut into `pieces` of rows, so that the last round occupies more SMs.
  int64_t whole, pieces;

  __device__ int tickets() const { return whole + (tiles - whole) * pieces; }

  // A ticket's tile, and its piece or -1.
  __device__ int2 cut(int ticket) const {
    if (ticket < whole) return make_int2(ticket, -1);
    const uint32_t past = ticket - whole;
    return make_int2(whole + past / uint32_t(pieces), past % uint32_t(pieces));
  }

  // The slice (sequence * heads + head) and the row tile.
  __device__ int2 locate(int tile) const {
    const uint32_t slices = uint32_t(tiles) / uint32_t(row_tiles), section_tiles = section * row_tiles;
    const uint32_t left = tiles - 1 - tile, end = slices - left / section_tiles * uint32_t(section);
    const uint32_t width = min(end, uint32_t(section)), place = left % section_tiles;
    return make_int2(end - 1 - place % width, place / width);
  }

  // The same, in an order that starts with row tile 0 of every slice.
  __device__ int2 locate_first_rows_first(int tile) const {
    const int slices = uint32_t(tiles) / uint32_t(row_tiles);
    if (tile < slices) return make_int2(tile, 0);
    const auto [slice, row_tile] = TileOrder{nullptr, row_tiles - 1, tiles - slices, section}.locate(tile - slices);
    return make_int2(slice, row_tile + 1);
  }

  // For a block that has `done` tiles behind it. Its first ticket is its own number.
  __device__ int next_ticket(int done) const {
    if (counter) return gridDim.x + atomicAdd(counter, 1);
    return done * gridDim.x + (done % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  }
};

}  // namespace attention
