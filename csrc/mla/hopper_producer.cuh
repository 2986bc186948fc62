// The Hopper kernel's first warpgroup: it picks works, and gathers their rows. Eight lanes copy a row of a panel.
#pragma once

#include "hopper_memory.cuh"
#include "requests.cuh"

namespace attention::mla {

struct Producer {
  static constexpr int kThreads = 128, kRowsAtOnce = kThreads / 8, kPasses = kRows / kRowsAtOnce;
  // Early on, no other block has brought the keys into L2, so they are fetched there while their stage is still busy.
  static constexpr int kColdSteps = 32;

  const Params& p;
  Shared& shared;
  const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
  Single::Position query_at;
  Double::Position stage_at, announced_at;

  // The left half comes with the rope.
  __device__ void copy_half(const char* tile, int pass, const Source& source, bool left) const {
    const uint32_t target = shared_address(tile) + (pass * kRowsAtOnce + row) * 128 + 16 * (chunk ^ row % 8);
#pragma unroll
    for (int i = 0; i < kHalfPanels; ++i) {
      const int panel = left ? i : kHalfPanels + i;
      copy_async(target + panel * kPanelBytes, source.latent + 16 * chunk + 128 * panel, source.present);
    }
    if (left) copy_async(target + kRopePanel * kPanelBytes, source.rope + 16 * chunk, source.present);
  }

  __device__ void load_query(const Work& work) {
    shared.query_ring().wait_freed(query_at);
    // Rows past the work's end may keep anything: no other row depends on them.
#pragma unroll 1
    for (int pass = 0; pass * kRowsAtOnce < work.rows; ++pass) {
      const Source source = query_row(p, work, pass * kRowsAtOnce + row);
      copy_half(shared.query, pass, source, true);
      copy_half(shared.query, pass, source, false);
    }
    shared.query_ring().publish_copies(query_at);
    query_at = query_at.following();
  }

  __device__ void find_pages(const Work& work, int key, int (&pages)[kPasses]) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) pages[pass] = page_of(p, work, key + pass * kRowsAtOnce + row);
  }

  // Takes this step's pages, and leaves the next's. Q's buffer comes free between the two halves.
  __device__ void load_step(const Work& work, int key, int (&pages)[kPasses], bool with_query, bool cold, bool& bad) {
    Source sources[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      sources[pass] = cache_row(p, work, key + pass * kRowsAtOnce + row, pages[pass], bad);
    find_pages(work, key + kStepKeys, pages);
#pragma unroll
    for (int pass = 0; pass < kPasses && cold; ++pass) prefetch_row<8>(sources[pass], chunk);
#pragma unroll
    for (const bool left : {true, false}) {
      const Double ring = left ? shared.left_ring() : shared.right_ring();
      ring.wait_freed(stage_at);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) copy_half(shared.stages[stage_at.stage], pass, sources[pass], left);
      ring.publish_copies(stage_at);
      if (left && with_query) load_query(work);
    }
    stage_at = stage_at.following();
  }

  __device__ void announce(const Announcement& announcement) {
    if (threadIdx.x < 32) {
      shared.work_ring().wait_freed(announced_at);
      if (elected()) {
        shared.control.announcements[announced_at.stage] = announcement;
        shared.work_ring().publish(announced_at);
      }
    }
    announced_at = announced_at.following();
  }

  __device__ static bool any_in_warpgroup(bool own) {
    uint32_t any;
    asm volatile(
        "{.reg .pred flag; setp.ne.b32 flag, %1, 0; bar.red.or.pred flag, 1, 128, flag; selp.b32 %0, 1, 0, flag;}"
        : "=r"(any)
        : "r"(int(own))
        : "memory");
    return any;
  }

  __device__ void run() {
    const int count = work_count(p);
    bool first = true, previous_bad = false;
    for (int ticket = blockIdx.x; ticket < count;) {
      const Work work = work_at(p, ticket);
      const int own_ticket = ticket;
      ticket += gridDim.x;
      if (work.rows == 0) continue;
      int pages[kPasses];
      find_pages(work, work.key_begin, pages);
      announce({work, own_ticket, previous_bad});
      // At first Q's buffer is free, and its load can overlap that of the pages.
      if (first) load_query(work);
      bool bad = false;
#pragma unroll 1
      for (int step = 0; step < work.steps(); ++step) {
        const bool cold = first && step >= 2 && step < kColdSteps;
        load_step(work, work.key_begin + step * kStepKeys, pages, step == 0 && !first, cold, bad);
      }
      first = false;

      int& drawn = shared.control.tickets[announced_at.stage];
      if (p.counts && threadIdx.x == 0) drawn = gridDim.x + atomicAdd(&p.counts->taken, 1);
      previous_bad = any_in_warpgroup(finds_later_fault<kThreads>(p, work, threadIdx.x) || bad);
      if (p.counts) ticket = drawn;
    }
    announce({{}, 0, previous_bad});
    wait_for_copies();
  }
};

}  // namespace attention::mla
