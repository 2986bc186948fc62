// A mask's lists and bits, as cute_kernels/masks/arguments.py describes them.
#pragma once

#include <cstdint>

#include "launcher/named_fields.h"

namespace attention::sage {

struct MaskTable {
  const char* address;
  int64_t sequence_stride, head_stride, query_stride, key_stride;
  NAMED_FIELDS(address, sequence_stride, head_stride, query_stride, key_stride)
};

// The tiles of keys that one tile of rows visits, at least one.
struct TileList {
  const int32_t* words;

  __device__ int count() const { return max(words[0], 1); }
  // An empty list gets the first tile, which its bits hide.
  __device__ int entry(int step) const { return words[0] ? words[1 + step] : 1; }
};

struct MaskLists {
  const char* address;
  int64_t sequence_stride, head_stride, row_stride, member_shift;
  NAMED_FIELDS(address, sequence_stride, head_stride, row_stride, member_shift)

  __device__ TileList of(int sequence, int head, int row_tile) const {
    return {reinterpret_cast<const int32_t*>(address + sequence * sequence_stride + head * head_stride +
                                             row_tile * row_stride)};
  }
};

// One row's bits for a tile of keys, from this lane's first column on.
template <int kKeys>
struct RowBits {
  uint32_t words[kKeys / 32];

  __device__ bool operator()(int column) const { return words[column / 32] >> column % 32 & 1; }
};

struct AllSeen {
  __device__ bool operator()(int) const { return true; }
};

struct Mask {
  static constexpr int kCell = 64;

  MaskTable table;
  int64_t block_shift;
  const char* bits;
  int64_t stored_cell_bytes, last_entry, queries, keys;
  MaskLists lists;
  const int32_t* needs_values;  // null, or whether a floating mask is more than its bits, which makes all heads exact
  NAMED_FIELDS(table, block_shift, bits, stored_cell_bytes, last_entry, queries, keys, lists, needs_values)

  template <int kKeys>
  __device__ RowBits<kKeys> row_bits(bool mixed, int sequence, int head, int query, int first_key) const {
    const int shift = block_shift;
    const char* row = table.address + sequence * table.sequence_stride + head * table.head_stride +
                      (min(query, int(queries) - 1) / kCell >> shift) * table.query_stride;
    RowBits<kKeys> found;
#pragma unroll
    for (int cell = 0; cell < kKeys / kCell; ++cell) {
      uint2 pair{~0u, ~0u};
      if (mixed) {
        const int key = first_key + cell * kCell, column = min(key, int(keys) - 1) / kCell >> shift;
        const uint32_t entry = *reinterpret_cast<const uint32_t*>(row + column * table.key_stride);
        const uint32_t within = 2 * (query / kCell & shift) + (key / kCell & shift);
        const int64_t place = (min(entry, uint32_t(last_entry)) << 2 * shift) + within;
        pair = reinterpret_cast<const uint2*>(bits + place * stored_cell_bytes)[query % kCell];
      }
      found.words[2 * cell] = pair.x >> threadIdx.x % 4 * 2, found.words[2 * cell + 1] = pair.y >> threadIdx.x % 4 * 2;
    }
    return found;
  }
};

}  // namespace attention::sage
