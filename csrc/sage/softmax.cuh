// Online softmax on int32 scores, for a warp's 16 rows.
//
// Accumulators start at the bits of kScoreBias, so they end as the float kScoreBias + score and need no conversion. The
// bias then leaves through the multiply-add that scales the score.
#pragma once

#include <cfloat>
#include <cmath>

#include "attention_params.cuh"

namespace attention::sage {

// Between 2^23 and 2^24, with room on both sides for any sum of 128 products of int8.
constexpr float kScoreBias = 32 * 640 * 640;

struct NoWait {
  __device__ void operator()() const {}
};

// With a mask, a row may see no key of a tile, or none at all.
template <bool kFp8, bool kMasked>
struct Softmax {
  // Rounding kScoreBias * factor moves a weight's exponent by up to the factor.
  static constexpr float kMaxFusedFactor = 0x1p-8f;
  // Up to this, every score * factor is finite.
  static constexpr float kSafeFactor = 1.5e32f;
  // How far below its highest a reference may sink, in powers of two. It keeps the sums finite.
  static constexpr float kMaxDescent = 64.0f;

  // A shift that may stay as it starts must be finite, since it is subtracted from itself.
  static constexpr float kFirstShift = kMasked ? FLT_MAX : INFINITY;

  float shift[2] = {kFirstShift, kFirstShift};  // a weight is exp2(score + shift)
  float least_shift[2] = {kFirstShift, kFirstShift};
  float row_sum[2] = {};  // this lane's part of the row sum

  // What turns a tile's biased scores into its weights' exponents. It needs no score, so it is found under the product.
  struct Line {
    float factor[2], offset[2];
  };

  __device__ Line line(const float (&q_scale)[2], float k_scale) const {
    Line line;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      line.factor[half] = q_scale[half] * k_scale;
      line.offset[half] = fmaf(-kScoreBias, line.factor[half], shift[half]);
    }
    return line;
  }

  // What a row's highest reference weighs now.
  __device__ float top_weight(const AttentionParams& p, int half) const {
    return fast_exp2(shift[half] - least_shift[half] + (p.log2_top - p.headroom));
  }

  // Changes the scores and the line so that hidden keys weigh nothing, and each row's largest weight lies between the
  // bottom and the top. `limit` gives a row's key limit, counted from the tile's first key, and `bits` its `RowBits`.
  // Where a row gets a new reference, `output` is scaled to match.
  template <int kCount, typename Limit, typename Bits, int kOutputs>
  __device__ void settle(const AttentionParams& p, float (&scores)[kCount], Line& line, bool masked, Limit limit,
                         Bits bits, float (&output)[kOutputs]) {
    // As unsigned integers, negative factors and NaN count as too large.
    const bool small =
        max(__float_as_uint(line.factor[0]), __float_as_uint(line.factor[1])) <= __float_as_uint(kMaxFusedFactor);
    float largest[2];
    if (__builtin_expect(!masked, 1)) {
      float above_middle[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        largest[half] = largest_of(scores, half);
        above_middle[half] = fmaf(largest[half], line.factor[half], line.offset[half] - p.log2_middle);
      }
      const auto all_within = [&](float value) { return __all_sync(kWholeWarp, small & (value <= p.log2_reach)); };
      if (__builtin_expect(all_within(fmaxf(fabsf(above_middle[0]), fabsf(above_middle[1]))), 1)) return;
      // Only a row's largest must reach the bottom, and not each lane's.
      const bool counts = in_each_row(above_middle[0] >= -p.log2_reach) & in_each_row(above_middle[1] >= -p.log2_reach);
      if (all_within(fmaxf(above_middle[0], above_middle[1])) & counts) return;
    }

    float bias = kScoreBias;
    if (masked || !__all_sync(kWholeWarp, small)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        largest[half] =
            scale_and_hide(scores, half, line.factor[half], limit(half) - 2 * Rows::quad_lane(), bits(half));
        line.factor[half] = 1.0f;
      }
      bias = 0.0f;
    }

    float decay[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Both are rounded so that no weight passes the top, even where scores dwarf it.
      const float own = __fmaf_rd(bias - largest[half], line.factor[half], p.log2_top - p.headroom);
      const float least = __fadd_ru(shift[half], -p.headroom);
      const float most = shift[half] + (p.log2_top - p.headroom - p.log2_bottom);
      const float row_own = across_lanes<1, 4>(own, fminf),
                  wanted = fminf(row_own, __fadd_rd(least_shift[half], kMaxDescent));
      const bool sees_keys = !kMasked || row_own != INFINITY;
      const float next = sees_keys && (wanted < least || wanted > most) ? wanted : shift[half];
      decay[half] = fast_exp2(next - shift[half]);
      shift[half] = next;
      least_shift[half] = fminf(least_shift[half], next);
      row_sum[half] *= decay[half];
      line.offset[half] = fmaf(-bias, line.factor[half], next);
    }
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) output[i] *= decay[i / 2 % 2];
  }

  // Turns settled scores into the A operand of P·V. For e4m3, V's permuted layout matches the order of the accumulator.
  // If the last P·V still reads `operand`, the first kEarly weights are made before `wait` waits for it.
  template <int kEarly = 0, int kCount, typename Wait = NoWait>
  __device__ void softmax_step(const float (&scores)[kCount], const Line& line,
                               uint32_t (&operand)[kCount / (kFp8 ? 4 : 2)], Wait wait = {}) {
    const auto weight = [&](int i) {
      return fast_exp2(fmaf(scores[i], line.factor[i / 2 % 2], line.offset[i / 2 % 2]));
    };
    float early[kCount];
#pragma unroll
    for (int i = 0; i < kEarly; ++i) {
      early[i] = weight(i);
      asm volatile("" : "+f"(early[i]));
    }
    wait();
#pragma unroll
    for (int first = 0; first < kCount; first += 8) {
      float weights[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) weights[i] = first < kEarly ? early[first + i] : weight(first + i);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float* row = weights + 2 * half;
        row_sum[half] += (row[0] + row[1]) + (row[4] + row[5]);
        if constexpr (kFp8) {
          operand[first / 4 + half] = pack_e4m3(row[0], row[1], row[4], row[5]);
        } else {
          operand[first / 2 + half] = pack(row[0], row[1], Dtype::kFloat16);
          operand[first / 2 + half + 2] = pack(row[4], row[5], Dtype::kFloat16);
        }
      }
    }
  }

 private:
  // Whether one of each row's four lanes says so.
  __device__ static bool in_each_row(bool own) {
    uint32_t lanes = __ballot_sync(kWholeWarp, own);
    lanes |= lanes >> 2;
    return (~(lanes | lanes >> 1) & 0x11111111) == 0;
  }

  __device__ static float finite(float value) { return fmaxf(fminf(value, FLT_MAX), -FLT_MAX); }

  // Leaves a row's true scores, and -inf for keys that are not seen or lie `visible` columns past this lane's first.
  // Returns the largest.
  template <int kCount, typename Seen>
  __device__ static float scale_and_hide(float (&scores)[kCount], int half, float factor, int visible, Seen seen) {
    float bias = kScoreBias, largest = -INFINITY;
    if (__builtin_expect(fabsf(factor) > kSafeFactor, 0)) {
#pragma unroll
      for (int j = 0; j < kCount / 2; ++j) {
        float& score = scores[index(half, j)];
        score = finite((score - bias) * finite(factor));
      }
      bias = 0.0f, factor = 1.0f;
    }
#pragma unroll
    for (int j = 0; j < kCount / 2; ++j) {
      float& score = scores[index(half, j)];
      const int column = j / 2 * 8 + j % 2;
      score = column < visible && seen(column) ? (score - bias) * factor : -INFINITY;
      largest = fmaxf(largest, score);
    }
    return largest;
  }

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
