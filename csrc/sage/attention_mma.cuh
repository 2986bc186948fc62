// Quantized attention on mma.sync, for compute capability 8.0 and later (8.9 with e4m3 V).
//
// Warps: four alike, each with 32 of the block's 128 query rows, so that one read of K or V feeds two products.
// Shared memory: two stages of 64 keys, each K then V, filled by cp.async. At most 48 KB, so two blocks fit any SM.
// Barriers: one __syncthreads a step, which says both that this stage is filled and that the other is free.
#pragma once

#include "common/warp_matrix.cuh"
#include "epilogue.cuh"
#include "launcher/native_kernel.h"
#include "query.cuh"

namespace attention::sage {

// This lane's K scales, one for each block of kBlock keys, read a step before they are needed.
template <int kBlock>
struct KeyScales {
  const char* address;
  int64_t stride;
  float current;

  __device__ KeyScales(const AttentionParams& p, const Sequence& keys, int kv_head) {
    const int ways = p.per_thread ? 4 : 1;
    const int block = p.keys.stored_slot(keys, kQuantizedRows) * (kQuantizedRows / kBlock);
    address = p.k_scale.at(keys.index, block * ways + (p.per_thread ? Rows::quad_lane() : 0), kv_head);
    stride = ways * p.k_scale.row_stride;
    current = __ldg(reinterpret_cast<const float*>(address));
  }

  // For a mask's list, whose blocks are not in a row.
  __device__ float at(int block) const { return __ldg(reinterpret_cast<const float*>(address + block * stride)); }

  __device__ float take(bool last) {
    const float taken = current;
    address += stride;
    if (!last) current = __ldg(reinterpret_cast<const float*>(address));
    return taken;
  }
};

// Where P·V is summed. A flushed sum starts from zero at each step, and is then added to float32.
enum class Summed { kFp32, kFp32Flushed, kFp16, kFp16Flushed };

template <int kHeadDim, bool kFp8, Summed kSummed, bool kMasked>
struct MmaAttention {
  static constexpr int kThreads = 128, kRows = 128, kKeys = 64;
  static constexpr int kBands = 2;  // of 16 rows, in a warp
  static constexpr int kWeightWords = kKeys / (kFp8 ? 8 : 4);

  // Rows of 16-byte chunks, swizzled so that eight rows of one chunk meet all banks.
  template <int kTileRows, int kRowBytes>
  struct SharedTile {
    static constexpr int kBytes = kTileRows * kRowBytes, kChunks = kRowBytes / 16;

    __device__ static uint32_t offset(int row, int chunk) {
      return row * kRowBytes + 16 * (chunk ^ (kChunks == 4 ? row / 2 % 4 : row % 8));
    }

    __device__ static void fill(uint32_t target, const char* source, int64_t row_stride, int rows) {
      constexpr int kRowsAtOnce = kThreads / kChunks;
      const int row = threadIdx.x / kChunks, chunk = threadIdx.x % kChunks;
      source += row * row_stride + 16 * chunk;
#pragma unroll
      for (int i = 0; i < kTileRows; i += kRowsAtOnce) {
        copy_async(target + offset(row, chunk) + i * kRowBytes, source + i * row_stride, i < rows - row);
      }
    }
  };
  using KTile = SharedTile<kKeys, kHeadDim>;
  using VTile = SharedTile<kFp8 ? kHeadDim : kKeys, kFp8 ? kKeys : 2 * kHeadDim>;
  static constexpr int kStageBytes = KTile::kBytes + VTile::kBytes;

  __device__ static void gemm_qk(const Query<kHeadDim> (&q)[kBands], uint32_t tile,
                                 float (&scores)[kBands][kKeys / 2]) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int block = 0; block < kKeys / 8; ++block) {
      uint32_t k[kHeadDim / 16];
#pragma unroll
      for (int i = 0; i < kHeadDim / 16; i += 4) {
        load_matrices<false>(k + i, tile + KTile::offset(lane % 8, i + lane / 8) + 8 * block * kHeadDim);
      }
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const uint32_t bias = __float_as_uint(kScoreBias);
        uint32_t sum[] = {bias, bias, bias, bias};
#pragma unroll
        for (int step = 0; step < kHeadDim / 32; ++step) mma_int8(sum, q[band].words + 4 * step, k + 2 * step);
#pragma unroll
        for (int i = 0; i < 4; ++i) scores[band][4 * block + i] = __uint_as_float(sum[i]);
      }
    }
  }

  // Adds one step's weights times 8 channels of V.
  __device__ static void add_block(float* output, const uint32_t* weights, const uint32_t* v) {
    if constexpr (kSummed == Summed::kFp32 || kSummed == Summed::kFp32Flushed) {
      float part[4] = {};
#pragma unroll
      for (int step = 0; step < kWeightWords / 4; ++step) {
        mma_into_fp32<kFp8>(kSummed == Summed::kFp32 ? output : part, weights + 4 * step, v + 2 * step);
      }
#pragma unroll
      for (int i = 0; i < 4 && kSummed == Summed::kFp32Flushed; ++i) output[i] += part[i];
    } else {
      uint32_t part[2] = {};
#pragma unroll
      for (int half = 0; half < 2 && kSummed == Summed::kFp16; ++half) {
        part[half] = pack(output[2 * half], output[2 * half + 1], Dtype::kFloat16);
      }
#pragma unroll
      for (int step = 0; step < kWeightWords / 4; ++step) mma_into_fp16<kFp8>(part, weights + 4 * step, v + 2 * step);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack(part[i / 2], Dtype::kFloat16);
        const float value = i % 2 ? pair.y : pair.x;
        output[i] = kSummed == Summed::kFp16 ? value : output[i] + value;
      }
    }
  }

  __device__ static void gemm_pv(const uint32_t (&weights)[kBands][kWeightWords], uint32_t tile,
                                 float (&output)[kBands][kHeadDim / 2]) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int block = 0; block < kHeadDim / 8; ++block) {
      uint32_t v[kWeightWords / 2];
      if constexpr (kFp8) {
        load_matrices<false>(v, tile + VTile::offset(lane % 8, lane / 8) + 8 * block * kKeys);
      } else {
        load_matrices<true>(v, tile + VTile::offset(lane, block));
        load_matrices<true>(v + 4, tile + VTile::offset(lane, block) + VTile::kBytes / 2);
      }
#pragma unroll
      for (int band = 0; band < kBands; ++band) add_block(output[band] + 4 * block, weights[band], v);
    }
  }

  __device__ static void run(const AttentionParams& p) {
    extern __shared__ __align__(128) char memory[];
    const uint32_t stages = shared_address(memory);

    // A head's last rows go first: under a causal mask they are the longest.
    const int slots = p.queries.slots(kRows), head = blockIdx.x / slots,
              kv_head = head / (int(p.heads) / int(p.kv_heads));
    const Tile found = p.queries.locate(slots - 1 - blockIdx.x % slots, kRows);
    const auto agreed = [](const Sequence& s) {
      return Sequence{uniform(s.index), uniform(s.first), uniform(s.length)};
    };
    const Tile tile{agreed(found.sequence), uniform(found.index)};
    const Sequence keys = agreed(p.keys[tile.sequence.index]);
    const int first_row = tile.index * kRows, warp_row = first_row + uniform(threadIdx.x / 32) * 16 * kBands;
    if (first_row >= tile.sequence.length || keys.length == 0) return;
    // Another block may raise the flag while this one's threads read it.
    const Verdicts& verdicts = p.guard.verdicts;
    if (verdicts.words && __syncthreads_or(verdicts.all_exact() | verdicts.is_exact(verdict_of(p, keys.index, head)))) {
      return;
    }
    const int block_end = key_limit(p, min(first_row + kRows, tile.sequence.length) - 1, keys.length);
    const int warp_end = warp_row < tile.sequence.length ? key_limit(p, warp_row + 16 * kBands - 1, keys.length) : 0;
    const int unmasked_end = key_limit(p, warp_row, keys.length);

    const int stored = p.keys.stored_slot(keys, kQuantizedRows) * kQuantizedRows;
    const char* k = p.k.at(keys.index, stored, kv_head);
    const char* v = kFp8 ? p.v.at(keys.index, 0, kv_head) + stored : p.v.at(keys.index, keys.first, kv_head);
    // `done` counts the keys of the steps so far. Without a mask's list, it is the step's first key.
    const TileList list = p.mask.lists.of(keys.index, head, tile.index);
    const int all_keys = kMasked ? list.count() * kKeys : block_end;
    const auto entry = [&](int done) { return kMasked ? uniform(list.entry(done / kKeys)) : 0; };
    const auto key_of = [&](int done) { return kMasked ? (entry(done) >> 1) * kKeys : done; };
    const auto fetch = [&](int done) {
      const uint32_t stage = stages + done / kKeys % 2 * kStageBytes;
      const int key = key_of(done);
      KTile::fill(stage, k + key * p.k.row_stride, p.k.row_stride, keys.length - key);
      VTile::fill(stage + KTile::kBytes, v + key * (kFp8 ? 1 : p.v.row_stride), p.v.row_stride,
                  kFp8 ? kHeadDim : keys.length - key);
    };
    fetch(0);

    const auto rows = [&](int band) { return Rows{tile.sequence, head, kv_head, warp_row + 16 * band}; };
    KeyScales<kKeys> k_scales(p, keys, kv_head);
    Query<kHeadDim> q[kBands];
    Softmax<kFp8, kMasked> softmax[kBands];
    float output[kBands][kHeadDim / 2] = {};
    const QueryWatch watch(p, rows(0));
#pragma unroll
    for (int band = 0; band < kBands; ++band) q[band].load(p, rows(band));
#pragma unroll
    for (int band = 0; band < kBands; ++band) watch.judge(p, rows(band), q[band]);

    for (int done = 0; done < all_keys; done += kKeys) {
      const int key = key_of(done);
      const bool mixed = entry(done) & 1;
      const float k_scale = kMasked ? k_scales.at(key / kKeys) : k_scales.take(key + kKeys >= block_end);
      wait_for_copies();
      __syncthreads();
      if (done + kKeys < all_keys) fetch(done + kKeys);
      if (key >= warp_end) continue;

      const uint32_t stage = stages + done / kKeys % 2 * kStageBytes;
      float scores[kBands][kKeys / 2];
      uint32_t weights[kBands][kWeightWords];
      gemm_qk(q, stage, scores);
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const auto limit = [&](int half) { return key_limit(p, rows(band).row(half), keys.length) - key; };
        auto line = softmax[band].line(q[band].scale, k_scale);
        const auto bits = bits_of<kMasked, kKeys>(p, rows(band), mixed, key);
        softmax[band].settle(p, scores[band], line, mixed || key + kKeys > unmasked_end, limit, bits, output[band]);
        softmax[band].softmax_step(scores[band], line, weights[band]);
      }
      gemm_pv(weights, stage + KTile::kBytes, output);
    }
#pragma unroll
    for (int band = 0; band < kBands; ++band) finish(p, rows(band), softmax[band], output[band]);
  }
};

template <int kHeadDim, bool kFp8, Summed kSummed, bool kMasked>
__global__ __launch_bounds__(128, kHeadDim == 64
                                      ? 3
                                      : 2) void sage_attention_mma(const __grid_constant__ AttentionParams p) {
  MmaAttention<kHeadDim, kFp8, kSummed, kMasked>::run(p);
}

template <int kHeadDim, bool kFp8, Summed kSummed, bool kMasked>
cudaError_t launch_mma(const AttentionParams& p, cudaStream_t stream) {
  using Kernel = MmaAttention<kHeadDim, kFp8, kSummed, kMasked>;
  static_assert(2 * Kernel::kStageBytes <= 49 * 1024, "an SM of 100 KB should hold two blocks");
  return start(sage_attention_mma<kHeadDim, kFp8, kSummed, kMasked>, p.queries.slots(Kernel::kRows) * p.heads,
               Kernel::kThreads, 2 * Kernel::kStageBytes, stream, p);
}

template <int kHeadDim, bool kFp8, Summed kSummed, bool kMasked = false>
using MmaInstance = NativeKernel<AttentionParams, launch_mma<kHeadDim, kFp8, kSummed, kMasked>>;

}  // namespace attention::sage
