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

  // So many lanes share this. A bulk prefetch would hold up the warp.
  template <int kLanes>
  __device__ void prefetch(const Params& p, Format format, int lane) const {
    const int bytes = format == Format::kE4m3         ? p.latent_columns
                      : format == Format::kRecords576 ? kRecordBytes576
                                                      : kRecordBytes512;
#pragma unroll
    for (int line = 0; line < ceil_div(format == Format::kE4m3 ? 4 : 6, kLanes); ++line)
      mla::prefetch(latent + min(128 * (kLanes * line + lane), bytes - 1));
    if (format == Format::kE4m3 && lane == 0) mla::prefetch(tail);
  }

  __device__ uint32_t scale_word(const Params& p, Format format, int group) const {
    if (format == Format::kE4m3) return __float_as_uint(descale(p.latent_descale));
    if (!present) return 0;
    return format == Format::kRecords576 ? __ldg(reinterpret_cast<const uint32_t*>(scales) + group)
                                         : __ldg(reinterpret_cast<const uint16_t*>(scales) + group);
  }
};

// The scale of the first or the second half of a group's channels. A record's is rounded to bfloat16.
__device__ inline float scale_in(Format format, uint32_t word, int half) {
  if (format == Format::kRecords576) return __uint_as_float(pack(0.0f, __uint_as_float(word), Dtype::kBfloat16));
  return __uint_as_float(format == Format::kRecords512 ? max((word >> 8 * half & 0xff) << 23, 1u << 22) : word);
}

__device__ inline uint4 load_chunk(uint32_t address) {
  return *static_cast<const uint4*>(__cvta_shared_to_generic(address));
}

// Stores 16 e4m3 as 8 values at `first`, in shared memory, and 8 at `second`. `pair` converts half of a word.
template <typename Pair>
__device__ void store_widened(const uint4& stored, uint32_t first, uint32_t second, Pair pair) {
  const auto store = [&](uint32_t target, uint32_t low, uint32_t high) {
    *static_cast<uint4*>(__cvta_shared_to_generic(target)) = {pair(low, 0), pair(low, 1), pair(high, 0), pair(high, 1)};
  };
  store(first, stored.x, stored.y);
  store(second, stored.z, stored.w);
}

template <Dtype kDtype>
__device__ void widen_exactly(const uint4& stored, uint32_t first, uint32_t second, float scale) {
  store_widened(stored, first, second, [&](uint32_t word, int half) {
    const float2 values = __half22float2(unpack_e4m3(word, half));
    return pack(values.x * scale, values.y * scale, kDtype);
  });
}

template <Dtype kDtype>
__device__ void widen_in_place(uint32_t first, uint32_t second, float scale) {
  widen_exactly<kDtype>(load_chunk(first), first, second, scale);
}

// The conversion instructions are slow. An e4m3's bits, moved into a bfloat16, are its value times 2^-120, so a scale
// below this can undo that.
constexpr float kMaxQuickScale = 128.0f;

template <Dtype kDtype, Format kFormat>
__device__ void widen_quickly(const uint4& stored, uint32_t first, uint32_t second, float scale) {
  if (kDtype != Dtype::kBfloat16) return widen_exactly<kDtype>(stored, first, second, scale);
  // Adding 1 flips a byte's sign only if it is NaN. That spoils its whole key anyway.
  uint32_t flipped = 0;
  for (uint32_t word : {stored.x, stored.y, stored.z, stored.w}) flipped |= word ^ (word + 0x01010101);
  const float factor = flipped & 0x80808080 ? NAN : scale * 0x1p120f;
  const __nv_bfloat162 high = __float2bfloat162_rn(factor), low = __float2bfloat162_rn(factor - __low2float(high));
  store_widened(stored, first, second, [&](uint32_t word, int half) {
    uint32_t bits;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(bits) : "r"(word), "r"(half ? 0xb3a2 : 0x9180));  // extends the signs
    bits = bits << 4 & 0x87f087f0;
    const __nv_bfloat162 tiny = reinterpret_cast<const __nv_bfloat162&>(bits);
    const __nv_bfloat162 pair =
        kFormat == Format::kE4m3 ? __hfma2(tiny, high, __hmul2(tiny, low)) : __hmul2(tiny, high);
    return reinterpret_cast<const uint32_t&>(pair);
  });
}

}  // namespace attention::mla
