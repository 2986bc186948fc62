// The float32 sum behind Hopper's FP8 accumulator, which cuts each product to 14 bits of the running sum and so must
// start again every few steps. Values are kept as of the softmax's shift at the last flush.
#pragma once

#include <cmath>

#include "common/numbers.cuh"

namespace attention::sage {

template <int kCount>
struct FlushedInRegisters {
  float values[kCount] = {};
  float shift[2] = {INFINITY, INFINITY};

  __device__ void take(const float (&output)[kCount], const float (&now)[2], bool) {
    const float decay[] = {fast_exp2(now[0] - shift[0]), fast_exp2(now[1] - shift[1])};
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = fmaf(values[i], decay[i / 2 % 2], output[i]);
    shift[0] = now[0], shift[1] = now[1];
  }

  __device__ void add_to(float (&output)[kCount], const float (&now)[2]) {
    take(output, now, false);
#pragma unroll
    for (int i = 0; i < kCount; ++i) output[i] = values[i];
  }
};

template <int kCount>
struct FlushedInShared {
  float4* values;  // this lane's first four; a warp's lie side by side
  float shift[2];

  // Spoils `output`.
  __device__ void take(float (&output)[kCount], const float (&now)[2], bool first) {
    if (!first) add_to(output, now);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) values[i / 4 * 32] = {output[i], output[i + 1], output[i + 2], output[i + 3]};
    shift[0] = now[0], shift[1] = now[1];
  }

  __device__ void add_to(float (&output)[kCount], const float (&now)[2]) const {
    const float upper = fast_exp2(now[0] - shift[0]), lower = fast_exp2(now[1] - shift[1]);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 four = values[i / 4 * 32];
      output[i] += four.x * upper;
      output[i + 1] += four.y * upper;
      output[i + 2] += four.z * lower;
      output[i + 3] += four.w * lower;
    }
  }
};

}  // namespace attention::sage
