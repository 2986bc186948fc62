// Online softmax on int32 scores, for a warp's 16 rows.
//
// Accumulators start at the bits of kScoreBias, so they end as the float kScoreBias + score and need no conversion. The
// bias then leaves through the multiply-add that scales the score.
#pragma once

#include <cmath>

#include "attention_params.cuh"

namespace attention::sage {

// Between 2^23 and 2^24, with room on both sides for any sum of 128 products of int8.
constexpr float kScoreBias = 32 * 640 * 640;

template <bool kFp8>
struct Softmax {
  // Rounding kScoreBias * factor moves a weight's exponent by up to the factor.
  static constexpr float kMaxFusedFactor = 0x1p-8f;
  // Keeps every score * factor finite.
  static constexpr float kMaxFactor = 1.5e32f;

  float shift[2] = {INFINITY, INFINITY};  // a weight is exp2(score + shift)
  float least[2] = {INFINITY, INFINITY};  // the shift, less the headroom
  float total[2] = {};                    // this lane's part of the row sum

  // What turns a tile's integers into base-2 scores. It needs no score, so it is found while the product runs.
  struct Factors {
    float row[2];
    bool fused;

    __device__ Factors(const float (&q_scale)[2], float k_scale, bool masked) {
#pragma unroll
      for (int half = 0; half < 2; ++half) row[half] = q_scale[half] * k_scale;
      // As unsigned integers, negative factors and NaN count as too large.
      const bool small = max(__float_as_uint(row[0]), __float_as_uint(row[1])) <= __float_as_uint(kMaxFusedFactor);
      fused = __all_sync(kWholeWarp, small && !masked);
    }
  };

  // Turns biased scores into weights, in place. `limit` gives a row's key limit, counted from the tile's first key.
  // Where a row gets a new reference, its `output` so far shrinks to match.
  template <int kCount, typename Limit, int kOutputs>
  __device__ void weigh(const AttentionParams& p, float (&scores)[kCount], Factors factors, Limit limit,
                        float (&output)[kOutputs]) {
    float bias = kScoreBias;
    float largest[2];
    if (__builtin_expect(factors.fused, 1)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) largest[half] = largest_of(scores, half);
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int visible = limit(half) - 2 * Rows::quad_lane();
        float factor = factors.row[half];
        if (fabsf(factor) > kMaxFactor) factor = copysignf(kMaxFactor, factor);
        largest[half] = -INFINITY;
#pragma unroll
        for (int j = 0; j < kCount / 2; ++j) {
          float& score = scores[index(half, j)];
          score = j / 2 * 8 + j % 2 < visible ? (score - bias) * factor : -INFINITY;
          largest[half] = fmaxf(largest[half], score);
        }
        factors.row[half] = 1.0f;
      }
      bias = 0.0f;
    }

    float wanted[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // This and `least` are rounded so that no weight passes the top, even where scores dwarf it.
      wanted[half] = __fmaf_rd(bias - largest[half], factors.row[half], p.log2_reference);
    }
    if (__builtin_expect(__any_sync(kWholeWarp, wanted[0] < least[0] || wanted[1] < least[1]), 0)) {
      float decay[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float of_row = across_lanes<1, 4>(wanted[half], fminf);
        const float next = of_row < least[half] ? of_row : shift[half];
        decay[half] = fast_exp2(next - shift[half]);
        shift[half] = next;
        least[half] = __fadd_ru(next, -p.headroom);
        total[half] *= decay[half];
      }
#pragma unroll
      for (int i = 0; i < kOutputs; ++i) output[i] *= decay[i / 2 % 2];
    }

    const float offset[] = {fmaf(-bias, factors.row[0], shift[0]), fmaf(-bias, factors.row[1], shift[1])};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int half = i / 2 % 2;
      scores[i] = fast_exp2(fmaf(scores[i], factors.row[half], offset[half]));
      total[half] += scores[i];
    }
  }

  // Rounds weights into the A operand of P·V. For e4m3, V's permuted layout matches the order of the accumulator.
  template <int kCount>
  __device__ static void round(const float (&weights)[kCount], uint32_t (&operand)[kCount / (kFp8 ? 4 : 2)]) {
#pragma unroll
    for (int word = 0; word < kCount / (kFp8 ? 4 : 2); ++word) {
      if constexpr (kFp8) {
        const int i = word / 2 * 8 + word % 2 * 2;
        operand[word] = pack_e4m3(weights[i], weights[i + 1], weights[i + 4], weights[i + 5]);
      } else {
        operand[word] = pack(weights[2 * word], weights[2 * word + 1], Dtype::kFloat16);
      }
    }
  }

 private:
  // Positive floats order like integers, of which Hopper compares three at a time.
  template <int kCount>
  __device__ static float largest_of(const float (&scores)[kCount], int half) {
    const auto bits = [&](int j) { return __float_as_int(scores[index(half, j)]); };
    int chains[2] = {max(bits(0), bits(1)), max(bits(2), bits(3))};
#pragma unroll
    for (int j = 4; j < kCount / 2; j += 2) chains[j / 2 % 2] = __vimax3_s32(chains[j / 2 % 2], bits(j), bits(j + 1));
    return __int_as_float(max(chains[0], chains[1]));
  }

  // The place in an accumulator of a lane's j-th value in a row.
  __device__ static constexpr int index(int half, int j) { return j / 2 * 4 + 2 * half + j % 2; }
};

}  // namespace attention::sage
