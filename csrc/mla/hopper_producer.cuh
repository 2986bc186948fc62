// The Hopper kernel's first warpgroup: it picks work items, and has their rows loaded.
#pragma once

#include "hopper_loader.cuh"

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
  const PageMaps& maps;
  Shared<I::kPaired>& shared;
  Loader<I> loader{p, maps, shared};
  Double::Position announced_at;

  __device__ void announce(const Announcement& announcement) {
    if (in_first_warp()) {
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

  // The blocks of a pair each give a word, and both get the two ORed.
  __device__ uint32_t with_twin(uint32_t own, Double::Position at) {
    uint32_t& received = shared.control.from_twin[at.stage];
    if (threadIdx.x == 0) {
      shared.twin_pipeline().expect(at, sizeof(own));
      store_in_twin(shared_address(&received), own, shared.twin_pipeline().full(at));
    }
    shared.twin_pipeline().wait_full(at);
    return own | received;
  }

  __device__ void run() {
    pdl_wait();
    pdl_trigger();
    const int count = work_count(p);
    bool previous_bad = false;
    const int blocks = gridDim.x >> I::kPaired;
    // The first tile index is always a work or an empty slot, so its load need not wait for the count's.
    int tile_index = blockIdx.x >> I::kPaired;
    do {
      const Work whole = work_at(p, tile_index),
                 work = in_uniform_registers(I::kPaired ? whole.half(I::rank()) : whole);
      // Without a counter they are dealt out back and forth, so that a short one follows a long one.
      tile_index = 2 * (tile_index / uint32_t(blocks) + 1) * blocks - 1 - tile_index;
      if (work.rows == 0) continue;
      const Double::Position at = announced_at;
      int taken = 0;
      const bool bad = loader.load(
          work, [&] { announce({work, previous_bad}); },
          [&] {
            if (p.taken && threadIdx.x == 0 && I::rank() == 0) taken = atomicAdd(p.taken, 1);
          });

      uint32_t& drawn = shared.control.drawn[at.stage];
      if (threadIdx.x == 0) drawn = taken;
      uint32_t outcome = any_in_warpgroup(finds_later_fault<kThreads>(p, work, threadIdx.x) || bad);
      outcome |= drawn << 1;
      if (I::kPaired) outcome = with_twin(outcome, at);
      previous_bad = outcome % 2;
      if (p.taken) tile_index = uniform(blocks + outcome / 2);
    } while (tile_index < uniform(count));
    announce({{}, previous_bad});
    wait_for_copies();
  }
};

}  // namespace attention::mla
