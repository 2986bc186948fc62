// Turns each query's top-k indices into a row of a page table, with pages of one key. The valid ones keep their order
// and come first, so the attention kernels need hide no key. A block takes one query.
#include <algorithm>
#include <type_traits>

#include "common/numbers.cuh"
#include "common/tensors.cuh"
#include "launcher/native_kernel.h"

namespace attention::topk {
namespace {

constexpr int kMaxThreads = 256, kMaxWarps = kMaxThreads / 32, kEach = 8;

struct Indices {
  View entries;  // a row is a query, and a head an entry
  int64_t count, are_int64;
  const int32_t* lengths;  // of each sequence, or null
  int64_t keys;
  NAMED_FIELDS(entries, count, are_int64, lengths, keys)

  // Entries 32 apart, from `first` on and before `end`. One that is not valid gives -1.
  template <typename Index>
  __device__ void read(int sequence, int query, int first, int end, int (&found)[kEach]) const {
    const char* entry = entries.at(sequence, query, first);
#pragma unroll
    for (int i = 0; i < kEach; ++i, entry += 32 * entries.head_stride) {
      const Index key = first + 32 * i < end ? __ldcs(reinterpret_cast<const Index*>(entry)) : -1;
      found[i] = std::make_unsigned_t<Index>(key) < uint32_t(keys) ? key : -1;
    }
  }
};

struct ListParams {
  Indices indices, extra_indices;  // the second's keys follow the first's
  int64_t sequences, queries;
  int64_t sequence_step, key_step;  // in pages
  int32_t *table, *counts;
  int32_t* zeroed;  // or null

  static constexpr int kFloats = 0;
  NAMED_FIELDS(indices, extra_indices, sequences, queries, sequence_step, key_step, table, counts, zeroed)
};

// Returns how many it has written.
__device__ int append_valid(const ListParams& p, const Indices& indices, int first_key, int32_t* target) {
  __shared__ int sums[kMaxWarps];
  const int sequence = blockIdx.x / uint32_t(p.queries), query = blockIdx.x % uint32_t(p.queries);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int count = indices.lengths ? min(indices.lengths[sequence], int(indices.count)) : indices.count;
  int written = 0;
  for (int done = 0; done < count; done += blockDim.x * kEach) {
    int keys[kEach], own = 0;
    const int first = done + warp * kEach * 32 + lane;
    if (indices.are_int64)
      indices.read<int64_t>(sequence, query, first, count, keys);
    else
      indices.read<int32_t>(sequence, query, first, count, keys);
#pragma unroll
    for (int key : keys) own += key >= 0;
    own = __reduce_add_sync(kWholeWarp, own);
    if (lane == 0) sums[warp] = own;
    __syncthreads();
    const int other = lane < blockDim.x / 32 ? sums[lane] : 0;
    int place = written + __reduce_add_sync(kWholeWarp, lane < warp ? other : 0);
    written += __reduce_add_sync(kWholeWarp, other);
#pragma unroll
    for (int key : keys) {
      const uint32_t valid = __ballot_sync(kWholeWarp, key >= 0);
      const int page = sequence * int(p.sequence_step) + (first_key + key) * int(p.key_step);
      if (key >= 0) target[place + __popc(valid & ((1u << lane) - 1))] = page;
      place += __popc(valid);
    }
    __syncthreads();
  }
  return written;
}

__global__ __launch_bounds__(kMaxThreads) void list_keys(const __grid_constant__ ListParams p) {
  pdl_trigger();
  int32_t* row = p.table + blockIdx.x * (p.indices.count + p.extra_indices.count);
  int count = append_valid(p, p.indices, 0, row);
  count += append_valid(p, p.extra_indices, p.indices.keys, row + count);
  if (threadIdx.x > 0) return;
  p.counts[blockIdx.x] = count;
  if (blockIdx.x == 0 && p.zeroed) *p.zeroed = 0;
}

cudaError_t launch(const ListParams& p, cudaStream_t stream) {
  const int64_t warps = ceil_div(std::max(p.indices.count, p.extra_indices.count), 32 * kEach);
  return start(list_keys, p.sequences * p.queries, 32 * std::clamp<int64_t>(warps, 1, kMaxWarps), 0, stream, p);
}

const NativeKernel<ListParams, launch> instance("list_keys");

}  // namespace
}  // namespace attention::topk
