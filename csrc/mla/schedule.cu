// One block divides the work: it splits the tiles that would outlast the rest, and lists all work items, longest first.
// Results depend on the splits, which integer sums decide, and not on the order, which atomics do.
#include <algorithm>
#include <climits>

#include "launcher/native_kernel.h"
#include "requests.cuh"

namespace attention::mla {
namespace {

constexpr int kMaxThreads = 1024, kKeptTiles = 96 * 1024 / sizeof(Work);
// In steps: starting and storing a work, and the shortest split that repays it.
constexpr int kOverhead = 2, kMinSteps = 2;
// Work items may last 1, 1/2 or 1/3 of a block's fair share, and an eighth more.
constexpr int kChoices = 3;
// Of length, four to an octave: coarse enough that neighbours, which share keys, stay together.
constexpr int kClasses = 128;

struct Estimate {
  uint32_t steps, longest, long_items, parts;
};

struct Division {
  int parts, steps;

  __device__ Division(const Work& tile, uint32_t limit) : parts(1), steps(tile.steps()) {
    if (steps <= limit) return;
    parts = (steps - 1u) / limit + 1;
    steps = (steps - 1u) / parts + 1;
  }

  __device__ int length_class() const { return kClasses - 1 - ((__float_as_int(float(steps)) >> 21) - (127 << 2)); }
};

// One copy serves all callers: this kernel spends much of its time fetching its own code.
__device__ __noinline__ Work find_tile(const Params& p, int slot) { return tile_in(p, slot); }

// This thread's tiles, the last slot first. It keeps those that fit in shared memory.
struct Tiles {
  const Params& p;
  Work* kept;

  __device__ Tiles(const Params& p, Work* kept) : p(p), kept(kept) {
#pragma unroll 1
    for (int index = threadIdx.x; index < min(int(p.slots), kKeptTiles); index += blockDim.x) kept[index] = find(index);
  }

  __device__ Work find(int index) const { return find_tile(p, p.slots - 1 - index); }

  template <typename Visit>
  __device__ void each(Visit visit) const {
#pragma unroll 1
    for (int index = threadIdx.x; index < int(p.slots); index += blockDim.x) {
      const Work tile = index < kKeptTiles ? kept[index] : find(index);
      if (tile.rows > 0) visit(tile);
    }
  }
};

__device__ void add_across_block(uint32_t& sum, uint32_t own) {
  own = __reduce_add_sync(kWholeWarp, own);
  if (threadIdx.x % 32 == 0 && own > 0) atomicAdd(&sum, own);
}

__device__ void max_across_block(uint32_t& largest, uint32_t own) {
  own = __reduce_max_sync(kWholeWarp, own);
  if (threadIdx.x % 32 == 0 && own > 0) atomicMax(&largest, own);
}

// The most steps that a work may have.
__device__ uint32_t choose_limit(const Params& p, const Tiles& tiles) {
  __shared__ uint32_t total, most_steps;
  __shared__ Estimate estimates[kChoices];
  if (threadIdx.x < kChoices) estimates[threadIdx.x] = {};
  if (threadIdx.x == 0) total = most_steps = 0;
  __syncthreads();
  uint32_t steps = 0, own_most = 0;
  tiles.each([&](const Work& tile) { steps += tile.steps() + kOverhead, own_most = max(own_most, tile.steps()); });
  add_across_block(total, steps);
  max_across_block(most_steps, own_most);
  __syncthreads();

  const uint32_t blocks = p.blocks, share = total / blocks + total / blocks / 8 + 1, max_parts = p.max_parts;
  const auto limit = [&](int choice) { return max(share / (choice + 1), kMinSteps); };
  if (most_steps <= limit(kChoices - 1)) return UINT_MAX;
  Estimate own[kChoices] = {};
  tiles.each([&](const Work& tile) {
#pragma unroll
    for (int choice = 0; choice < kChoices; ++choice) {
      const Division division(tile, limit(choice));
      const bool split = division.parts > 1;
      // A part is written, and read again, in float32.
      const uint32_t cost = division.steps + kOverhead + (split ? min(tile.rows, kRows) / 32 : 0);
      own[choice].steps += division.parts * cost;
      own[choice].longest = max(own[choice].longest, cost);
      own[choice].long_items += 2 * division.steps > limit(choice) ? division.parts : 0;
      own[choice].parts = min(own[choice].parts + (split ? division.parts : 0), max_parts + 1);
    }
  });
#pragma unroll
  for (int choice = 0; choice < kChoices; ++choice) {
    add_across_block(estimates[choice].steps, own[choice].steps);
    add_across_block(estimates[choice].long_items, own[choice].long_items);
    add_across_block(estimates[choice].parts, own[choice].parts);
    max_across_block(estimates[choice].longest, own[choice].longest);
  }
  __syncthreads();

  uint32_t best = UINT_MAX, best_time = UINT_MAX;
#pragma unroll
  for (int choice = 0; choice < kChoices; ++choice) {
    const Estimate& estimate = estimates[choice];
    const uint32_t time =
        max(estimate.steps / blocks, max(ceil_div(estimate.long_items, blocks), 1) * estimate.longest);
    if (estimate.parts <= max_parts && time < best_time) best = limit(choice), best_time = time;
  }
  return best;
}

__global__ __launch_bounds__(kMaxThreads, 1) void schedule_works(const __grid_constant__ Params p) {
  __shared__ int sizes[kClasses], starts[kClasses], parts_taken, splits_taken;
  pdl_trigger();
  prefetch_offsets(p);
  extern __shared__ Work kept[];
  const Tiles tiles(p, kept);
  if (threadIdx.x < kClasses) sizes[threadIdx.x] = 0;
  if (threadIdx.x == 0) parts_taken = splits_taken = 0;
  const uint32_t limit = choose_limit(p, tiles);

  tiles.each([&](const Work& tile) {
    const Division division(tile, limit);
    atomicAdd(sizes + division.length_class(), division.parts);
  });
  __syncthreads();
  if (threadIdx.x < 32) {
    constexpr int kEach = kClasses / 32;
    int own = 0;
    for (int i = 0; i < kEach; ++i) own += sizes[threadIdx.x * kEach + i];
    const int end = warp_running_sum(own);
    for (int i = 0, start = end - own; i < kEach; start += sizes[threadIdx.x * kEach + i++])
      starts[threadIdx.x * kEach + i] = start;
  }
  __syncthreads();

  tiles.each([&](const Work& tile) {
    const Division division(tile, limit);
    Work* work_items = p.work_items + atomicAdd(starts + division.length_class(), division.parts);
    if (division.parts == 1) {
      *work_items = tile;
      return;
    }
    const int first_part = atomicAdd(&parts_taken, division.parts);
    p.splits[atomicAdd(&splits_taken, 1)] = {tile.first_row, tile.rows, first_part, division.parts};
#pragma unroll 1
    for (int part = 0; part < division.parts; ++part)
      work_items[part] = tile.split(part, division.steps, (first_part + part) * p.part_rows);
  });
  __syncthreads();
  const int count = starts[kClasses - 1];
  if (threadIdx.x == 0) *p.counts = {count, splits_taken}, *p.taken = 0;
  // Each block's first work is read before the count.
#pragma unroll 1
  for (int tile_index = count + threadIdx.x; tile_index < min(p.blocks, p.max_works()); tile_index += blockDim.x)
    p.work_items[tile_index] = {};
}

}  // namespace

cudaError_t schedule(const Params& p, cudaStream_t stream) {
  return start(schedule_works, 1, std::clamp<int>(ceil_div(p.slots, 32) * 32, kClasses, kMaxThreads),
               (p.slots <= kMaxThreads ? p.slots : kKeptTiles) * sizeof(Work), stream, p);
}

}  // namespace attention::mla
