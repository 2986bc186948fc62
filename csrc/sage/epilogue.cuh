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

// Or `finish` would wait for L2.
template <int kHeadDim>
__device__ void prefetch_channels(const AttentionParams& p, const Rows& rows) {
  const float* channels = threadIdx.x & 16 ? p.v_mean : p.v_scale;
  const int64_t own = rows.channels<kHeadDim>(p) + threadIdx.x % 16 * (kHeadDim / 16);
  if (channels) asm volatile("prefetch.global.L1 [%0];" ::"l"(channels + own));
}

template <Dtype kDtype, int kCount>
__device__ void store_rows(const AttentionParams& p, const Rows& rows, const float (&output)[kCount]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = rows.row(half), columns = row < rows.sequence.length ? p.out_columns : 0;
    store_row<kDtype>(p.out.at(rows.sequence.index, rows.sequence.first + row, rows.head), columns, output, half);
  }
}

template <bool kFp8, bool kMasked, int kCount>
__device__ void finish(const AttentionParams& p, const Rows& rows, const Softmax<kFp8, kMasked>& softmax,
                       float (&output)[kCount]) {
  constexpr int kHeadDim = 2 * kCount;
  const OutputWatch watch(p, rows);
  float row_sum[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) row_sum[half] = across_lanes<1, 4>(softmax.row_sum[half], Sum());
  const auto is_unseen = [&](int half) { return kMasked && row_sum[half] == 0.0f; };
  const auto invert = [&](int half) { return is_unseen(half) ? 0.0f : __fdividef(1.0f, row_sum[half]); };
  const float inverse[] = {invert(0), invert(1)};
#pragma unroll
  for (int i = 0; i < kCount; ++i) output[i] *= inverse[i / 2 % 2];

  if (p.v_scale || p.v_mean) {
    const int64_t first = rows.channels<kHeadDim>(p) + 2 * Rows::quad_lane();
    const auto pair = [&](const float* channels, int i, float otherwise) {
      return channels ? __ldg(reinterpret_cast<const float2*>(channels + first) + i) : float2{otherwise, otherwise};
    };
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float2 scale = pair(p.v_scale, i, 1.0f), mean = pair(p.v_mean, i, 0.0f);
#pragma unroll
      for (int j = i; j < i + 4; j += 2) {
        output[j] = fmaf(output[j], scale.x, mean.x), output[j + 1] = fmaf(output[j + 1], scale.y, mean.y);
      }
    }
  }
#pragma unroll
  for (int i = 0; kMasked && i < kCount; ++i) output[i] = is_unseen(i / 2 % 2) ? 0.0f : output[i];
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
    float lse = (__log2f(row_sum[half]) - softmax.shift[half]) * p.lse_unit;
    if (p.k_mean) lse += smoothed_away<kHeadDim>(p, rows, row) * (p.scale_log2 * p.lse_unit);
    if (Rows::quad_lane() == 0 && row < rows.sequence.length) {
      p.lse[(rows.sequence.index * p.heads + rows.head) * p.queries.length + row] = lse;
    }
  }
}

}  // namespace attention::sage
