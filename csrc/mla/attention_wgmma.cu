// MLA on Hopper, on a persistent grid of one block an SM. A work has up to 64 rows, and a step 64 keys.
//
// Warpgroups
//   0 is the producer: it picks works, and gathers Q and the cache's rows by cp.async.
//   1 takes S = Q·Kᵀ and the softmax, mails P to 2, and sums the left 256 output columns.
//   2 sums the right 256.
// Shared memory
//   announcements and barriers | Q | two stages of the cache | the mail
// Barriers: a Ring each for the announcements, Q, the stages' left halves with the rope, their right halves, and the
// mail.
//   A half is freed by the warpgroup that sums it, so that the halves load in turn and L2, the limit, is never idle.
#include <algorithm>

#include "common/wgmma.cuh"
#include "hopper_producer.cuh"
#include "launcher/native_kernel.h"
#include "softmax.cuh"

namespace attention::mla {
namespace {

template <Dtype kDtype>
struct Consumer {
  const Params& p;
  Shared& shared;
  const int thread = threadIdx.x % 128, band = uniform(thread / 32);
  Single::Position query_at, mail_at;
  Double::Position stage_at, announced_at;
  float output[2][64];

  __device__ uint32_t stage() const { return wgmma::locate(shared_address(shared.stages[stage_at.stage])); }

  __device__ Announcement receive() {
    shared.work_ring().wait_filled(announced_at);
    const Announcement received = shared.control.announcements[announced_at.stage];
    __syncwarp();
    shared.work_ring().free(announced_at);
    announced_at = announced_at.following();
    return received;
  }

  __device__ void score(float (&scores)[kStepKeys / 2]) {
    const uint32_t q = wgmma::locate(shared_address(shared.query));
    const auto multiply = [&](int panel) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int offset = panel * kPanelBytes + 32 * i;
        wgmma::from_shared<kDtype>(scores, wgmma::describe(q, offset, 128), wgmma::describe(stage(), offset, 128),
                                   panel != kRopePanel || i > 0);
      }
    };
    shared.left_ring().wait_filled(stage_at);
    wgmma::see_stores();
    wgmma::fence();
    multiply(kRopePanel);
#pragma unroll
    for (int panel = 0; panel < kHalfPanels; ++panel) multiply(panel);
    shared.right_ring().wait_filled(stage_at);
    wgmma::see_stores();
    wgmma::fence();
#pragma unroll
    for (int panel = kHalfPanels; panel < kRopePanel; ++panel) multiply(panel);
    wgmma::commit();
    wgmma::wait<0>();
    wgmma::pin(scores);
  }

  // Adds a step to this warpgroup's half of the output, and frees that half of the stage.
  __device__ void gather(uint32_t (&weights)[kStepKeys / 4], float2 decay, bool first, bool left) {
    if (!first && shrinks(decay)) scale_rows(output[0], decay), scale_rows(output[1], decay);
    wgmma::pin(weights), wgmma::pin(output[0]), wgmma::pin(output[1]);
    wgmma::fence();
#pragma unroll
    for (int i = 0; i < kStepKeys / 16; ++i) {
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        const int offset = ((left ? 0 : kHalfPanels) + 2 * pair) * kPanelBytes + 16 * 128 * i;
        wgmma::transposed<kDtype>(output[pair], weights + 4 * i, wgmma::describe(stage(), offset, 128, kPanelBytes),
                                  !first || i > 0);
      }
    }
    wgmma::commit();
    wgmma::wait<0>();
    wgmma::pin(output[0]), wgmma::pin(output[1]);
    (left ? shared.left_ring() : shared.right_ring()).free(stage_at);
    stage_at = stage_at.following();
  }

  __device__ void store(const Work& work, float2 inverse, bool bad, bool left) {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair)
      store_output<kDtype>(p, work, band, (left ? 0 : kLatent / 2) + 128 * pair, output[pair], inverse, bad);
  }

  // Mail is held until the next scores are in, so that the tensor cores have the right half to sum under their softmax.
  __device__ void send() {
    shared.mail_ring().publish(mail_at);
    mail_at = mail_at.following();
  }

  __device__ void lead() {
    for (Work work = receive().work; work.rows > 0;) {
      Softmax softmax(p, work, band);
      const int steps = uniform(work.steps());
      float2 inverse = {};
      shared.query_ring().wait_filled(query_at);
      __builtin_assume(steps > 0);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        float scores[kStepKeys / 2];
        uint32_t weights[kStepKeys / 4];
        score(scores);
        if (step > 0) send();
        if (step + 1 == steps) shared.query_ring().free(query_at);
        const float2 decay = softmax.weigh<kDtype>(p, scores, work.key_begin + step * kStepKeys, weights);
        if (step + 1 == steps) inverse = softmax.close();

        shared.mail_ring().wait_freed(mail_at);
#pragma unroll
        for (int i = 0; i < kStepKeys / 4; i += 4)
          shared.mail.weights[i / 4][thread] = {weights[i], weights[i + 1], weights[i + 2], weights[i + 3]};
        shared.mail.factors[thread] = {decay.x, decay.y, inverse.x, inverse.y};
        if (step + 1 == steps) send();
        gather(weights, decay, step == 0, true);
      }
      query_at = query_at.following();
      const Announcement next = receive();
      softmax.store_lse(p, work, band, next.previous_bad);
      store(work, inverse, next.previous_bad, true);
      work = next.work;
    }
  }

  __device__ void follow() {
    for (Work work = receive().work; work.rows > 0;) {
      const int steps = uniform(work.steps());
      float4 factors;
      __builtin_assume(steps > 0);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        uint32_t weights[kStepKeys / 4];
        shared.right_ring().wait_filled(stage_at);
        wgmma::see_stores();
        shared.mail_ring().wait_filled(mail_at);
#pragma unroll
        for (int i = 0; i < kStepKeys / 4; i += 4) {
          const uint4 four = shared.mail.weights[i / 4][thread];
          weights[i] = four.x, weights[i + 1] = four.y, weights[i + 2] = four.z, weights[i + 3] = four.w;
        }
        factors = shared.mail.factors[thread];
        __syncwarp();
        shared.mail_ring().free(mail_at);
        mail_at = mail_at.following();
        gather(weights, {factors.x, factors.y}, step == 0, false);
      }
      const Announcement next = receive();
      store(work, {factors.z, factors.w}, next.previous_bad, false);
      work = next.work;
    }
  }
};

template <Dtype kDtype>
__global__ __launch_bounds__(384, 1) void mla_attention_wgmma(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char aligned_memory[];
  Shared& shared = *reinterpret_cast<Shared*>(aligned_memory);
  if (!p.counts && threadIdx.x >= 352) prefetch_offsets(p);
  if (threadIdx.x == 0) shared.initialize();
  __syncthreads();
  const int warpgroup = uniform(threadIdx.x / 128);
  if (warpgroup == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 96;");
    Producer{p, shared}.run();
  } else if (warpgroup == 1) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    Consumer<kDtype>{p, shared}.lead();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 184;");
    Consumer<kDtype>{p, shared}.follow();
  }
}

cudaError_t launch(const Params& p, cudaStream_t stream) {
  const auto kernel =
      p.dtype == Dtype::kBfloat16 ? mla_attention_wgmma<Dtype::kBfloat16> : mla_attention_wgmma<Dtype::kFloat16>;
  return start(kernel, std::min(p.blocks, p.slots + p.max_parts), 384, sizeof(Shared), stream, p);
}

const NativeKernel<Params, launch_all<launch>> instance("mla_sm90");

}  // namespace
}  // namespace attention::mla
