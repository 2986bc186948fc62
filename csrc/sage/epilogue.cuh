// Stores a warp's 16 rows of the output and the lse.
#pragma once

#include "common/store_rows.cuh"
#include "guard.cuh"

namespace attention::sage {

// q·mean(K): what smoothing took from each score of a row.
template <int kHeadDim>
__device__ float smoothed_away(const AttentionParams& p, const Rows& rows, int row) {
  const uint32_t* q = p.q.at<uint32_t>(rows.sequence.index, rows.sequence.first + row, rows.head);
  const float2* mean = reinterpret_cast<const float2*>(p.k_mean + rows.channels<kHeadDim>(p));
  const int pairs = row < rows.sequence.length ? p.q_columns / 2 : 0;
  float sum = 0.0f;
#pragma unroll 4
  for (int i = Rows::quad_lane(); i < pairs; i += 4) {
    const float2 pair = unpack(q[i], p.q_dtype);
    sum += pair.x * mean[i].x + pair.y * mean[i].y;
  }
  return across_lanes<1, 4>(sum, Sum());
}

template <Dtype kDtype, int kCount>
__device__ void store_rows(const AttentionParams& p, const Rows& rows, const float (&output)[kCount]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = rows.row(half), columns = row < rows.sequence.length ? p.out_columns : 0;
    store_row<kDtype>(p.out.at(rows.sequence.index, rows.sequence.first + row, rows.head), columns, output, half);
  }
}

template <bool kFp8, int kCount>
__device__ void finish(const AttentionParams& p, const Rows& rows, const Softmax<kFp8>& softmax,
                       float (&output)[kCount]) {
  constexpr int kHeadDim = 2 * kCount;
  const OutputWatch watch(p, rows);
  float total[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) total[half] = across_lanes<1, 4>(softmax.total[half], Sum());
  const float inverse[] = {__fdividef(1.0f, total[0]), __fdividef(1.0f, total[1])};
#pragma unroll
  for (int i = 0; i < kCount; ++i) output[i] *= inverse[i / 2 % 2];

  const auto per_channel = [&](const float* channels, auto combine) {
    if (!channels) return;
    const float2* pairs = reinterpret_cast<const float2*>(channels + rows.channels<kHeadDim>(p)) + Rows::quad_lane();
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float2 pair = __ldg(pairs + i);
#pragma unroll
      for (int j = 0; j < 4; ++j) output[i + j] = combine(output[i + j], j % 2 ? pair.y : pair.x);
    }
  };
  per_channel(p.v_scale, [](float value, float scale) { return value * scale; });
  per_channel(p.v_mean, Sum());
  watch.judge(p, rows, softmax, inverse, output);

  if (p.out_dtype == Dtype::kBfloat16) {
    store_rows<Dtype::kBfloat16>(p, rows, output);
  } else {
    store_rows<Dtype::kFloat16>(p, rows, output);
  }

  if (!p.lse) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = rows.row(half);
    float lse = (__log2f(total[half]) - softmax.shift[half]) * p.lse_unit;
    if (p.k_mean) lse += smoothed_away<kHeadDim>(p, rows, row) * (p.scale_log2 * p.lse_unit);
    if (Rows::quad_lane() == 0 && row < rows.sequence.length) {
      p.lse[(rows.sequence.index * p.heads + rows.head) * p.queries.length + row] = lse;
    }
  }
}

}  // namespace attention::sage
