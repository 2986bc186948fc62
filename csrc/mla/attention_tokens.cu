// MLA for few tokens on Hopper. Such a call takes as long as its longest chain of instructions, so a block has one
// token's 16 heads, and spreads each phase of a step of 64 keys over 16 warps. It takes only 16-bit caches of the
// largest sizes.
//
// Warp w
//   copies row w of Q, and four rows of the cache in each step
//   scores 16 keys over a quarter of the 576 columns
//   adds up the quarters of row w, and takes its softmax
//   sums 32 output columns
// Shared memory: two stages of the cache | Q | the quarters' scores | P | each row's factors
// Barriers: a __syncthreads after each of those phases.
#include "common/warp_matrix.cuh"
#include "launcher/native_kernel.h"
#include "softmax.cuh"
#include "token_works.cuh"

namespace attention::mla {
namespace {

constexpr int kGroupKeys = 16, kQuarters = 4, kDepth = (kLatent + kRope) / kQuarters, kColumns = kLatent / kTokenWarps;
constexpr int kRowBytes = 2 * (kLatent + kRope), kPaddedKeys = kStepKeys + 8;

struct Shared {
  char keys[2][kStepKeys][kRowBytes], query[kTokenRows][kRowBytes];
  float2 scores[kQuarters][kTokenRows][kPaddedKeys / 2];
  uint32_t weights[kTokenRows][kPaddedKeys / 2];
  float decays[kTokenRows], inverses[kTokenRows];
  TokenFinder finder;
};

// Eight rows must meet all banks. Padding them would slow cp.async, so they are swizzled.
__device__ uint32_t locate(const char (*rows)[kRowBytes], int row, int byte) {
  return shared_address(rows[row]) + (byte ^ (row & 7) * 16);
}

__device__ void copy_query(const Params& p, const Work& work, Shared& shared) {
  const int row = threadIdx.x / 32, byte = threadIdx.x % 32 * 16;
  const Source source = query_row(p, work, row);
  const uint32_t target = locate(shared.query, row, byte);
  copy_async(target, source.latent + byte, source.present);
  copy_async<kLatent>(target + kLatent, source.latent + byte, source.present);
  if (byte < 2 * kRope) copy_async(target + 2 * kLatent, source.rope + byte, source.present);
}

template <Dtype kDtype>
struct Block {
  const Params& p;
  Shared& shared;
  const Work work;
  const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32), group_key = warp / kQuarters * kGroupKeys;
  const Scaling scaling{p};
  bool bad = false;
  float maximum = -INFINITY, row_sum = 0.0f;  // of this warp's row; the total is this lane's part
  uint32_t query[kDepth / 4];
  float output[kColumns / 2] = {};

  __device__ int own_page(int key) const { return page_of(p, work, key + threadIdx.x / 8); }

  // One group of copies, even if it is empty.
  __device__ void fetch(int key, int page, int stage) {
    if (key + group_key < work.key_end) {
      const int row = threadIdx.x / 8, byte = threadIdx.x % 8 * 16;
      const Source source = cache_row(p, work, key + row, page, bad);
      const uint32_t target = locate(shared.keys[stage], row, byte);
#pragma unroll
      for (int i = 0; i < 2 * kLatent; i += 128) copy_async(target + i, source.latent + byte + i, source.present);
      copy_async(target + 2 * kLatent, source.rope + byte, source.present);
    }
    commit_copies();
  }

  __device__ void gemm_qk(int stage, bool first) {
    const int byte = warp % kQuarters * 2 * kDepth;
    if (first) {
#pragma unroll
      for (int i = 0; i < kDepth / 16; ++i)
        load_matrices<false>(query + 4 * i, locate(shared.query, lane % 16, byte + 32 * i + (lane & 16)));
    }
    const int key = group_key + lane / 16 * 8 + lane % 8;
    float scores[kGroupKeys / 2] = {};
#pragma unroll
    for (int i = 0; i < kDepth / 16; ++i) {
      uint32_t words[4];
      load_matrices<false>(words, locate(shared.keys[stage], key, byte + 32 * i + (lane & 8) * 2));
      mma_16bit<kDtype>(scores, query + 4 * i, words);
      mma_16bit<kDtype>(scores + 4, query + 4 * i, words + 2);
    }
#pragma unroll
    for (int i = 0; i < kGroupKeys / 2; i += 2) {
      shared.scores[warp % kQuarters][own_row(0, i / 2 % 2)][group_key / 2 + i / 4 * 4 + lane % 4] = {scores[i],
                                                                                                      scores[i + 1]};
    }
  }

  __device__ void softmax_step(int keys) {
    float low = 0.0f, high = 0.0f;
#pragma unroll
    for (const auto& quarter : shared.scores) low += quarter[warp][lane].x, high += quarter[warp][lane].y;
    const float factor = scaling.comes_first ? p.scale : 1.0f;
    low = 2 * lane < keys ? low * factor : -INFINITY, high = 2 * lane + 1 < keys ? high * factor : -INFINITY;
    const float next = fmaxf(maximum, across_lanes<1, 32>(fmaxf(low, high), fmaxf));
    const auto weight = [&](float score) {
      return fast_exp2((score - (next == -INFINITY ? 0.0f : next)) * scaling.to_log2);
    };
    const float decay = weight(maximum);
    low = weight(low), high = weight(high);
    maximum = next, row_sum = row_sum * decay + low + high;
    shared.weights[warp][lane] = pack(low, high, kDtype);
    if (lane == 0) shared.decays[warp] = decay;
  }

  __device__ void gemm_pv(int stage, int keys) {
    scale_rows(output, {shared.decays[own_row(0, 0)], shared.decays[own_row(0, 1)]});
    const uint32_t left = shared_address(shared.weights[lane % 16]) + lane / 16 * 16;
#pragma unroll
    for (int key = 0; key < kStepKeys; key += kGroupKeys) {
      if (key >= keys) break;
      uint32_t weights[4], v[4];
      load_matrices<false>(weights, left + 2 * key);
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        load_matrices<true>(v,
                            locate(shared.keys[stage] + key, lane % 16, 2 * (warp * kColumns + column) + (lane & 16)));
        mma_16bit<kDtype>(output + column / 2, weights, v);
        mma_16bit<kDtype>(output + column / 2 + 4, weights, v + 2);
      }
    }
  }

  __device__ void store() {
    row_sum = across_lanes<1, 32>(row_sum, Sum());
    const Totals totals{scaling.row_max(p, maximum), row_sum};
    if (lane == 0) shared.inverses[warp] = totals.inverse(p, work, warp);
    bad = __syncthreads_or(bad);
    if (lane == 0 && warp < work.rows) totals.store(p, work, warp, bad);
    scale_rows(output, bad ? float2{NAN, NAN} : float2{shared.inverses[own_row(0, 0)], shared.inverses[own_row(0, 1)]});
    if (work.part >= 0) return store_part(p, work, 0, warp * kColumns, output);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (own_row(0, half) >= work.rows) return;
      uint32_t* row = reinterpret_cast<uint32_t*>(p.by_token(p.out, work.first_row + own_row(0, half)));
#pragma unroll
      for (int i = 0; i < kColumns / 2; i += 4)
        row[warp * kColumns / 2 + i + lane % 4] = pack(output[i + 2 * half], output[i + 2 * half + 1], kDtype);
    }
  }

  __device__ void run() {
    const int pages[] = {own_page(work.key_begin), own_page(work.key_begin + kStepKeys)};
    copy_query(p, work, shared);
    fetch(work.key_begin, pages[0], 0);
    fetch(work.key_begin + kStepKeys, pages[1], 1);
    bad |= finds_later_fault<kTokenThreads, 1>(p, work, threadIdx.x);
#pragma unroll 1
    for (int key = work.key_begin, stage = 0; key < work.key_end; key += kStepKeys, stage ^= 1) {
      const int keys = work.key_end - key, page = own_page(key + 2 * kStepKeys);
      wait_for_groups<1>();
      __syncthreads();
      if (group_key < keys) gemm_qk(stage, key == work.key_begin);
      __syncthreads();
      softmax_step(keys);
      __syncthreads();
      gemm_pv(stage, keys);
      if (keys > 2 * kStepKeys) __syncthreads();
      fetch(key + 2 * kStepKeys, page, stage);
    }
    wait_for_copies();
    store();
  }
};

template <Dtype kDtype, bool kSplits>
__global__ __launch_bounds__(kTokenThreads, 1) void mla_attention_tokens(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (kSplits) pdl_trigger();
  prefetch_pages(p, (kSplits ? blockIdx.x * kTokenThreads : 0) + threadIdx.x);
  const Request request = Request::read(p, threadIdx.x);
  const Work work = kSplits ? shared.finder.split(p, request) : shared.finder.whole(p, request);
  if (work.rows > 0) Block<kDtype>{p, shared, work}.run();
}

template <bool kSplits>
cudaError_t attend(const Params& p, dim3 grid, cudaStream_t stream) {
  const auto kernel = p.dtype == Dtype::kBfloat16 ? mla_attention_tokens<Dtype::kBfloat16, kSplits>
                                                  : mla_attention_tokens<Dtype::kFloat16, kSplits>;
  return start(kernel, grid, kTokenThreads, sizeof(Shared), stream, p);
}

cudaError_t launch(const Params& p, cudaStream_t stream) {
  if (!p.counts) return attend<false>(p, dim3(p.tokens, ceil_div(p.heads.value, kTokenRows)), stream);
  const cudaError_t status = attend<true>(p, p.max_parts, stream);
  return status == cudaSuccess ? combine(p, {stream, true}) : status;
}

const NativeKernel<Params, launch> instance("mla_tokens");

}  // namespace
}  // namespace attention::mla
