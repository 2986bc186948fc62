// MLA on Hopper, on a persistent grid of one block an SM. A work has up to 64 rows, and a step 64 keys.
//
// Warpgroups
//   0 is the producer: it picks works, and gathers Q and the cache's rows by cp.async.
//   1 takes S = Q·Kᵀ and the softmax, mails P to 2, and sums the left 256 output columns.
//   2 sums the right 256.
// Shared memory
//   announcements and barriers | Q | two stages of the cache | the mail
// Barriers: a Ring each for the announcements, Q, the stages' left halves with the rope, their right halves, and
//   the mail. A half is freed by the warpgroup that sums it, so that the halves load in turn.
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

  // Waits for a half of a stage, and issues its part of Q·Kᵀ. Copies that a barrier has counted need no proxy fence.
  __device__ void score(float (&scores)[kStepKeys / 2], bool left) {
    const uint32_t q = wgmma::locate(shared_address(shared.query));
    (left ? shared.left_ring() : shared.right_ring()).wait_filled(stage_at);
    wgmma::fence();
#pragma unroll
    for (int i = 0; i < 4 * (kHalfPanels + left); ++i) {
      const int panel = i / 4 == kHalfPanels ? kRopePanel : (left ? 0 : kHalfPanels) + i / 4;
      const int offset = panel * kPanelBytes + i % 4 * 32;
      wgmma::from_shared<kDtype>(scores, wgmma::describe(q, offset, 128), wgmma::describe(stage(), offset, 128),
                                 !left || i > 0);
    }
  }

  // Issues this warpgroup's half of P·V.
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
  }

  // Waits for that, and frees its half of the stage.
  __device__ void end_step(bool left) {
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

  __device__ void write_mail(const uint32_t (&weights)[kStepKeys / 4], float2 decay, float2 inverse) {
    shared.mail_ring().wait_freed(mail_at);
#pragma unroll
    for (int i = 0; i < kStepKeys / 4; i += 4) {
      shared.mail.weights[i / 4][thread] = {weights[i], weights[i + 1], weights[i + 2], weights[i + 3]};
    }
    shared.mail.factors[thread] = {decay.x, decay.y, inverse.x, inverse.y};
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
        const bool last = step + 1 == steps;
        float scores[kStepKeys / 2];
        uint32_t weights[kStepKeys / 4];
        score(scores, true);
        score(scores, false);
        wgmma::commit();
        wgmma::wait<0>();
        wgmma::pin(scores);
        if (step > 0) send();
        if (last) shared.query_ring().free(query_at);
        const float2 decay = softmax.weigh<kDtype>(p, scores, work.key_begin + step * kStepKeys, weights);
        gather(weights, decay, step == 0, true);
        if (last) inverse = softmax.close();
        write_mail(weights, decay, inverse);
        if (last) send();
        end_step(true);
      }
      query_at = query_at.following();
      const Announcement next = receive();
      softmax.store_lse(p, work, band, next.previous_bad);
      store(work, inverse, next.previous_bad, true);
      work = next.work;
    }
  }

  // Some block will take this work about a round from now, and can load its Q only once its last scores are in.
  __device__ void prefetch_query(int ticket) const {
    if (!p.counts || ticket >= p.counts->works) return;
    prefetch_row<2>(query_row(p, p.works[ticket], thread / 2), thread % 2);
  }

  __device__ void follow() {
    for (Announcement current = receive(); current.work.rows > 0;) {
      const Work work = current.work;
      const int steps = uniform(work.steps());
      float4 factors;
      __builtin_assume(steps > 0);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        uint32_t weights[kStepKeys / 4];
        shared.right_ring().wait_filled(stage_at);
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
        end_step(false);
        if (step == 0) prefetch_query(current.ticket + gridDim.x);
      }
      current = receive();
      store(work, {factors.z, factors.w}, current.previous_bad, false);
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
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int warpgroup = uniform(threadIdx.x / 128);
  if (warpgroup == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 112;");
    Producer{p, shared}.run();
  } else if (warpgroup == 1) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
    Consumer<kDtype>{p, shared}.lead();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 176;");
    Consumer<kDtype>{p, shared}.follow();
  }
}

cudaError_t launch(const Params& p, cudaStream_t stream) {
  const auto kernel =
      p.dtype == Dtype::kBfloat16 ? mla_attention_wgmma<Dtype::kBfloat16> : mla_attention_wgmma<Dtype::kFloat16>;
  return start(kernel, std::min(p.blocks, p.slots + p.max_parts), 384, sizeof(Shared), {stream, p.counts != nullptr},
               p);
}

const NativeKernel<Params, launch_all<launch, true>> instance("mla_sm90");

}  // namespace
}  // namespace attention::mla
