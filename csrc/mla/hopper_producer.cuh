// The Hopper kernel's first warpgroup: it picks work items, and gathers their rows. Eight lanes copy a row of a panel.
#pragma once

#include <utility>

#include "hopper_memory.cuh"
#include "requests.cuh"

namespace attention::mla {

// The rows of a tile that one warp copies, four in each pass. Lane l finds the address of the warp's row l % 16: of its
// latent columns if l < 16, else of its rope. The lanes that copy a row ask it for that.
struct WarpRows {
  static constexpr int kPasses = 4, kRowsAtOnce = kRows / kPasses;
  uint64_t own;
  uint32_t present;  // bit 4 * pass is for the row that this lane copies

  __device__ static int own_row() {
    return threadIdx.x % 16 / 4 * kRowsAtOnce + threadIdx.x / 32 * 4 + threadIdx.x % 4;
  }

  __device__ static WarpRows of(const Source& row) {
    return {reinterpret_cast<uint64_t>(threadIdx.x & 16 ? row.rope : row.latent),
            __ballot_sync(kWholeWarp, row.present) >> threadIdx.x % 32 / 8};
  }

  // Copies kCount panels from kFirst on, of the latent columns or of the rope.
  template <int kFirst, int kCount>
  __device__ void copy(const char* panels, bool rope, int rows) const {
    const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    const uint32_t target = shared_address(panels) + row * 128 + 16 * (chunk ^ row % 8);
    const char* sources[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      sources[pass] =
          reinterpret_cast<const char*>(__shfl_sync(kWholeWarp, own, 16 * rope + 4 * pass + row % 4)) + 16 * chunk;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass * kRowsAtOnce >= rows) break;
      [&]<int... kPanel>(std::integer_sequence<int, kPanel...>) {
        (copy_async<128 * (kFirst + kPanel)>(target + pass * kRowsAtOnce * 128 + kPanel * kPanelBytes, sources[pass],
                                             present >> 4 * pass & 1),
         ...);
      }(std::make_integer_sequence<int, kCount>());
    }
  }
};

// Memory would be idle while the work items are found, so each block brings some rows of Q and of the cache into L2.
// The keys of all blocks fill a third of it.
__device__ inline void prefetch_inputs(const Params& p, int thread) {
  constexpr int kKeys = 112, kQueries = 16;
  const int index = (thread < kKeys ? thread : thread - kKeys) * gridDim.x + blockIdx.x;
  Source row{};
  if (thread < kKeys) {
    const int entry = p.page_size.quotient(index);
    const uint32_t page = entry < p.index_count ? __ldg(p.kv_indices + entry) : p.pages;
    row = {p.by_page(p.latent, page, index), p.by_page(p.rope, page, index),
           entry < __ldg(p.kv_indptr + p.requests) && page < p.pages};
  } else if (thread < kKeys + kQueries) {
    row = {p.by_token(p.q_latent, index), p.by_token(p.q_rope, index), index < p.tokens * p.heads.value};
  }
  if (!row.present) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row.latent), "n"(2 * kLatent));
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row.rope), "n"(2 * kRope));
}

struct Producer {
  static constexpr int kThreads = 128;

  const Params& p;
  Shared& shared;
  Single::Position query_at;
  Double::Position left_at, announced_at;
  Triple::Position right_at;

  // In both, rows past the first `count` may keep anything.
  __device__ void fill_right(const WarpRows& rows, int count) {
    shared.right_pipeline().wait_empty(right_at);
    rows.copy<kLeftPanels, kRightPanels>(shared.right[right_at.stage], false, count);
    shared.right_pipeline().publish_copies(right_at);
    right_at = right_at.following();
  }

  template <int kStages>
  __device__ static void fill_left(Pipeline<kStages> pipeline, typename Pipeline<kStages>::Position& at,
                                   const char (*parts)[kLeftBytes], const WarpRows& rows, int count) {
    pipeline.wait_empty(at);
    rows.copy<0, kLeftPanels>(parts[at.stage], false, count);
    rows.copy<0, 1>(parts[at.stage] + kLeftPanels * kPanelBytes, true, count);
    pipeline.publish_copies(at);
    at = at.following();
  }

  __device__ void load_query(const WarpRows& rows, int count) {
    fill_right(rows, count);
    fill_left(shared.query_pipeline(), query_at, &shared.query, rows, count);
  }

  __device__ void load_keys(const WarpRows& rows) {
    fill_right(rows, kRows);
    fill_left(shared.left_pipeline(), left_at, shared.left, rows, kRows);
  }

  __device__ void announce(const Announcement& announcement) {
    if (uniform(threadIdx.x / 32) == 0) {
      shared.work_pipeline().wait_empty(announced_at);
      if (elected()) {
        shared.control.announcements[announced_at.stage] = announcement;
        shared.work_pipeline().publish(announced_at);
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

  __device__ static Work in_uniform_registers(const Work& work) {
    return {uniform(work.first_row), uniform(work.rows),        uniform(work.diagonal),   uniform(work.key_begin),
            uniform(work.key_end),   uniform(work.checked_end), uniform(work.first_page), uniform(work.part)};
  }

  __device__ void run() {
    pdl_wait();
    pdl_trigger();
    const int count = work_count(p);
    bool previous_bad = false;
    // The first tile index is always a work or an empty slot, so its load need not wait for the count's.
    int tile_index = blockIdx.x;
    do {
      const Work work = in_uniform_registers(work_at(p, tile_index));
      // Without a schedule they are dealt out back and forth, so that a short one follows a long one.
      tile_index = 2 * (tile_index / gridDim.x + 1) * gridDim.x - 1 - tile_index;
      if (work.rows == 0) continue;
      int key = work.key_begin + WarpRows::own_row(), page = page_of(p, work, key);
      announce({work, previous_bad});
      load_query(WarpRows::of(query_row(p, work, WarpRows::own_row())), work.rows);
      bool bad = false;
      int taken = 0;
#pragma unroll 1
      for (int left = work.steps(); left > 0; --left, key += kStepKeys) {
        const WarpRows rows = WarpRows::of(cache_row(p, work, key, page, bad));
        page = page_of(p, work, key + kStepKeys);
        if (left == 1 && p.counts && threadIdx.x == 0) taken = atomicAdd(&p.counts->taken, 1);
        load_keys(rows);
      }

      int& drawn = shared.control.tile_count[announced_at.stage];
      if (threadIdx.x == 0) drawn = gridDim.x + taken;
      previous_bad = any_in_warpgroup(finds_later_fault<kThreads>(p, work, threadIdx.x) || bad);
      if (p.counts) tile_index = uniform(drawn);
    } while (tile_index < uniform(count));
    announce({{}, previous_bad});
    wait_for_copies();
  }
};

}  // namespace attention::mla
