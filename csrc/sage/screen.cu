// Before attention, a block for each verdict works out the guard's limits, and tries a few rows of Q against them.
//
// The attention kernel would reach the same verdicts. Reaching most of them here spares it the work.
#include "guard.cuh"
#include "launcher/native_kernel.h"
#include "rows.cuh"

namespace attention::sage {
namespace {

constexpr int kWarps = 4;
// No output passes whose squares underflow.
constexpr float kLeastFloor = 0x1p-100f;
// A row of V is near zero below this share of the rows' mean squared norm.
constexpr float kSuspectEnergy = 1.0f / 16;

__device__ KeyLimits key_limits(const AttentionParams& p, const Sequence& keys, int kv_head) {
  const float2* sizes = p.guard.key_sizes + p.keys.first_slot(keys, kQuantizedRows) * p.kv_heads + kv_head;
  float norm = 0.0f, step = 0.0f;
#pragma unroll 4
  for (int tile = threadIdx.x % 32; tile < ceil_div(keys.length, kQuantizedRows); tile += 32) {
    const float2 found = sizes[tile * p.kv_heads];
    norm = max_or_nan(norm, found.x), step = max_or_nan(step, found.y);
  }
  return {across_lanes<1, 32>(norm, Largest()) * p.noise_unit, across_lanes<1, 32>(step, Largest()) * p.noise_unit};
}

template <int kHeadDim>
__device__ OutputFloors output_floors(const AttentionParams& p, const Rows& rows) {
  const float2 energy = p.guard.value_energy[rows.sequence.index * p.kv_heads + rows.kv_head];
  float coarse = 0.0f;
#pragma unroll
  for (int channel = 0; channel < kHeadDim; channel += 32) {
    const float scale = p.v_scale ? p.v_scale[rows.channels<kHeadDim>(p) + channel + threadIdx.x % 32] : 0.0f;
    coarse += (scale * p.value_floor) * (scale * p.value_floor);
  }
  coarse = across_lanes<1, 32>(coarse, Sum());
  return {energy.x * p.weight_floor * p.weight_floor, (energy.y >= coarse ? 0.0f : coarse) + kLeastFloor};
}

template <int kHeadDim>
__global__ __launch_bounds__(32 * kWarps) void screen(const __grid_constant__ AttentionParams p) {
  pdl_wait_and_trigger();
  const uint32_t heads = p.heads, shared_heads = p.guard.shared_heads, warp = threadIdx.x / 32;
  const uint32_t batch_head = blockIdx.x * shared_heads + warp % shared_heads;
  const Sequence queries = p.queries[batch_head / heads], keys = p.keys[queries.index];
  const int head = batch_head % heads, kv_head = head / (heads / uint32_t(p.kv_heads));
  const Rows rows{queries, head, kv_head, int(queries.length / kWarps * warp) & -16};

  Query<kHeadDim> q;
  q.load(p, rows);
  const Limits limits{key_limits(p, keys, kv_head), output_floors<kHeadDim>(p, rows)};
  const bool fit = queries.length > 0 && keys.length > 0 && isfinite(limits.floors.weights + limits.floors.values) &&
                   scores_are_precise(limits.keys, rows, q);
  const bool exact = __syncthreads_or(!fit || (p.mask.needs_values && __ldcg(p.mask.needs_values)));
  if (threadIdx.x > 0) return;

  uint32_t* words = p.guard.verdicts.words;
  p.guard.limits[blockIdx.x] = limits;
  words[1 + blockIdx.x] = exact;
  if (exact) atomicAdd(words, Verdicts::kScreened);
  const float2 energy = p.guard.value_energy[queries.index * p.kv_heads + kv_head];
  if (!exact && energy.y < kSuspectEnergy * energy.x) atomicOr(words, Verdicts::kSuspect);
  // The exact kernel also fills the rows outside every sequence, and knows what bad offsets give.
  if (!p.queries.offsets || head > 0) return;
  if (p.queries.offsets[0] != 0 || p.queries.offsets[p.queries.count] != p.queries.length) {
    atomicOr(words, Verdicts::kSomething);
  }
  if (!p.queries.is_sound(queries.index) || !p.keys.is_sound(queries.index)) atomicOr(words, Verdicts::kEverything);
}

template <int kHeadDim>
cudaError_t launch(const AttentionParams& p, cudaStream_t stream) {
  return start(screen<kHeadDim>, p.guard.verdicts.count, 32 * kWarps, 0, early(stream), p);
}

const NativeKernel<AttentionParams, launch<64>> narrow("sage_screen_d64");
const NativeKernel<AttentionParams, launch<128>> wide("sage_screen_d128");

}  // namespace
}  // namespace attention::sage
