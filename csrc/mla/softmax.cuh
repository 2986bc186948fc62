// Online softmax and the results, for a warp's 16 rows.
//
// Lane l holds rows l/4 and l/4 + 8. Value i of an accumulator is in row i/2 % 2, and column 8*(i/4) + i%2 + 2*(l%4).
#pragma once

#include <cmath>

#include "totals.cuh"

namespace attention::mla {

// Within the tile, for the warp that has its `band`-th 16 rows.
__device__ inline int own_row(int band, int half) { return 16 * band + threadIdx.x % 32 / 4 + 8 * half; }

// A positive scale can wait until the maximum is subtracted. Any other is applied first.
struct Scaling {
  bool comes_first;
  float to_log2;

  __device__ explicit Scaling(const Params& p)
      : comes_first(!(p.scale > 0x1p-100f && p.scale < 0x1p100f)), to_log2(comes_first ? kLog2E : p.scale * kLog2E) {}

  __device__ float row_max(const Params& p, float maximum) const { return maximum * (comes_first ? 1.0f : p.scale); }
};

// The maximum is exact, not lazy: the largest weight is then 1, which bfloat16 does not round.
struct Softmax {
  // Past this, the rounding of maximum * scale would show in the weights, so the subtraction must come first.
  static constexpr float kMaxFusedShift = 256.0f;

  int limit[2];  // a row's first unseen key, less this lane's first column
  Scaling scaling;
  float maximum[2] = {-INFINITY, -INFINITY};
  float row_sum[2] = {};  // this lane's part
  float shift[2] = {};    // a weight is exp2(score * to_log2 + shift)
  bool subtracts_first = false;

  __device__ Softmax(const Params& p, const Work& work, int band) : scaling(p) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = p.heads.quotient(work.first_row + min(own_row(band, half), work.rows - 1));
      limit[half] = min(token + work.diagonal, work.key_end) - threadIdx.x % 4 * 2;
    }
  }

  // Turns the scores of the keys from `key` on into the A operand of P·V. Returns what the output so far shrinks by,
  // which `shrink` is told if any row's maximum has moved.
  template <Dtype kDtype, int kCount, typename Shrink>
  __device__ float2 softmax_step(const Params& p, float (&scores)[kCount], int key, uint32_t (&weights)[kCount / 2],
                                 Shrink shrink) {
    const auto [scales_first, to_log2] = scaling;
    if (__any_sync(kWholeWarp, scales_first || min(limit[0], limit[1]) - key <= 2 * kCount - 7)) {
      const float factor = scales_first ? p.scale : 1.0f;
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        scores[i] = i / 4 * 8 + i % 2 < limit[i / 2 % 2] - key ? scores[i] * factor : -INFINITY;
    }
    float largest[2], decay[] = {1.0f, 1.0f};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      largest[half] = maximum[half];
#pragma unroll
      for (int i = 2 * half; i < kCount; i += 4) largest[half] = fmaxf(largest[half], fmaxf(scores[i], scores[i + 1]));
    }
    if (__any_sync(kWholeWarp, subtracts_first || largest[0] > maximum[0] || largest[1] > maximum[1])) {
      float origin[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float next = across_lanes<1, 4>(largest[half], fmaxf);
        origin[half] = next == -INFINITY ? 0.0f : next;
        decay[half] = fast_exp2((maximum[half] - origin[half]) * to_log2);
        maximum[half] = next;
        row_sum[half] *= decay[half];
        shift[half] = -origin[half] * to_log2;
      }
      subtracts_first = __any_sync(kWholeWarp, fmaxf(fabsf(shift[0]), fabsf(shift[1])) > kMaxFusedShift);
      if (__builtin_expect(subtracts_first, 0)) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) scores[i] -= origin[i / 2 % 2];
        shift[0] = shift[1] = 0.0f;
      }
      shrink(float2{decay[0], decay[1]});
    }
#pragma unroll
    for (int word = 0; word < kCount / 2; ++word) {
      const float low = fast_exp2(fmaf(scores[2 * word], to_log2, shift[word % 2]));
      const float high = fast_exp2(fmaf(scores[2 * word + 1], to_log2, shift[word % 2]));
      row_sum[word % 2] += low + high;
      weights[word] = pack(low, high, kDtype);
    }
    return {decay[0], decay[1]};
  }

  // Completes the totals, and returns what normalizes the output.
  __device__ float2 close(const Params& p, const Work& work, int band) {
#pragma unroll
    for (float& sum : row_sum) sum = across_lanes<1, 4>(sum, Sum());
    return {totals(p, 0).inverse(p, work, own_row(band, 0)), totals(p, 1).inverse(p, work, own_row(band, 1))};
  }

  __device__ void store_lse(const Params& p, const Work& work, int band, bool bad) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (threadIdx.x % 4 == 0 && own_row(band, half) < work.rows)
        totals(p, half).store(p, work, own_row(band, half), bad);
    }
  }

  __device__ Totals totals(const Params& p, int half) const {
    return {scaling.row_max(p, maximum[half]), row_sum[half]};
  }
};

template <int kCount>
__device__ void scale_rows(float (&output)[kCount], float2 factors) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) output[i] *= i / 2 % 2 ? factors.y : factors.x;
}

// A split's result stays in float32.
template <int kCount>
__device__ void store_part(const Params& p, const Work& work, int band, int column, const float (&output)[kCount]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = own_row(band, half);
    if (row >= work.rows) return;
    float* target = p.part_out + (work.part * p.part_rows + row) * kLatent + column + threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      *reinterpret_cast<float2*>(target + 2 * i) = {output[i + 2 * half], output[i + 2 * half + 1]};
  }
}

}  // namespace attention::mla
