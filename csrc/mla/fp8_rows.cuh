// Where the parts of an FP8 cache's row lie, and how its values become 16-bit ones.
#pragma once

#include "requests.cuh"

namespace attention::mla {

// So many channels have one word of scales.
constexpr int kScaleGroup = 128;

// The latent's channels that are in e4m3.
__host__ __device__ constexpr int fp8_columns(Format format) {
  return format == Format::kRecords512 ? kLatent - kRope : kLatent;
}

__device__ inline float descale(const float* given) { return given ? __ldg(given) : 1.0f; }

struct Fp8Row {
  const char *latent, *scales;
  const char* tail;  // the rotary channels, which a record has in bfloat16
  bool present;

  __device__ static Fp8Row of(const Params& p, Format format, const Work& work, int key, int page, bool& bad) {
    if (format == Format::kE4m3) {
      const Source row = cache_row(p, work, key, page, bad);
      return {row.latent, nullptr, row.rope, row.present};
    }
    // The list holds only good rows.
    const int extra = page - int(p.records.rows);
    const auto [values, scales] = extra < 0 ? p.records.locate(format, page) : p.extra_records.locate(format, extra);
    return {values, scales, format == Format::kRecords576 ? scales + 16 : values + fp8_columns(format),
            key < work.key_end};
  }

  __device__ void prefetch(const Params& p, Format format) const {
    if (format != Format::kE4m3)
      return prefetch_bytes(latent, format == Format::kRecords576 ? kRecordBytes576 : kRecordBytes512);
    prefetch_bytes(latent, p.latent_columns);
    prefetch_bytes(tail, p.rope_columns);
  }

  __device__ uint32_t scale_word(const Params& p, Format format, int group) const {
    if (format == Format::kE4m3) return __float_as_uint(descale(p.latent_descale));
    if (!present) return 0;
    return format == Format::kRecords576 ? __ldg(reinterpret_cast<const uint32_t*>(scales) + group)
                                         : __ldg(reinterpret_cast<const uint16_t*>(scales) + group);
  }
};

// The scale of the first or the second half of a group's channels.
__device__ inline float scale_in(Format format, uint32_t word, int half) {
  return __uint_as_float(format == Format::kRecords512 ? max((word >> 8 * half & 0xff) << 23, 1u << 22) : word);
}

// Turns the 16 e4m3 at `first`, in shared memory, into 8 values there and 8 at `second`.
template <Dtype kDtype>
__device__ void widen_in_place(uint32_t first, uint32_t second, float scale) {
  const uint4 stored = *static_cast<const uint4*>(__cvta_shared_to_generic(first));
  const auto pair = [&](uint32_t word, int half) {
    const float2 values = __half22float2(unpack_e4m3(word, half));
    return pack(values.x * scale, values.y * scale, kDtype);
  };
  const auto store = [&](uint32_t target, uint32_t low, uint32_t high) {
    *static_cast<uint4*>(__cvta_shared_to_generic(target)) = {pair(low, 0), pair(low, 1), pair(high, 0), pair(high, 1)};
  };
  store(first, stored.x, stored.y);
  store(second, stored.z, stored.w);
}

}  // namespace attention::mla
