// Merges the parts of each split tile, in the order of their keys. A block takes one row at a time.
#include "launcher/native_kernel.h"
#include "softmax.cuh"

namespace attention::mla {
namespace {

constexpr int kThreads = kLatent / 4, kBlocksForEachSm = 8;

__global__ __launch_bounds__(kThreads) void combine_parts(const __grid_constant__ Params p) {
  wait_for_previous_kernel();
  const int part_rows = p.part_rows, rows = p.counts->splits * part_rows;
  for (int index = blockIdx.x; index < rows; index += gridDim.x) {
    const Split split = p.splits[index / part_rows];
    const int row = index % part_rows, first = split.first_part * part_rows + row;
    if (row >= split.rows) continue;

    float largest = -INFINITY;
    for (int part = threadIdx.x % 32; part < split.parts; part += 32)
      largest = fmaxf(largest, p.part_lse[first + part * part_rows]);
    largest = across_lanes<1, 32>(largest, fmaxf);
    const float origin = largest == -INFINITY ? 0.0f : largest;

    float4 sum = {};
    float total = 0.0f;
#pragma unroll 16
    for (int part = 0; part < split.parts; ++part) {
      const int64_t at = first + part * part_rows;
      const float weight = fast_exp2((p.part_lse[at] - origin) * kLog2E);
      const float4 four = reinterpret_cast<const float4*>(p.part_out + at * kLatent)[threadIdx.x];
      sum = {sum.x + weight * four.x, sum.y + weight * four.y, sum.z + weight * four.z, sum.w + weight * four.w};
      total += weight;
    }
    const float inverse = total == 0 ? 0.0f : 1.0f / total;
    const int target = split.first_row + row, heads = p.heads;
    p.out.at<uint2>(0, target / heads, target % heads)[threadIdx.x] = {pack(sum.x * inverse, sum.y * inverse, p.dtype),
                                                                       pack(sum.z * inverse, sum.w * inverse, p.dtype)};
    if (threadIdx.x == 0) p.lse[target] = origin * kLog2E + __log2f(total);
  }
}

}  // namespace

cudaError_t combine(const Params& p, Queue queue) {
  return start(combine_parts, p.blocks * kBlocksForEachSm, kThreads, 0, queue, p);
}

}  // namespace attention::mla
