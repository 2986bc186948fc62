// Conversions between float and packed narrow types. All round to nearest even.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>

namespace attention {

constexpr unsigned kWholeWarp = 0xffffffff;

enum class Dtype : int64_t { kInt8, kFloat16, kBfloat16, kFloat32 };

__device__ inline float2 unpack(uint32_t pair, Dtype dtype) {
  if (dtype == Dtype::kBfloat16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  return __half22float2(reinterpret_cast<const __half2&>(pair));
}

__device__ inline void unpack(const uint4& words, Dtype dtype, float (&values)[8]) {
  const uint32_t pairs[] = {words.x, words.y, words.z, words.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack(pairs[i], dtype);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

__device__ inline uint32_t pack(float low, float high, Dtype dtype) {
  uint32_t pair;
  if (dtype == Dtype::kBfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Saturates; NaN gives 0.
__device__ inline uint32_t pack_int8(float a, float b, float c, float d) {
  uint32_t word;
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(word) : "r"(__float2int_rn(d)), "r"(__float2int_rn(c)));
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(__float2int_rn(b)), "r"(__float2int_rn(a)));
  return word;
}

// Saturates at 448.
__device__ inline uint32_t pack_e4m3(float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 890
  uint32_t word;
  asm("{.reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high};}"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
#else
  return __nv_fp8x4_e4m3(float4{a, b, c, d}).__x;
#endif
}

// The lower or the upper two of a word's e4m3.
__device__ inline __half2 unpack_e4m3(uint32_t word, int half) {
  return __nv_cvt_fp8x2_to_halfraw2(word >> 16 * half, __NV_E4M3);
}

// Unlike fmaxf, keeps NaN.
__device__ inline float max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

__device__ inline float fast_exp2(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

__device__ inline float fast_log2(float power) {
  float exponent;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(exponent) : "f"(power));
  return exponent;
}

// Combines lanes that differ only in the bits from kFirst up to, but not including, kEnd.
template <int kFirst, int kEnd, typename Combine>
__device__ float across_lanes(float value, Combine combine) {
#pragma unroll
  for (int distance = kFirst; distance < kEnd; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

// Over this lane and those before it.
template <typename Integer>
__device__ Integer warp_running_sum(Integer sum) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const Integer before = __shfl_up_sync(kWholeWarp, sum, distance);
    if (threadIdx.x % 32 >= distance) sum += before;
  }
  return sum;
}

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};

struct Largest {
  __device__ float operator()(float a, float b) const { return max_or_nan(a, b); }
};

}  // namespace attention
