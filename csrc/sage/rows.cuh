// How the quantization kernels read 16-bit rows: a thread takes 8 columns, and a block takes whole rows.
#pragma once

#include "common/numbers.cuh"
#include "common/tensors.cuh"
#include "launcher/native_kernel.h"
#include "scales.cuh"

namespace attention::sage {

constexpr int kQuantizeThreads = 256;

struct Source {
  View view;
  int64_t columns;  // a multiple of 8; later ones read as zeros
  Dtype dtype;
  NAMED_FIELDS(view, columns, dtype)
};

// What a quantization kernel works on. Its head size is the columns' count once padded.
struct Extent {
  Sequences tokens;
  int64_t heads, head_dim;
  NAMED_FIELDS(tokens, heads, head_dim)

  __host__ int blocks(int tile) const { return tokens.slots(tile) * heads; }
};

// What `pick` gives for the head size and the dtype.
template <typename Pick>
auto instance_for(const Source& source, const Extent& extent, Pick pick) {
  const auto sized = [&]<Dtype kDtype>() {
    return extent.head_dim == 64 ? pick.template operator()<64, kDtype>() : pick.template operator()<128, kDtype>();
  };
  return source.dtype == Dtype::kBfloat16 ? sized.template operator()<Dtype::kBfloat16>()
                                          : sized.template operator()<Dtype::kFloat16>();
}

// A block's tile of one head, and a thread's place in it.
template <int kHeadDim>
struct RowBlock {
  static constexpr int kLanes = kHeadDim / 8, kRowsAtOnce = kQuantizeThreads / kLanes;
  static constexpr int kPasses = kQuantizedRows / kRowsAtOnce;

  Sequence sequence;
  int head, tile;
  int row = threadIdx.x / kLanes, column = threadIdx.x % kLanes * 8;

  __device__ RowBlock(const Extent& extent, int tile_rows, uint32_t number = blockIdx.x)
      : head(number % uint32_t(extent.heads)) {
    const Tile found = extent.tokens.locate(number / uint32_t(extent.heads), tile_rows);
    sequence = found.sequence;
    tile = found.index;
  }

  // This thread's row in a pass over the kQuantizedRows from `first` on.
  __device__ int token(int first, int pass) const { return first + pass * kRowsAtOnce + row; }

  // All loads are issued before any is used.
  __device__ void load(const Source& source, int first, uint4 (&raw)[kPasses]) const {
    const int length = column < source.columns ? sequence.length : 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const char* row = source.view.at(sequence.index, sequence.first + token(first, pass), head);
      raw[pass] = token(first, pass) < length ? __ldg(reinterpret_cast<const uint4*>(row + 2 * column)) : uint4{};
    }
  }

  // Where this head starts in a contiguous (sequences, heads, head size).
  __device__ int64_t channels(const Extent& extent) const { return (sequence.index * extent.heads + head) * kHeadDim; }

  // This thread's 8 values of such a tensor, or `otherwise` if it is null.
  __device__ void read_channels(const Extent& extent, const float* tensor, float otherwise, float (&values)[8]) const {
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      const float4 four = tensor ? *reinterpret_cast<const float4*>(tensor + channels(extent) + column + i)
                                 : float4{otherwise, otherwise, otherwise, otherwise};
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
  }
};

template <typename Combine>
__device__ float across_block(float value, float neutral, float (&warps)[32], Combine combine) {
  value = across_lanes<1, 32>(value, combine);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  return across_lanes<1, 32>(threadIdx.x % 32 < blockDim.x / 32 ? warps[threadIdx.x % 32] : neutral, combine);
}

}  // namespace attention::sage
