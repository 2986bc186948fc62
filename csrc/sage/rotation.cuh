// Q and K are rotated before they are rounded. `sage/rotation.py` says why, and has the matrices.
//
// They act on each bit of a channel's number separately. The tensor cores take bits 0, 2, 3 and 4, and butterflies in
// registers take bits 1, 5 and 6, which number the blocks. The order of the results is free, as long as Q and K agree,
// and is chosen so that neither needs a shuffle.
#pragma once

#include "common/warp_matrix.cuh"
#include "scales.cuh"

namespace attention::sage {

enum class Side { kQueries, kKeys };

// A warp's 16 rows. Lane l has rows l/4 and l/4 + 8, the two halves.
template <int kHeadDim, Side kSide>
struct Rotated {
  static constexpr int kChunks = kHeadDim / 32, kBlocks = kHeadDim / 16, kWords = kHeadDim / 16;
  // Chunk j has columns 32*j + 8*(l%4) and the next seven.
  using Raw = uint4[2][kChunks];

  float values[2][kChunks][8] = {};
  uint32_t lane = threadIdx.x % 32;

  // Or what follows from the lane would hold registers all through a persistent kernel.
  __device__ Rotated() { asm volatile("" : "+r"(lane)); }

  __device__ static void load(uint4 (&raw)[kChunks], const char* row, int columns) {
    const int lane = threadIdx.x % 4;
#pragma unroll
    for (int j = 0; j < kChunks; ++j) {
      raw[j] = 32 * j < columns - 8 * lane ? __ldg(reinterpret_cast<const uint4*>(row) + lane + 4 * j) : uint4{};
    }
  }

  // Adds a chunk, turned within its two blocks. To the instruction, those are two rows.
  template <Dtype kDtype>
  __device__ void add(int half, int chunk, const uint4& raw) {
    const uint32_t blocks[] = {raw.x, raw.y, raw.z, raw.w};
    const uint32_t matrix[] = {entries<kDtype, 0>(), entries<kDtype, 1>(), entries<kDtype, 2>(), entries<kDtype, 3>()};
    mma_16bit<kDtype>(values[half][chunk], blocks, matrix);
    mma_16bit<kDtype>(values[half][chunk] + 4, blocks, matrix + 2);
  }

  template <Dtype kDtype>
  __device__ void add(const Raw& raw) {
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) add<kDtype>(i / kChunks, i % kChunks, raw[i / kChunks][i % kChunks]);
  }

  __device__ void mix_blocks() {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto value = [&](int block) -> float& { return values[i / 4][block / 2][place(block, i % 4)]; };
#pragma unroll
      for (int block = 3; block < kBlocks; block += 4) value(block) = -value(block);
#pragma unroll
      for (int distance = 1; distance < kBlocks; distance *= 2) {
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          if (block & distance) continue;
          const float first = value(block), second = value(block + distance);
          value(block) = fmaf(lean(distance), second, first);
          value(block + distance) = fmaf(lean(distance), first, -second);
        }
      }
    }
  }

  // Of this lane's part of a row.
  __device__ float largest(int half) const {
    float chains[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) chains[i % 4] = max_or_nan(chains[i % 4], fabsf(at(half, i / 4, i % 4)));
#pragma unroll
    for (int own = 0; own < 4; ++own) chains[own] *= stretch(own);
    return max_or_nan(max_or_nan(chains[0], chains[1]), max_or_nan(chains[2], chains[3]));
  }

  // The two sides' sizes make up for the matrices' own. An infinite value gives NaN.
  __device__ static Scale scale(float largest) {
    constexpr float kGain = kSide == Side::kQueries ? 16 : 256 / growth(kBlocks);
    largest = max_or_nan(largest, 0x1p-100f);
    return {fmaf(largest, 0.0f, largest * (kGain / 127)), 127.0f / largest};
  }

  // Four columns in int8: for Q from 16*i + 4*(l%4) on, and for K from 64*(i/4) + 16*(l%4) + 4*(i%4) on.
  __device__ uint32_t word(int half, int i, float inverse) const {
    // The addition leaves the rounded integer in the low byte.
    const auto bits = [&](int byte) {
      return __float_as_uint(fmaf(at(half, i / 4 * 4 + byte, i % 4), inverse * stretch(i % 4), 0x1.8p23f));
    };
    return __byte_perm(__byte_perm(bits(0), bits(1), 0x40), __byte_perm(bits(2), bits(3), 0x40), 0x5410);
  }

 private:
  // Of one of the four values that a lane owns in a row's block.
  __device__ static constexpr int place(int block, int own) { return own / 2 * 4 + block % 2 * 2 + own % 2; }
  __device__ float at(int half, int block, int own) const { return values[half][block / 2][place(block, own)]; }

  __host__ __device__ static constexpr float lean(int distance) { return 1 - 0.125f / distance; }

  // Of squared norms, in the butterflies.
  __host__ __device__ static constexpr float growth(int blocks) {
    return blocks == 1 ? 1 : growth(blocks / 2) * (1 + lean(blocks / 2) * lean(blocks / 2));
  }

  // What is a lane's number on one side is the value's own on the other.
  __device__ float stretch(int own) const {
    const int quad_lane = lane % 4;
    return fast_exp2((kSide == Side::kKeys ? own + 4 * quad_lane : -quad_lane - 4 * own) * (1.0f / (3 * kHeadDim)));
  }

  __host__ __device__ static constexpr int parity(int two_bits) { return (two_bits ^ two_bits >> 1) & 1; }

  // The lanes for which an element of the B operand is negative. `low` is bits 0 and 2 of its channel.
  __host__ __device__ static constexpr uint32_t negative_lanes(int upper_columns, int low) {
    uint32_t lanes = 0;
    for (int lane = 0; lane < 32; ++lane) {
      const int high = lane % 4, target_lane = lane / 8, target_own = lane / 4 % 2 + 2 * upper_columns;
      const int pairs = kSide == Side::kQueries ? (target_lane & high) ^ (target_own & low)
                                                : (target_lane & low) ^ (target_own & high);
      lanes |= uint32_t(parity(pairs) ^ (low == 3) ^ (high == 3)) << lane;
    }
    return lanes;
  }

  // A word of the B operands. Entries of 1/256 keep every sum finite.
  template <Dtype kDtype, int kWord>
  __device__ uint32_t entries() const {
    constexpr uint32_t kLow = negative_lanes(kWord / 2, kWord % 2 * 2),
                       kHigh = negative_lanes(kWord / 2, kWord % 2 * 2 + 1);
    return (kDtype == Dtype::kBfloat16 ? 0x3b803b80 : 0x1c001c00) | (kLow >> lane & 1) << 15 | kHigh >> lane << 31;
  }
};

__device__ inline int add_squares(uint32_t word, int sum) { return __dp4a(int(word), int(word), sum); }

}  // namespace attention::sage
