#pragma once

#include "common/numbers.cuh"
#include "common/tensors.cuh"
#include "common/tile_order.cuh"
#include "scales.cuh"

namespace attention::sage {

// What both attention kernels take; `sage/kernels.py` fills it in.
struct AttentionParams {
  View q;  // int8 with q_scale, or 16-bit to be quantized here
  View k;
  View v;  // float16 rows of keys, or e4m3 rows of channels
  View out;
  View q_scale, k_scale;  // a row is one scale
  // Contiguous (sequences, kv_heads, head size), or null. k_mean is what was taken from K, for the lse.
  const float *v_scale, *v_mean, *k_mean;
  float* lse;  // contiguous (sequences, heads, queries), or null
  Sequences queries, keys;
  int64_t heads, kv_heads;
  int64_t q_columns, out_columns;  // multiples of 8, up to the kernel's head size
  Dtype q_dtype, out_dtype;
  int64_t causal;
  int64_t per_thread;  // the scales' granularity
  int64_t q_span;      // rows that share a scale, or 8 of them if per_thread
  // For the wgmma kernel:
  int64_t flush_keys;  // a power of two, at least one step's
  TileOrder order;

  static constexpr int kFloats = 4;
  float scale_log2;
  float lse_unit;  // 1 for base 2, ln 2 for natural logarithms
  // A row's reference score weighs 2^(log2_top - headroom). A score that would weigh more than 2^log2_top replaces it.
  float log2_top, headroom;
};

// A warp's 16 query rows. Lane l holds rows l/4 and l/4 + 8; in each 8 columns of a result, columns 2*(l%4) and the
// next. So value i of an accumulator is in row i/2 % 2 and column 8*(i/4) + i%2, counted from the lane's first.
struct Rows {
  Sequence sequence;
  int head, kv_head;
  int first;

  __device__ static int quad_lane() { return threadIdx.x % 4; }
  __device__ int row(int half) const { return first + threadIdx.x % 32 / 4 + 8 * half; }

  // Where this lane's columns start in a per-channel tensor.
  template <int kHeadDim>
  __device__ int64_t channels(const AttentionParams& p) const {
    return (sequence.index * p.kv_heads + kv_head) * kHeadDim;
  }
};

// Keys 0 to limit - 1 are visible to a row. Causal masks are aligned top-left.
__device__ inline int key_limit(const AttentionParams& p, int row, int keys) {
  return p.causal ? min(row + 1, keys) : keys;
}

}  // namespace attention::sage
