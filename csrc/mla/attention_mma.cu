// MLA on mma.sync, for compute capability 8.0 and later. A block takes one work.
//
// Warps: two bands of 16 rows, times four quarters. A warp multiplies its quarter of Q's 576 columns, kept in
// registers.
//   The four add their partial scores through shared memory, each takes the softmax, and each sums 128 output columns.
// Shared memory: two stages of 32 keys, filled by cp.async and widened in place | the partial scores. 89 KB.
// Barriers: two __syncthreads a step: this stage is filled and the other free; the partial scores are written.
#include "common/store_rows.cuh"
#include "common/warp_matrix.cuh"
#include "fp8_rows.cuh"
#include "launcher/native_kernel.h"
#include "requests.cuh"
#include "softmax.cuh"

namespace attention::mla {
namespace {

constexpr int kThreads = 256, kKeys = 32, kQuarters = 4;
constexpr int kDepth = (kLatent + kRope) / kQuarters, kColumns = kLatent / kQuarters;
// An odd number of 16-byte chunks, so that eight rows meet all banks.
constexpr int kRowBytes = 2 * (kLatent + kRope) + 16, kStageBytes = kKeys * kRowBytes;
constexpr int kScoresAt = 2 * kStageBytes, kSharedBytes = kScoresAt + kThreads * kKeys / 2 * 4;
static_assert(kSharedBytes <= 99 * 1024);

__device__ void load_query(const Params& p, const Work& work, int band, int quarter, uint32_t (&q)[kDepth / 4]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Source row = query_row(p, work, own_row(band, half));
#pragma unroll
    for (int i = 0; i < kDepth / 8; ++i) {
      const int column = quarter * kDepth + 8 * i + threadIdx.x % 4 * 2;
      const char* source = column < kLatent ? row.latent + 2 * column : row.rope + 2 * (column - kLatent);
      const bool present = column < kLatent ? column < p.latent_columns : column - kLatent < p.rope_columns;
      q[2 * i + half] = present ? __ldg(reinterpret_cast<const uint32_t*>(source)) : 0;
    }
  }
}

template <Dtype kDtype>
__device__ void gemm_qk(const uint32_t (&q)[kDepth / 4], uint32_t stage, int quarter, float (&scores)[kKeys / 2]) {
  const int lane = threadIdx.x % 32;
  const uint32_t own = stage + (lane / 16 * 8 + lane % 8) * kRowBytes + 2 * quarter * kDepth + lane / 8 % 2 * 16;
#pragma unroll
  for (int depth = 0; depth < kDepth / 16; ++depth) {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t k[4];
      load_matrices<false>(k, own + key * kRowBytes + 32 * depth);
      mma_16bit<kDtype>(scores + key / 2, q + 4 * depth, k);
      mma_16bit<kDtype>(scores + key / 2 + 4, q + 4 * depth, k + 2);
    }
  }
}

// All four warps of a band add in the same order, and so get the same bits.
__device__ void add_quarters(float4* partial, int band, int quarter, float (&scores)[kKeys / 2]) {
  const auto cell = [&](int of, int i) {
    return partial + ((band * kQuarters + of) * kKeys / 8 + i / 4) * 32 + threadIdx.x % 32;
  };
#pragma unroll
  for (int i = 0; i < kKeys / 2; i += 4) *cell(quarter, i) = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kKeys / 2; i += 4) {
    scores[i] = scores[i + 1] = scores[i + 2] = scores[i + 3] = 0.0f;
#pragma unroll
    for (int of = 0; of < kQuarters; ++of) {
      const float4 four = *cell(of, i);
      scores[i] += four.x, scores[i + 1] += four.y, scores[i + 2] += four.z, scores[i + 3] += four.w;
    }
  }
}

template <Dtype kDtype>
__device__ void gemm_pv(const uint32_t (&weights)[kKeys / 4], uint32_t stage, int quarter,
                        float (&output)[kColumns / 2]) {
  const int lane = threadIdx.x % 32;
  const uint32_t own = stage + lane % 16 * kRowBytes + 2 * quarter * kColumns + lane / 16 * 16;
#pragma unroll
  for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint32_t v[4];
      load_matrices<true>(v, own + key * kRowBytes + 2 * column);
      mma_16bit<kDtype>(output + column / 2, weights + key / 4, v);
      mma_16bit<kDtype>(output + column / 2 + 4, weights + key / 4, v + 2);
    }
  }
}

// Eight lanes copy a row of the cache. In FP8, each takes 16 of every 128 channels.
struct RowCopy {
  static constexpr int kGroups = kLatent / kScaleGroup;
  const Params& p;
  const int lane = threadIdx.x % 8;
  uint32_t scales[kGroups];

  __device__ void start(uint32_t target, const Work& work, int key, int page, bool& bad) {
    if (p.format == Format::k16Bit) {
      const Source row = cache_row(p, work, key, page, bad);
#pragma unroll
      for (int i = 0; i < kLatent; i += 64)
        copy_async(target + 2 * i + 16 * lane, row.latent + 2 * i + 16 * lane, row.present && i < p.latent_columns);
      return copy_async(target + 2 * kLatent + 16 * lane, row.rope + 16 * lane,
                        row.present && 8 * lane < p.rope_columns);
    }
    const Fp8Row row = Fp8Row::of(p, p.format, work, key, page, bad);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int column = group * kScaleGroup + 16 * lane;
      scales[group] = row.scale_word(p, p.format, group);
      if (column < fp8_columns(p.format))
        copy_async(target + 2 * column, row.latent + column, row.present && column < p.latent_columns);
    }
    if (p.format == Format::kRecords512)
      copy_async(target + 2 * fp8_columns(p.format) + 16 * lane, row.tail + 16 * lane, row.present);
    if (p.format != Format::kE4m3)
      return copy_async(target + 2 * kLatent + 16 * lane, row.tail + 16 * lane, row.present && p.rope_columns > 0);
    if (16 * lane < kRope)
      copy_async(target + 2 * kLatent + 32 * lane, row.tail + 16 * lane, row.present && 16 * lane < p.rope_columns);
  }

  template <Dtype kDtype>
  __device__ void finish(uint32_t target) const {
    wait_for_copies();
    if (p.format == Format::k16Bit) return;
    const auto widen = [&](int column, float scale) {
      widen_in_place<kDtype>(target + 2 * column, target + 2 * column + 16, scale);
    };
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int column = group * kScaleGroup + 16 * lane;
      if (column < fp8_columns(p.format)) widen(column, scale_in(p.format, scales[group], lane / 4));
    }
    if (p.format == Format::kE4m3 && 16 * lane < kRope) widen(kLatent + 16 * lane, descale(p.rope_descale));
  }
};

template <Dtype kDtype>
__global__ __launch_bounds__(kThreads, 1) void mla_attention_mma(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char memory[];
  if (!p.counts) prefetch_offsets(p);
  if (blockIdx.x >= work_count(p)) return;
  const Work work = work_at(p, blockIdx.x);
  if (work.rows == 0) return;
  const int band = threadIdx.x / 32 % 2, quarter = threadIdx.x / 64, row = threadIdx.x / 8;
  const auto stage = [&](int key) { return shared_address(memory) + key / kKeys % 2 * kStageBytes; };

  bool bad = false;
  int page = page_of(p, work, work.key_begin + row);
  RowCopy copy{p};
  const auto fetch = [&](int key) {
    copy.start(stage(key) + row * kRowBytes, work, key + row, page, bad);
    page = page_of(p, work, key + kKeys + row);
  };
  uint32_t q[kDepth / 4];
  load_query(p, work, band, quarter, q);
  if (work.key_begin < work.key_end) fetch(work.key_begin);
  bad |= finds_later_fault<kThreads>(p, work, threadIdx.x);

  Softmax softmax(p, work, band);
  float output[kColumns / 2] = {};
  for (int key = work.key_begin; key < work.key_end; key += kKeys) {
    copy.finish<kDtype>(stage(key) + row * kRowBytes);
    __syncthreads();
    if (key + kKeys < work.key_end) fetch(key + kKeys);
    const bool active = 16 * band < work.rows;
    float scores[kKeys / 2] = {};
    if (active) gemm_qk<kDtype>(q, stage(key), quarter, scores);
    add_quarters(reinterpret_cast<float4*>(memory + kScoresAt), band, quarter, scores);
    if (!active) continue;
    uint32_t weights[kKeys / 4];
    softmax.softmax_step<kDtype>(p, scores, key, weights, [&](float2 decay) { scale_rows(output, decay); });
    gemm_pv<kDtype>(weights, stage(key), quarter, output);
  }

  bad = __syncthreads_or(bad);
  const float2 inverse = softmax.close(p, work, band);
  if (quarter * kColumns >= p.latent_columns) return;
  scale_rows(output, bad ? float2{NAN, NAN} : inverse);
  if (work.part >= 0) store_part(p, work, band, quarter * kColumns, output);
#pragma unroll
  for (int half = 0; half < 2 && work.part < 0; ++half) {
    const int own = own_row(band, half);
    store_row<kDtype>(p.by_token(p.out, work.first_row + own) + 2 * quarter * kColumns, own < work.rows ? kColumns : 0,
                      output, half);
  }
  if (quarter == 0) softmax.store_lse(p, work, band, bad);
}

cudaError_t launch(const Params& p, cudaStream_t stream) {
  const auto kernel =
      p.dtype == Dtype::kBfloat16 ? mla_attention_mma<Dtype::kBfloat16> : mla_attention_mma<Dtype::kFloat16>;
  return start(kernel, p.max_works(), kThreads, kSharedBytes, stream, p);
}

const NativeKernel<Params, launch_all<launch, false>> instance("mla_sm80");

}  // namespace
}  // namespace attention::mla
