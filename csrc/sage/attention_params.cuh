#pragma once

#include "common/numbers.cuh"
#include "common/tensors.cuh"
#include "common/tile_order.cuh"
#include "mask.cuh"
#include "scales.cuh"
#include "verdicts.cuh"

namespace attention::sage {

// A head's largest norm and largest scale of K, times `noise_unit`.
struct alignas(8) KeyLimits {
  float norm, step;
};

// A row's squared norm should pass `weights` times its top weight's share, plus `values`.
struct alignas(8) OutputFloors {
  float weights, values;
};

struct Limits {
  KeyLimits keys;
  OutputFloors floors;
};

struct Guard {
  Verdicts verdicts;
  int64_t shared_heads;        // that have one verdict
  Limits* limits;              // for each verdict; the screen makes them from the next two
  const float2* key_sizes;     // of `quantize_keys`
  const float2* value_energy;  // of `channel_statistics`
  NAMED_FIELDS(verdicts, shared_heads, limits, key_sizes, value_energy)
};

// What the screen and both attention kernels take; `sage/steps.py` fills it in.
struct AttentionParams {
  View q;  // int8 with q_scale, or 16-bit to be quantized here
  View k;  // a packed sequence starts at its first slot of kQuantizedRows, here and in e4m3 V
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
  int64_t flush_keys;   // a power of two, at least one step's
  TileOrder order;      // of packed sequences, only the number of tile indices
  int64_t cached_keys;  // for packed sequences: those that stay in L2, summed over the heads of K
  Guard guard;
  Mask mask;  // only for the kernels that take one

  static constexpr int kFloats = 10;
  float scale_log2;
  float lse_unit;  // 1 for base 2, ln 2 for natural logarithms
  // A row's reference score weighs 2^(log2_top - headroom). A score that would weigh more than 2^log2_top replaces it.
  float log2_top, headroom;
  float log2_bottom;              // so does a step's largest score, if it would weigh less than 2^log2_bottom
  float log2_middle, log2_reach;  // a range between the two, for a quicker test
  float noise_unit, weight_floor, value_floor;  // see `sage/guard.py`
  NAMED_FIELDS(q, k, v, out, q_scale, k_scale, v_scale, v_mean, k_mean, lse, queries, keys, heads, kv_heads, q_columns,
               out_columns, q_dtype, out_dtype, causal, per_thread, q_span, flush_keys, order, cached_keys, guard, mask,
               scale_log2, lse_unit, log2_top, headroom, log2_bottom, log2_middle, log2_reach, noise_unit, weight_floor,
               value_floor)
};

__device__ inline int verdict_of(const AttentionParams& p, int sequence, int head) {
  return (sequence * uint32_t(p.heads) + head) / uint32_t(p.guard.shared_heads);
}

// A warp's 16 query rows. Lane l holds rows l/4 and l/4 + 8; in each 8 columns of a result, columns 2*(l%4) and the
// next. So value i of an accumulator is in row i/2 % 2 and column 8*(i/4) + i%2, counted from the lane's first.
struct Rows {
  Sequence sequence;
  int head, kv_head;
  int first;

  __device__ static int quad_lane() { return threadIdx.x % 4; }
  __device__ int row(int half) const { return first + threadIdx.x % 32 / 4 + 8 * half; }
  __device__ int verdict(const AttentionParams& p) const { return verdict_of(p, sequence.index, head); }

  // Where this lane's columns start in a per-channel tensor.
  template <int kHeadDim>
  __device__ int64_t channels(const AttentionParams& p) const {
    return (sequence.index * p.kv_heads + kv_head) * kHeadDim;
  }
};

// Returns a function that gives each of a lane's two rows its bits for a tile.
template <bool kMasked, int kKeys>
__device__ auto bits_of(const AttentionParams& p, const Rows& rows, bool mixed, int key) {
  return [&p, rows, mixed, key](int half) {
    if constexpr (kMasked) {
      return p.mask.row_bits<kKeys>(mixed, rows.sequence.index, rows.head, rows.row(half), key);
    } else {
      return AllSeen{};
    }
  };
}

// Keys 0 to limit - 1 are visible to a row. Causal masks are aligned top-left.
__device__ inline int key_limit(const AttentionParams& p, int row, int keys) {
  return p.causal ? min(row + 1, keys) : keys;
}

}  // namespace attention::sage
