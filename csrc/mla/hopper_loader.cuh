// How the Hopper kernel's producer brings one work's queries and keys into the stages.
#pragma once

#include "hopper_rows.cuh"

namespace attention::mla {

__device__ inline bool in_first_warp() { return uniform(threadIdx.x / 32) == 0; }

template <typename I>
struct Loader {
  static constexpr int kLeft = kLeftPanels + I::kHasRope;

  const Params& p;
  const PageMaps& maps;
  Shared<I::kPaired>& shared;
  Single::Position query_at;
  Double::Position left_at;
  Triple::Position right_at;

  // In both, rows past the first `count` may keep anything.
  __device__ void fill_right(const WarpRows& rows, int count) {
    shared.right_pipeline().wait_empty(right_at);
    rows.copy<kLeftPanels, I::kRight>(shared.right[right_at.stage], false, count, I::has_right(p));
    shared.right_pipeline().publish_copies(right_at);
    right_at = right_at.following();
  }

  template <typename Stages>
  __device__ void fill_left(Stages pipeline, typename Stages::Position& at, const char (*parts)[kLeftBytes],
                            const WarpRows& rows, int count) {
    pipeline.wait_empty(at);
    rows.copy<0, kLeftPanels>(parts[at.stage], false, count, true);
    if (I::kHasRope)
      rows.copy<0, 1>(parts[at.stage] + kLeftPanels * kPanelBytes, true, count, threadIdx.x % 8 * 8 < p.rope_columns);
    pipeline.publish_copies(at);
    at = at.following();
  }

  __device__ void load_query(const Work& work) {
    const WarpRows rows = WarpRows::of(query_row(p, work, WarpRows::own_row()));
    fill_right(rows, work.rows);
    fill_left(shared.query_pipeline(), query_at, &shared.query, rows, work.rows);
  }

  // By TMA: the latent's panels from kFirst on, and in the left part the rope's.
  template <int kFirst, int kPanels, typename Stages, int kBytes>
  __device__ void fill_from_page(Stages pipeline, typename Stages::Position& at, const char (*parts)[kBytes], int page,
                                 int row) {
    pipeline.wait_empty(at);
    if (in_first_warp() && elected()) {
      pipeline.expect_also(at, kPanels * kPanelBytes);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const bool rope = kFirst == 0 && panel == kLeftPanels;
        load_box(shared_address(parts[at.stage]) + panel * kPanelBytes, rope ? maps.rope : maps.latent, page, row, 0,
                 rope ? 0 : 128 * (kFirst + panel), pipeline.full(at));
      }
    }
    pipeline.publish(at);
    at = at.following();
  }

  // Both load a work's queries and keys, and return whether a page was bad. `announce` is called once the first page is
  // asked for, and `draw` a step before the end.
  template <typename Announce, typename Draw>
  __device__ bool load(const Work& work, Announce announce, Draw draw)
    requires(I::kFormat == Format::k16Bit)
  {
    int key = work.key_begin, next_page = page_of(p, work, key + WarpRows::own_row());
    announce();
    load_query(work);
    bool bad = false;
#pragma unroll 1
    for (int left = work.steps(); left > 0; --left, key += kStepKeys) {
      const int page = next_page;
      next_page = page_of(p, work, key + kStepKeys + WarpRows::own_row());
      if (left == 1) draw();
      // TMA would also bring what lies past the last key, which may be NaN.
      if (maps.usable && key + kStepKeys <= work.key_end && uint32_t(uniform(page)) < uint32_t(p.pages)) {
        const int row = p.page_size.remainder(key);
        fill_from_page<kLeftPanels, I::kRight>(shared.right_pipeline(), right_at, shared.right, uniform(page), row);
        fill_from_page<0, kLeft>(shared.left_pipeline(), left_at, shared.left, uniform(page), row);
        continue;
      }
      const WarpRows rows = WarpRows::of(cache_row(p, work, key + WarpRows::own_row(), page, bad));
      fill_right(rows, kRows);
      fill_left(shared.left_pipeline(), left_at, shared.left, rows, kRows);
    }
    return bad;
  }

  // Widening leaves no time to wait for memory, so each step's rows are brought into L2 during the one before.
  template <typename Announce, typename Draw>
  __device__ bool load(const Work& work, Announce announce, Draw draw)
    requires(I::kFormat != Format::k16Bit)
  {
    ThreadRows<I> rows;
    bool bad = false;
    rows.read_page(p, work, work.key_begin);
    announce();
    rows.find(p, work, work.key_begin, bad);
    load_query(work);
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
    hand_over<I::kRight>(shared.right_pipeline(), right_at, shared.right[right_at.stage]);
    wait_for_groups<0>();
    widening.template run<0, kLeftPanels>(shared.left[left_at.stage]);
    if (I::kFormat == Format::kE4m3) widening.run_on_rope(p, shared.left[left_at.stage]);
    hand_over<kLeft>(shared.left_pipeline(), left_at, shared.left[left_at.stage]);
    right_at = right_at.following(), left_at = left_at.following();
  }

  // Publishes what this warp has stored in a part. In a pair it sends its eight rows to the other block, and expects as
  // many.
  template <int kPanels, typename Stages>
  __device__ void hand_over(Stages pipeline, typename Stages::Position at, const char* part) {
    wgmma::see_stores();
    if constexpr (I::kPaired) {
      const uint32_t rows = shared_address(part) + 128 * uniform(ThreadRows<I>::own_row(0));
      __syncwarp();
      if (elected()) {
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel)
          copy_to_twin(rows + panel * kPanelBytes, 8 * 128, pipeline.full(at));
        pipeline.expect_also(at, kPanels * 8 * 128);
      }
    }
    pipeline.publish(at);
  }
};

}  // namespace attention::mla
