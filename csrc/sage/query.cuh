// A warp's 16 rows of Q, as int8 operands in registers.
#pragma once

#include "attention_params.cuh"
#include "scales.cuh"

namespace attention::sage {

template <int kHeadDim>
struct Query {
  // Word 2*i + half holds columns 16*i + 4*(lane%4) and the next three, of row(half).
  uint32_t words[kHeadDim / 8];
  float scale[2];  // times the softmax's, in base 2

  __device__ void load(const AttentionParams& p, const Rows& rows) {
    if (p.q_dtype == Dtype::kInt8) {
      load_quantized(p, rows);
    } else if (p.q_dtype == Dtype::kBfloat16) {
      quantize<Dtype::kBfloat16>(p, rows);
    } else {
      quantize<Dtype::kFloat16>(p, rows);
    }
    for (float& value : scale) value *= p.scale_log2;
  }

 private:
  static constexpr int kWords = kHeadDim / 16;

  __device__ void load_quantized(const AttentionParams& p, const Rows& rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = rows.row(half), span = row / int(p.q_span);
      const bool present = row < rows.sequence.length;
      const uint32_t* source = p.q.at<uint32_t>(rows.sequence.index, row, rows.head) + Rows::quad_lane();
#pragma unroll
      for (int i = 0; i < kWords; ++i) words[2 * i + half] = present ? __ldg(source + 4 * i) : 0;
      const int index = p.per_thread ? 8 * span + row % 8 : span;
      scale[half] = present ? *p.q_scale.at<float>(rows.sequence.index, index, rows.head) : 0.0f;
    }
  }

  // A scale for each row if per_thread, else one for all 16.
  template <Dtype kDtype>
  __device__ void quantize(const AttentionParams& p, const Rows& rows) {
    uint2 raw[2][kWords];
    float largest[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = rows.row(half);
      const int columns = row < rows.sequence.length ? p.q_columns - 4 * Rows::quad_lane() : 0;
      const uint2* source =
          p.q.at<uint2>(rows.sequence.index, rows.sequence.first + row, rows.head) + Rows::quad_lane();
#pragma unroll
      for (int i = 0; i < kWords; ++i) raw[half][i] = 16 * i < columns ? __ldg(source + 4 * i) : uint2{};
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Without their signs, floats order like integers, NaN last; and two are compared at a time.
      uint32_t pair = 0;
#pragma unroll
      for (const uint2& four : raw[half]) pair = __vmaxu2(pair, __vmaxu2(four.x & 0x7fff7fff, four.y & 0x7fff7fff));
      largest[half] = across_lanes<1, 4>(unpack(max(pair >> 16, pair & 0xffff), kDtype).x, Largest());
    }
    if (!p.per_thread) largest[0] = largest[1] = across_lanes<4, 32>(max_or_nan(largest[0], largest[1]), Largest());

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Scale step = int8_scale(largest[half]);
      scale[half] = step.size;
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const float2 low = unpack(raw[half][i].x, kDtype), high = unpack(raw[half][i].y, kDtype);
        words[2 * i + half] =
            pack_int8(low.x * step.inverse, low.y * step.inverse, high.x * step.inverse, high.y * step.inverse);
      }
    }
  }
};

}  // namespace attention::sage
