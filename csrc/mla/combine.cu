// Merges the parts of each split tile, in the order of their keys. A warp takes a quarter of a row at a time.
#include "launcher/native_kernel.h"
#include "totals.cuh"

namespace attention::mla {
namespace {

constexpr int kQuarters = 4, kThreads = 128, kBlocksForEachSm = 4, kPartsAtOnce = 16;

__global__ __launch_bounds__(kThreads, kBlocksForEachSm) void combine_parts(const __grid_constant__ Params p) {
  // A schedule is complete before this kernel can start, but the few-token kernel lists its splits itself.
  if (p.tile_rows == kTokenRows) pdl_wait();
  const int part_rows = p.part_rows, rows = __ldcg(&p.counts->splits) * part_rows;
  for (int item = threadIdx.x / 32 * gridDim.x + blockIdx.x; item < rows * kQuarters;
       item += kThreads / 32 * gridDim.x) {
    const int index = item / kQuarters, column = item % kQuarters * (kLatent / kQuarters) + threadIdx.x % 32 * 4;
    const int4 fields = __ldcg(reinterpret_cast<const int4*>(p.splits + index / part_rows));
    const Split split{fields.x, fields.y, fields.z, fields.w};
    const int row = index % part_rows, first = split.first_part * part_rows + row;
    if (row >= split.rows || column >= p.latent_columns) continue;
    pdl_wait();

    float4 sum = {};
    float row_sum = 0.0f, largest = -INFINITY, origin = 0.0f;
#pragma unroll 1
    for (int begin = 0; begin < split.parts; begin += kPartsAtOnce) {
      const int own = begin + threadIdx.x % kPartsAtOnce;
      const float lse = own < split.parts ? __ldcg(p.part_lse + first + own * part_rows) : -INFINITY;
      const float4* source =
          reinterpret_cast<const float4*>(p.part_out + (first + begin * part_rows) * kLatent + column);
      float4 fours[kPartsAtOnce];
#pragma unroll
      for (int i = 0; i < kPartsAtOnce; ++i)
        fours[i] = begin + i < split.parts ? __ldcg(source + i * part_rows * (kLatent / 4)) : float4{};

      const float previous = largest;
      largest = fmaxf(largest, across_lanes<1, kPartsAtOnce>(lse, fmaxf));
      origin = largest == -INFINITY ? 0.0f : largest;
      const float decay = fast_exp2((previous - origin) * kLog2E), own_weight = fast_exp2((lse - origin) * kLog2E);
      sum = {sum.x * decay, sum.y * decay, sum.z * decay, sum.w * decay};
      row_sum *= decay;
#pragma unroll
      for (int i = 0; i < kPartsAtOnce; ++i) {
        const float weight = __shfl_sync(kWholeWarp, own_weight, i);
        const float4& four = fours[i];
        sum = {sum.x + weight * four.x, sum.y + weight * four.y, sum.z + weight * four.z, sum.w + weight * four.w};
        row_sum += weight;
      }
    }
    const Totals totals{origin, row_sum};
    const Work whole{.first_row = split.first_row, .part = -1};
    const float inverse = totals.inverse(p, whole, row);
    reinterpret_cast<uint2*>(p.by_token(p.out, split.first_row + row))[column / 4] = {
        pack(sum.x * inverse, sum.y * inverse, p.dtype), pack(sum.z * inverse, sum.w * inverse, p.dtype)};
    if (column == 0) totals.store(p, whole, row, false);
  }
  // What follows in the stream waits for this kernel alone.
  pdl_wait();
}

}  // namespace

cudaError_t combine(const Params& p, Queue queue) {
  return start(combine_parts, p.blocks * kBlocksForEachSm, kThreads, 0, queue, p);
}

}  // namespace attention::mla
