// The Hopper kernel's first warpgroup: it picks work items, and gathers their rows.
#pragma once

#include "hopper_rows.cuh"

namespace attention::mla {

// Memory would be idle while the work items are found, so each block brings some rows of Q and of the cache into L2.
// The keys of all blocks fill a third of it.
__device__ inline void prefetch_inputs(const Params& p, int thread) {
  constexpr int kKeys = 112, kQueries = 16;
  const int index = (thread < kKeys ? thread : thread - kKeys) * gridDim.x + blockIdx.x;
  Source row{};
  if (thread < kKeys) {
    if (p.listed || p.format != Format::k16Bit) return;
    const int entry = p.page_size.quotient(index);
    const uint32_t page = entry < p.index_count ? __ldg(p.kv_indices + entry) : p.pages;
    row = {p.by_page(p.latent, page, index), p.by_page(p.rope, page, index),
           (!p.kv_indptr || entry < __ldg(p.kv_indptr + p.requests)) && page < p.pages};
  } else if (thread < kKeys + kQueries) {
    row = {p.by_token(p.q_latent, index), p.by_token(p.q_rope, index), index < p.tokens * p.heads.value};
  }
  if (!row.present) return;
  prefetch_bytes(row.latent, 2 * p.latent_columns);
  prefetch_bytes(row.rope, 2 * p.rope_columns);
}

template <typename I>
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
    rows.copy<kLeftPanels, I::kRight>(shared.right[right_at.stage], false, count, I::has_right(p));
    shared.right_pipeline().publish_copies(right_at);
    right_at = right_at.following();
  }

  template <int kStages>
  __device__ void fill_left(Pipeline<kStages> pipeline, typename Pipeline<kStages>::Position& at,
                            const char (*parts)[kLeftBytes], const WarpRows& rows, int count) {
    pipeline.wait_empty(at);
    rows.copy<0, kLeftPanels>(parts[at.stage], false, count, true);
    if (I::kHasRope)
      rows.copy<0, 1>(parts[at.stage] + kLeftPanels * kPanelBytes, true, count, threadIdx.x % 8 * 8 < p.rope_columns);
    pipeline.publish_copies(at);
    at = at.following();
  }

  __device__ void load_query(const WarpRows& rows, int count) {
    fill_right(rows, count);
    fill_left(shared.query_pipeline(), query_at, &shared.query, rows, count);
  }

  // Both load a work's queries and keys, and return whether a page was bad. `draw` is called a step before the end.
  template <typename Draw>
  __device__ bool load(const Work& work, bool previous_bad, Draw draw)
    requires(I::kFormat == Format::k16Bit)
  {
    int key = work.key_begin + WarpRows::own_row(), page = page_of(p, work, key);
    announce({work, previous_bad});
    load_query(WarpRows::of(query_row(p, work, WarpRows::own_row())), work.rows);
    bool bad = false;
#pragma unroll 1
    for (int left = work.steps(); left > 0; --left, key += kStepKeys) {
      const WarpRows rows = WarpRows::of(cache_row(p, work, key, page, bad));
      page = page_of(p, work, key + kStepKeys);
      if (left == 1) draw();
      fill_right(rows, kRows);
      fill_left(shared.left_pipeline(), left_at, shared.left, rows, kRows);
    }
    return bad;
  }

  // Widening leaves no time to wait for memory, so each step's rows are brought into L2 during the one before.
  template <typename Draw>
  __device__ bool load(const Work& work, bool previous_bad, Draw draw)
    requires(I::kFormat != Format::k16Bit)
  {
    ThreadRows<I> rows;
    bool bad = false;
    rows.read_page(p, work, work.key_begin);
    announce({work, previous_bad});
    rows.find(p, work, work.key_begin, bad);
    load_query(WarpRows::of(query_row(p, work, WarpRows::own_row())), work.rows);
#pragma unroll 1
    for (int left = work.steps(), key = work.key_begin + kStepKeys; left > 0; --left, key += kStepKeys) {
      if (left == 1) draw();
      start_copies(rows);
      const Widening<I> widening(rows.scales);
      rows.find(p, work, key, bad);
      finish_copies(widening);
    }
    return bad;
  }

  __device__ void start_copies(const ThreadRows<I>& rows) {
    shared.right_pipeline().wait_empty(right_at);
    rows.copy(shared.right[right_at.stage], kLeftPanels, kLeftPanels + I::kRight, I::has_right(p), false, 0);
    commit_copies();
    shared.left_pipeline().wait_empty(left_at);
    rows.copy(shared.left[left_at.stage], 0, kLeftPanels, true, I::kHasRope, p.rope_columns);
    commit_copies();
  }

  __device__ void finish_copies(const Widening<I>& widening) {
    wait_for_groups<1>();
    widening.template run<kLeftPanels, kLeftPanels + I::kRight>(shared.right[right_at.stage]);
    wgmma::see_stores();
    shared.right_pipeline().publish(right_at);
    wait_for_groups<0>();
    widening.template run<0, kLeftPanels>(shared.left[left_at.stage]);
    if (I::kFormat == Format::kE4m3) widening.run_on_rope(p, shared.left[left_at.stage]);
    wgmma::see_stores();
    shared.left_pipeline().publish(left_at);
    right_at = right_at.following(), left_at = left_at.following();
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
      // Without a counter they are dealt out back and forth, so that a short one follows a long one.
      tile_index = 2 * (tile_index / gridDim.x + 1) * gridDim.x - 1 - tile_index;
      if (work.rows == 0) continue;
      int taken = 0;
      const bool bad = load(work, previous_bad, [&] {
        if (p.taken && threadIdx.x == 0) taken = atomicAdd(p.taken, 1);
      });

      int& drawn = shared.control.tile_count[announced_at.stage];
      if (threadIdx.x == 0) drawn = gridDim.x + taken;
      previous_bad = any_in_warpgroup(finds_later_fault<kThreads>(p, work, threadIdx.x) || bad);
      if (p.taken) tile_index = uniform(drawn);
    } while (tile_index < uniform(count));
    announce({{}, previous_bad});
    wait_for_copies();
  }
};

}  // namespace attention::mla
