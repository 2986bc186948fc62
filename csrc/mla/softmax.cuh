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

// Weights are taken relative to `maximum`, which may lag behind the largest score, since moving it rescales the output.
// It lags only while no weight matters much. So a weight that stands out is exactly 1, which bfloat16 does not round.
struct Softmax {
  // Past this, the rounding of maximum * scale would show in the weights, so the subtraction must come first.
  static constexpr float kMaxFusedShift = 256.0f;

  // A weight above 1 is at most half of its lane's sum so far, and at most 2^this.
  static constexpr float kMaxLag = 8.0f;

  int limit[2];  // a row's first unseen key, less this lane's first column
  Scaling scaling;
  float maximum[2] = {-INFINITY, -INFINITY};
  float largest[2] = {-INFINITY, -INFINITY};  // of this lane's scores
  float row_sum[2] = {};                      // this lane's part
  float shift[2] = {};                        // a weight is exp2(score * to_log2 + shift)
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
    float decay[] = {1.0f, 1.0f};
    bool moves = subtracts_first;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 2 * half; i < kCount; i += 4) largest[half] = fmaxf(largest[half], fmaxf(scores[i], scores[i + 1]));
      moves |= (largest[half] - maximum[half]) * to_log2 > fminf(fmaxf(fast_log2(row_sum[half]) - 1.0f, 0.0f), kMaxLag);
    }
    if (__any_sync(kWholeWarp, moves)) {
      float origin[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        decay[half] = catch_up(half);
        origin[half] = maximum[half] == -INFINITY ? 0.0f : maximum[half];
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

  // Moves a row's maximum to its largest score, and returns what its weights shrink by.
  __device__ float catch_up(int half) {
    const float next = across_lanes<1, 4>(largest[half], fmaxf);
    const float decay = next == maximum[half] ? 1.0f : fast_exp2((maximum[half] - next) * scaling.to_log2);
    maximum[half] = next;
    row_sum[half] *= decay;
    return decay;
  }

  // Completes the totals, and returns what normalizes the output.
  __device__ float2 close(const Params& p, const Work& work, int band) {
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float decay = catch_up(half);
      row_sum[half] = across_lanes<1, 4>(row_sum[half], Sum());
      factors[half] = decay * totals(p, half).inverse(p, work, own_row(band, half));
    }
    return {factors[0], factors[1]};
  }

  __device__ void store_lse(const Params& p, const Work& work, int band, bool bad) const {
    const int half = threadIdx.x % 4, row = own_row(band, half);
    const Totals own = half ? totals(p, 1) : totals(p, 0);
    if (half < 2 && row < work.rows) own.store(p, work, row, bad);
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

// A split's result stays in float32. Of every 16 columns, the four that a lane has lie together.
template <int kCount>
__device__ void store_part(const Params& p, const Work& work, int band, int column, const float (&output)[kCount]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = own_row(band, half);
    if (row >= work.rows) return;
    float* target = p.part_out + (work.part + row) * kLatent + column + threadIdx.x % 4 * 4;
#pragma unroll
    for (int i = 0; i < kCount; i += 8) {
      const float* own = output + i + 2 * half;
      *reinterpret_cast<float4*>(target + 2 * i) = {own[0], own[1], own[4], own[5]};
    }
  }
}

}  // namespace attention::mla
