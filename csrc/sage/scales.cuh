// The quantized formats: scales, and the order of transposed V. `sage/reference.py` has the same arithmetic.
#pragma once

#include "common/numbers.cuh"

namespace attention::sage {

// Rows of a quantization kernel's tile. A packed sequence's scales start at its first slot of this size.
constexpr int kQuantizedRows = 128;

// A value is stored as value * inverse, and stands for stored * size.
struct Scale {
  float size, inverse;
};

__device__ inline Scale int8_scale(float largest) {
  largest = max_or_nan(largest, 1e-7f);
  return {largest / 127.0f, 127.0f / largest};
}

// A channel's scale maps its largest magnitude to `limit`. With a limit of 0, it is the power of two that maps it into
// [1, 2), which rounds nothing.
__device__ inline float channel_scale(float largest, float limit) {
  return limit > 0 ? largest / limit : __uint_as_float(__float_as_uint(largest) & 0x7f800000);
}

// A channel that is all zeros, or too small to invert, is stored as zeros.
__device__ inline float channel_inverse(float scale) { return scale < 0x1p-126f ? 0.0f : 1.0f / scale; }

// The token at a position of transposed V. Each lane of a warp then finds its four keys side by side.
__device__ constexpr int token_at(int position) {
  return (position & ~14) | (position & 12) >> 1 | (position & 2) << 2;
}

__device__ constexpr int position_of(int token) { return (token & ~14) | (token & 6) << 1 | (token & 8) >> 2; }

// Rounds 16 positions of transposed V to e4m3. Those of token `present` and later are padding, and become zeros.
__device__ inline uint4 quantize_positions(const uint32_t (&pairs)[8], Dtype dtype, float mean, float inverse,
                                           int present) {
  float v[16];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float2 pair = unpack(pairs[i], dtype);
    v[2 * i] = (pair.x - mean) * inverse;
    v[2 * i + 1] = (pair.y - mean) * inverse;
  }
  if (present < 16) {
#pragma unroll
    for (int i = 0; i < 16; ++i) v[i] = token_at(i) < present ? v[i] : 0.0f;
  }
  const auto word = [&](int i) { return pack_e4m3(v[i], v[i + 1], v[i + 2], v[i + 3]); };
  return {word(0), word(4), word(8), word(12)};
}

}  // namespace attention::sage
