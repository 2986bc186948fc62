// Merges the parts of each split tile, in the order of their keys.
#include "launcher/native_kernel.h"
#include "requests.cuh"
#include "totals.cuh"

namespace attention::mla {
namespace {

constexpr int kThreads = 128, kBlocksForEachSm = 4;
// A warp's load takes a quarter of a part's row, and so many are under way.
constexpr int kQuarters = 4, kQuarter = kLatent / kQuarters, kLoadsAtOnce = 16;

// A warp merges kWidth quarters of a row.
template <int kWidth>
__device__ void combine_row(const Params& p, const Split& split, int row, int column) {
  constexpr int kPartsAtOnce = kLoadsAtOnce / kWidth;
  const int lane = threadIdx.x % 32, part_rows = p.part_rows, first = split.first_part * part_rows + row;
  float4 sums[kWidth] = {};
  Totals totals{-INFINITY, 0.0f};
#pragma unroll 1
  for (int begin = 0; begin < split.parts; begin += kPartsAtOnce) {
    const int own = begin + lane % kPartsAtOnce;
    const auto [own_max, own_sum] =
        own < split.parts ? __ldcg(p.part_totals + first + own * part_rows) : float2{-INFINITY, 0.0f};
    const float4* source =
        reinterpret_cast<const float4*>(p.part_out + (first + begin * part_rows) * kLatent + column) + lane;
    float4 fours[kPartsAtOnce][kWidth];
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      const int part = i / kWidth, offset = part * part_rows * kLatent + i % kWidth * kQuarter;
      fours[part][i % kWidth] = begin + part < split.parts ? __ldcg(source + offset / 4) : float4{};
    }

    const float previous = totals.row_max;
    totals.row_max = fmaxf(previous, across_lanes<1, kPartsAtOnce>(own_max, fmaxf));
    const float origin = totals.row_max == -INFINITY ? 0.0f : totals.row_max;
    const float decay = fast_exp2((previous - origin) * kLog2E);
    const float own_weight = own_sum * fast_exp2((own_max - origin) * kLog2E);
    for (float4& sum : sums) sum = {sum.x * decay, sum.y * decay, sum.z * decay, sum.w * decay};
    totals.row_sum *= decay;
#pragma unroll
    for (int part = 0; part < kPartsAtOnce; ++part) {
      const float weight = __shfl_sync(kWholeWarp, own_weight, part);
      totals.row_sum += weight;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float4 &four = fours[part][i], sum = sums[i];
        sums[i] = {sum.x + weight * four.x, sum.y + weight * four.y, sum.z + weight * four.z, sum.w + weight * four.w};
      }
    }
  }

  const Work whole{.first_row = split.first_row, .part = -1};
  const float inverse = totals.inverse(p, whole, row);
  // This undoes the order of `store_part`.
  uint32_t* target =
      reinterpret_cast<uint32_t*>(p.by_token(p.out, split.first_row + row) + 2 * column) + lane / 4 * 8 + lane % 4;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    target[i * kQuarter / 2] = pack(sums[i].x * inverse, sums[i].y * inverse, p.dtype);
    target[i * kQuarter / 2 + 4] = pack(sums[i].z * inverse, sums[i].w * inverse, p.dtype);
  }
  if (column == 0 && lane == 0) totals.store(p, whole, row, false);
}

template <int kWidth>
__device__ void combine_rows(const Params& p, uint32_t rows) {
  constexpr uint32_t kItems = kQuarters / kWidth;  // of a row
  for (uint32_t item = threadIdx.x / 32 * gridDim.x + blockIdx.x; item < rows * kItems;
       item += kThreads / 32 * gridDim.x) {
    const int row = item / kItems % uint32_t(p.part_rows), column = item % kItems * kWidth * kQuarter;
    const Split split = split_at(p, item / kItems / uint32_t(p.part_rows));
    if (row >= split.rows || column >= p.latent_columns) continue;
    pdl_wait();
    combine_row<kWidth>(p, split, row, column);
  }
}

__global__ __launch_bounds__(kThreads, kBlocksForEachSm) void combine_parts(const __grid_constant__ Params p) {
  // A schedule is complete before this kernel can start, but the few-token kernel lists its splits itself.
  if (p.tile_rows == kTokenRows) pdl_wait();
  const uint32_t rows = (p.counts ? __ldcg(&p.counts->splits) : p.split_slots) * p.part_rows;
  // Few rows may have many parts, and need all warps.
  if (2 * rows < kThreads / 32 * gridDim.x || p.latent_columns < kLatent)
    combine_rows<1>(p, rows);
  else
    combine_rows<kQuarters>(p, rows);
  // What follows in the stream waits for this kernel alone.
  pdl_wait();
}

}  // namespace

cudaError_t combine(const Params& p, Queue queue) {
  return start(combine_parts, p.blocks * ceil_div(p.tile_rows, kRows) * kBlocksForEachSm, kThreads, 0, queue, p);
}

}  // namespace attention::mla
