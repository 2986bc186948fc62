// How kernels address tensors, whether their sequences are of one length or packed end to end.
#pragma once

#include <cstdint>

#include "launcher/named_fields.h"

namespace attention {

template <typename Integer>
__host__ __device__ constexpr Integer ceil_div(Integer value, int step) {
  return (value + step - 1) / step;
}

// Rows of (sequence, row, head). Strides are in bytes. Packed sequences have a sequence stride of 0.
struct View {
  char* data;
  int64_t sequence_stride, row_stride, head_stride;
  NAMED_FIELDS(data, sequence_stride, row_stride, head_stride)

  template <typename T = char>
  __device__ T* at(int sequence, int row, int head) const {
    return reinterpret_cast<T*>(data + sequence * sequence_stride + row * row_stride + head * head_stride);
  }
};

struct Sequence {
  int index;
  int first;  // its first row in a View
  int length;
};

struct Tile {
  Sequence sequence;
  int index;  // within the sequence
};

// A grid has a slot for each tile. Packed sequence b starts at slot offsets[b] / tile + b, so a slot's sequence is
// found by bisection, without a prefix sum. A few slots stay empty.
struct Sequences {
  const int32_t* offsets;  // null unless packed
  int64_t count;
  int64_t length;  // of each sequence, or of all together if packed
  NAMED_FIELDS(offsets, count, length)

  __host__ __device__ int slots(int tile) const {
    return offsets ? int(length) / tile + int(count) : ceil_div(int(length), tile) * int(count);
  }

  __device__ Sequence operator[](int index) const {
    if (!offsets) return {index, 0, int(length)};
    const int first = offset(index);
    return {index, first, max(offset(index + 1) - first, 0)};
  }

  __device__ int first_slot(const Sequence& sequence, int tile) const {
    return offsets ? sequence.first / tile + sequence.index : sequence.index * ceil_div(int(length), tile);
  }

  // The same among tensors that are indexed by sequence, unless they are packed.
  __device__ int stored_slot(const Sequence& sequence, int tile) const {
    return offsets ? first_slot(sequence, tile) : 0;
  }

  // Whether a packed sequence's offsets are in order and in bounds.
  __device__ bool is_sound(int index) const {
    return offsets[index] >= 0 && offsets[index] <= offsets[index + 1] && offsets[index + 1] <= length;
  }

  // An empty slot's tile starts at or past its sequence's end.
  __device__ Tile locate(int slot, int tile) const {
    int low = offsets ? 0 : slot / ceil_div(int(length), tile);
    for (int high = offsets ? int(count) : 0; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (offset(middle) / tile + middle <= slot ? low : high) = middle;
    }
    const Sequence sequence = (*this)[low];
    const int index = slot - first_slot(sequence, tile), tiles = ceil_div(sequence.length, tile);
    return {sequence, index < 0 ? tiles : min(index, tiles)};
  }

 private:
  // Clamped, because offsets on the GPU cannot be checked.
  __device__ int offset(int index) const { return min(max(offsets[index], 0), int(length)); }
};

}  // namespace attention
