// Quantizes 16-bit latents into a cache of records. A warp takes a token, and a lane 16 of its first 512 channels.
#include "fp8_rows.cuh"
#include "launcher/native_kernel.h"

namespace attention::mla {
namespace {

constexpr int kWarps = 4;
constexpr float kLargestE4m3 = 448.0f, kLeastScale = 1e-4f;

struct WriteParams {
  const char* latents;
  int64_t token_stride, tokens;
  Dtype dtype;
  const void* slots;
  int64_t are_int64;
  Records records;
  Format format;

  static constexpr int kFloats = 0;
  NAMED_FIELDS(latents, token_stride, tokens, dtype, slots, are_int64, records, format)
};

__global__ __launch_bounds__(32 * kWarps) void write_records(const __grid_constant__ WriteParams p) {
  const int token = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (token >= p.tokens) return;
  const int64_t slot =
      p.are_int64 ? static_cast<const int64_t*>(p.slots)[token] : static_cast<const int32_t*>(p.slots)[token];
  if (uint64_t(slot) >= uint64_t(p.records.rows)) return;
  const auto [target, scales] = p.records.locate(p.format, slot);
  const bool wide = p.format == Format::kRecords576;
  const char* source = p.latents + token * p.token_stride;

  float values[2][8], largest = 0.0f;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    unpack(reinterpret_cast<const uint4*>(source)[2 * lane + half], p.dtype, values[half]);
    // An infinity becomes NaN, which the maximum passes over.
    for (float& value : values[half]) largest = fmaxf(largest, fabsf(value = fmaf(value, 0.0f, value)));
  }
  largest = wide ? across_lanes<1, 8>(largest, fmaxf) : across_lanes<1, 4>(largest, fmaxf);
  const uint32_t exponent = (__float_as_uint(fmaxf(largest / kLargestE4m3, kLeastScale)) + 0x7fffff) >> 23;
  const float factor = __uint_as_float((254 - exponent) << 23);
  const auto word = [&](const float* x) {
    return pack_e4m3(x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor);
  };
  const bool narrows = 16 * lane < fp8_columns(p.format);
  if (narrows)
    reinterpret_cast<uint4*>(target)[lane] = {word(values[0]), word(values[0] + 4), word(values[1]),
                                              word(values[1] + 4)};
  if (wide && lane % 8 == 0) reinterpret_cast<uint32_t*>(scales)[lane / 8] = exponent << 23;
  if (!wide && lane % 4 == 0) scales[lane / 4] = narrows ? exponent : 0;

  const float2 pair = unpack(reinterpret_cast<const uint32_t*>(source)[fp8_columns(p.format) / 2 + lane], p.dtype);
  reinterpret_cast<uint32_t*>(wide ? scales + 16 : target + fp8_columns(p.format))[lane] =
      pack(pair.x, pair.y, Dtype::kBfloat16);
}

cudaError_t launch(const WriteParams& p, cudaStream_t stream) {
  return start(write_records, ceil_div(p.tokens, kWarps), 32 * kWarps, 0, stream, p);
}

const NativeKernel<WriteParams, launch> instance("write_records");

}  // namespace
}  // namespace attention::mla
