// A warp's 16 rows of Q, as int8 operands in registers.
#pragma once

#include "attention_params.cuh"
#include "rotation.cuh"

namespace attention::sage {

template <int kHeadDim>
struct Query {
  // Word 2*i + half holds columns 16*i + 4*(lane%4) and the next three, of row(half).
  uint32_t words[kHeadDim / 8];
  float scale[2];  // times the softmax's, in base 2

  __device__ void load(const AttentionParams& p, const Rows& rows) {
    p.q_dtype == Dtype::kInt8 ? load_quantized(p, rows) : quantize(p, rows);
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

  // Rotates first. A scale for each row if per_thread, else one for all 16.
  __device__ void quantize(const AttentionParams& p, const Rows& rows) {
    using Queries = Rotated<kHeadDim, Side::kQueries>;
    typename Queries::Raw raw;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = rows.row(half);
      const char* source = p.q.at(rows.sequence.index, rows.sequence.first + row, rows.head);
      Queries::load(raw[half], source, row < rows.sequence.length ? p.q_columns : 0);
    }
    Queries queries;
    if (p.q_dtype == Dtype::kBfloat16) {
      queries.template add<Dtype::kBfloat16>(raw);
    } else {
      queries.template add<Dtype::kFloat16>(raw);
    }
    queries.mix_blocks();

    float largest[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) largest[half] = across_lanes<1, 4>(queries.largest(half), Largest());
    if (!p.per_thread) largest[0] = largest[1] = across_lanes<4, 32>(max_or_nan(largest[0], largest[1]), Largest());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Scale step = Queries::scale(largest[half]);
      scale[half] = step.size;
#pragma unroll
      for (int i = 0; i < kWords; ++i) words[2 * i + half] = queries.word(half, i, step.inverse);
    }
  }
};

}  // namespace attention::sage
