// MLA on Hopper, on a persistent grid of one block an SM. A work has up to 64 rows, and a step 64 keys.
//
// Warpgroups
//   0 is the producer: it picks work items, and gathers Q and the cache's rows by cp.async, or whole pages by TMA.
//     It widens FP8 rows, which takes longer than attending to them. So two blocks may pair up as a cluster: each takes
//     half of a work's 128 rows, and widens half of its keys for both.
//   1, the leader, takes S = Q·Kᵀ and the softmax, mails P, and sums the left 128 output columns. It has the right
//     part of Q in registers, so shared memory is read less and has room for a third stage.
//   2, the follower, sums the right 384, while the leader is at its next softmax.
// Shared memory
//   announcements and barriers | Q's left part | two left parts of the cache | three right parts | the mail
// Barriers: a Pipeline for each of those, and one for the follower's turn. A part is released by the warpgroup that
//   sums it. Q's right part passes through the cache's pipeline, and is released by the leader. In a pair, the
//   producers have one more, to agree on the next work.
#include <algorithm>

#include "common/wgmma.cuh"
#include "hopper_producer.cuh"
#include "launcher/native_kernel.h"
#include "softmax.cuh"

namespace attention::mla {
namespace {

// What both consumers do, each for its kBlocks times 128 output columns.
template <typename I, int kBlocks>
struct Consumer {
  static constexpr Dtype kDtype = I::kDtype;
  const Params& p;
  Shared<I::kPaired>& shared;
  const int thread = threadIdx.x % 128, band = uniform(thread / 32);
  Single::Position mail_at;
  Double::Position announced_at;
  Triple::Position right_at;
  float output[kBlocks][64];

  __device__ Consumer(const Params& p, Shared<I::kPaired>& shared) : p(p), shared(shared) {}

  __device__ static uint32_t locate(const char* part) { return wgmma::locate(shared_address(part)); }

  // Where this lane points ldmatrix or stmatrix for the i-th 16 columns of its warp's rows.
  __device__ uint32_t matrices_at(const char* part, int i) const {
    const int chunk = (i % 4 * 2 + thread / 16 % 2) ^ thread % 8;
    return shared_address(part) + i / 4 * kPanelBytes + 128 * (16 * band + thread % 16) + 16 * chunk;
  }

  __device__ Announcement receive() {
    shared.work_pipeline().wait_full(announced_at);
    const Announcement received = shared.control.announcements[announced_at.stage];
    __syncwarp();
    shared.work_pipeline().release(announced_at);
    announced_at = announced_at.following();
    return received;
  }

  __device__ void free_right() {
    shared.right_pipeline().release(right_at);
    right_at = right_at.following();
  }

  __device__ void pin_output() {
#pragma unroll
    for (auto& block : output) wgmma::pin(block);
  }

  __device__ void shrink(float2 decay) {
#pragma unroll
    for (auto& block : output) scale_rows(block, decay);
  }

  // Issues P·V.
  __device__ void gemm_pv(uint32_t (&weights)[kStepKeys / 4], const char* part, bool first) {
    wgmma::pin(weights), pin_output();
    wgmma::fence();
#pragma unroll
    for (int i = 0; i < kStepKeys / 16; ++i) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const uint64_t v = wgmma::describe(locate(part), 2 * block * kPanelBytes + 16 * 128 * i, 128, kPanelBytes);
        wgmma::transposed<kDtype>(output[block], weights + 4 * i, v, !first || i > 0);
      }
    }
    wgmma::commit();
  }

  // Whole lines are stored by way of `part`, which this warpgroup has summed and not yet released.
  template <int kColumn>
  __device__ void store(const Work& work, float2 inverse, bool bad, char* part) {
    asm volatile("bar.sync %0, 128;" ::"n"(2 + (kColumn > 0)) : "memory");
    if (16 * band >= work.rows) return;
#pragma unroll
    for (auto& block : output) scale_rows(block, bad ? float2{NAN, NAN} : inverse);
    if (work.part >= 0) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) store_part(p, work, band, kColumn + 128 * block, output[block]);
      return;
    }
#pragma unroll
    for (int i = 0; i < 8 * kBlocks; ++i) {
      const float* values = output[i / 8] + i % 8 * 8;
      const auto word = [&](int j) { return pack(values[2 * j], values[2 * j + 1], kDtype); };
      store_matrices(matrices_at(part, i), {word(0), word(1), word(2), word(3)});
    }
    __syncwarp();
    const auto own = reinterpret_cast<uint64_t>(p.by_token(p.out, work.first_row + 16 * band + thread % 16));
#pragma unroll 1
    for (int pass = 0; pass < 4; ++pass) {
      const int row = 16 * band + 4 * pass + thread % 32 / 8, chunk = thread % 8;
      const uint4* source = reinterpret_cast<const uint4*>(part + 128 * row) + (chunk ^ row % 8);
      uint4* target = reinterpret_cast<uint4*>(__shfl_sync(kWholeWarp, own, row % 16) + 2 * kColumn) + chunk;
      uint4 values[2 * kBlocks];
#pragma unroll
      for (int panel = 0; panel < 2 * kBlocks; ++panel) values[panel] = source[panel * kPanelBytes / 16];
#pragma unroll
      for (int panel = 0; panel < 2 * kBlocks; ++panel) {
        if (row < work.rows) __stcs(target + 8 * panel, values[panel]);
      }
    }
    __syncwarp();
  }
};

template <typename I>
struct Leader : Consumer<I, kLeftPanels / 2> {
  static constexpr Dtype kDtype = I::kDtype;
  using Base = Consumer<I, kLeftPanels / 2>;
  using Base::Base, Base::p, Base::shared, Base::thread, Base::band, Base::mail_at, Base::right_at, Base::locate;
  Single::Position query_at;
  Double::Position left_at;
  uint32_t query[16 * I::kRight];

  __device__ void load_query() {
    shared.right_pipeline().wait_full(right_at);
#pragma unroll
    for (int i = 0; i < 4 * I::kRight; ++i)
      load_matrices<false>(query + 4 * i, this->matrices_at(shared.right[right_at.stage], i));
    wgmma::pin(query);
    this->free_right();
  }

  // Issues Q·Kᵀ. Copies that a barrier has counted need no proxy fence.
  __device__ void gemm_qk(float (&scores)[kStepKeys / 2], bool first) {
    const auto depth = [](const char* part, int i) {
      return wgmma::describe(locate(part), i / 4 * kPanelBytes + i % 4 * 32, 128);
    };
    shared.right_pipeline().wait_full(right_at);
    wgmma::fence();
#pragma unroll
    for (int i = 0; i < 4 * I::kRight; ++i)
      wgmma::from_registers<kDtype>(scores, query + 4 * i, depth(shared.right[right_at.stage], i), i > 0);
    if (first) shared.query_pipeline().wait_full(query_at);
    shared.left_pipeline().wait_full(left_at);
    wgmma::fence();
#pragma unroll
    for (int i = 0; i < 4 * (kLeftPanels + I::kHasRope); ++i)
      wgmma::from_shared<kDtype>(scores, depth(shared.query, i), depth(shared.left[left_at.stage], i), true);
    wgmma::commit();
    right_at = right_at.following();
  }

  __device__ void mail(const uint32_t (&weights)[kStepKeys / 4], float2 decay, float2 inverse) {
    shared.mail_pipeline().wait_empty(mail_at);
#pragma unroll
    for (int i = 0; i < kStepKeys / 4; i += 4) {
      shared.mail.weights[i / 4][thread] = {weights[i], weights[i + 1], weights[i + 2], weights[i + 3]};
    }
    shared.mail.factors[thread] = {decay.x, decay.y, inverse.x, inverse.y};
    shared.mail_pipeline().publish_for_warp(mail_at);
    mail_at = mail_at.following();
  }

  __device__ void free_left() {
    shared.left_pipeline().release(left_at);
    left_at = left_at.following();
  }

  // The follower waits for the next scores, so that the tensor cores have its sums to do under their softmax.
  __device__ void give_turn() { shared.turn_pipeline().publish_for_warp({}); }

  // The output is stored by way of the last stages, so the copies out of them must have reached the other block.
  __device__ void wait_for_twin() {
    query_at = query_at.following();
    if (I::kPaired) shared.query_pipeline().wait_empty(query_at);
  }

  __device__ void run() {
    for (Work work = this->receive().work; work.rows > 0;) {
      Softmax softmax(p, work, band);
      const int steps = uniform(work.steps());
      float2 inverse = {};
      load_query();
      __builtin_assume(steps > 0);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        const bool last = step + 1 == steps;
        float scores[kStepKeys / 2];
        uint32_t weights[kStepKeys / 4];
        gemm_qk(scores, step == 0);
        if (step > 0) give_turn();
        wgmma::wait<0>();
        wgmma::pin(scores);
        if (last) shared.query_pipeline().release({});
        const float2 decay = softmax.softmax_step<kDtype>(p, scores, work.key_begin + step * kStepKeys, weights,
                                                          [&](float2 by) { this->shrink(by); });
        this->gemm_pv(weights, shared.left[left_at.stage], step == 0);
        if (last) inverse = softmax.close(p, work, band);
        if (last) wait_for_twin();
        mail(weights, decay, inverse);
        if (last) give_turn();
        wgmma::wait<0>();
        this->pin_output();
        if (!last) free_left();
      }
      const Announcement next = this->receive();
      softmax.store_lse(p, work, band, next.previous_bad);
      this->template store<0>(work, inverse, next.previous_bad, shared.left[left_at.stage]);
      free_left();
      work = next.work;
    }
  }
};

template <typename I>
struct Follower : Consumer<I, I::kRight / 2> {
  using Base = Consumer<I, I::kRight / 2>;
  using Base::Base, Base::shared, Base::thread, Base::mail_at, Base::right_at;

  // Mail also says that the right part has landed.
  __device__ float4 step(bool first) {
    shared.mail_pipeline().wait_full(mail_at);
    const float4 factors = shared.mail.factors[thread];
    if (!first && __any_sync(kWholeWarp, factors.x != 1.0f || factors.y != 1.0f)) this->shrink({factors.x, factors.y});
    uint32_t weights[kStepKeys / 4];
#pragma unroll
    for (int i = 0; i < kStepKeys / 4; i += 4) {
      const uint4 four = shared.mail.weights[i / 4][thread];
      weights[i] = four.x, weights[i + 1] = four.y, weights[i + 2] = four.z, weights[i + 3] = four.w;
    }
    shared.turn_pipeline().wait_full(mail_at);
    __syncwarp();
    shared.mail_pipeline().release(mail_at);
    mail_at = mail_at.following();
    this->gemm_pv(weights, shared.right[right_at.stage], first);
    wgmma::wait<0>();
    this->pin_output();
    return factors;
  }

  __device__ void run() {
    for (Work work = this->receive().work; work.rows > 0;) {
      const int steps = uniform(work.steps());
      float4 factors;
      right_at = right_at.following();  // past Q
      __builtin_assume(steps > 0);
#pragma unroll 1
      for (int done = 0; done < steps; ++done) {
        factors = step(done == 0);
        if (done + 1 < steps) this->free_right();
      }
      const Announcement next = this->receive();
      if (I::has_right(this->p))
        this->template store<64 * kLeftPanels>(work, {factors.z, factors.w}, next.previous_bad,
                                               shared.right[right_at.stage]);
      this->free_right();
      work = next.work;
    }
  }
};

template <typename I>
__global__ __launch_bounds__(384, 1) void mla_attention_wgmma(const __grid_constant__ Params p,
                                                              const __grid_constant__ PageMaps maps) {
  extern __shared__ __align__(1024) char aligned_memory[];
  auto& shared = *reinterpret_cast<Shared<I::kPaired>*>(aligned_memory);
  if (!p.counts && threadIdx.x >= 352) prefetch_offsets(p);
  if (threadIdx.x >= 128) prefetch_pages(p, blockIdx.x * 256 + threadIdx.x - 128);
  if (threadIdx.x == 0) shared.initialize();
  if (I::kPaired)
    sync_cluster();
  else
    __syncthreads();
  constexpr int kConverting = I::kFormat == Format::k16Bit ? 0 : 8;  // registers
  const int warpgroup = uniform(threadIdx.x / 128);
  if (warpgroup == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(32 + kConverting));
    Producer<I>{p, maps, shared}.run();
  } else if (warpgroup == 1) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(232 - kConverting));
    Leader<I>(p, shared).run();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    prefetch_inputs(p, threadIdx.x % 128);
    Follower<I>(p, shared).run();
  }
  // The other block may still signal this one's barriers.
  if (I::kPaired) sync_cluster();
}

template <Dtype kDtype, Format kFormat, int kLatentOf, bool kHasRope>
auto kernel_for_rows(const Params& p) {
  return p.tile_rows > kRows
             ? mla_attention_wgmma<Instance<kDtype, kFormat, kLatentOf, kHasRope, kFormat != Format::k16Bit>>
             : mla_attention_wgmma<Instance<kDtype, kFormat, kLatentOf, kHasRope, false>>;
}

template <Dtype kDtype, Format kFormat>
auto kernel_for_sizes(const Params& p) {
  if (p.latent_columns < kLatent) return mla_attention_wgmma<Instance<kDtype, kFormat, kLatent / 2, true, false>>;
  if (p.rope_columns > 0) return kernel_for_rows<kDtype, kFormat, kLatent, true>(p);
  return kernel_for_rows<kDtype, kFormat, kLatent, kFormat != Format::k16Bit>(p);
}

template <Format kFormat>
auto kernel_for_dtype(const Params& p) {
  return p.dtype == Dtype::kBfloat16 ? kernel_for_sizes<Dtype::kBfloat16, kFormat>(p)
                                     : kernel_for_sizes<Dtype::kFloat16, kFormat>(p);
}

auto kernel_for(const Params& p) {
  if (p.format == Format::kRecords576) return kernel_for_rows<Dtype::kBfloat16, Format::kRecords576, kLatent, true>(p);
  if (p.format == Format::kRecords512) return kernel_for_rows<Dtype::kBfloat16, Format::kRecords512, kLatent, false>(p);
  return p.format == Format::kE4m3 ? kernel_for_dtype<Format::kE4m3>(p) : kernel_for_dtype<Format::k16Bit>(p);
}

PageMaps map_pages(const Params& p) {
  PageMaps maps{};
  const auto map = [&](CUtensorMap& target, const View& cache, int64_t columns) {
    return map_bytes(&target, cache, p.pages, p.page_size.value, 1, 2 * columns, kStepKeys, 128) == CUDA_SUCCESS;
  };
  // TMA maps no empty tensor, and only the kernel for the largest latent does without a rope.
  const bool has_rope = p.rope_columns > 0 || p.latent_columns < kLatent;
  maps.usable = p.format == Format::k16Bit && p.page_size.value % kStepKeys == 0 &&
                map(maps.latent, p.latent, p.latent_columns) && (!has_rope || map(maps.rope, p.rope, p.rope_columns));
  return maps;
}

cudaError_t launch(const Params& p, cudaStream_t stream) {
  const int cluster = p.tile_rows / kRows;
  return start(kernel_for(p), cluster * std::min(p.blocks, p.max_works()), 384, sizeof(Shared<false>),
               {stream, p.counts || p.listed, cluster}, p, map_pages(p));
}

const NativeKernel<Params, launch_all<launch, true>> instance("mla_sm90");

}  // namespace
}  // namespace attention::mla
