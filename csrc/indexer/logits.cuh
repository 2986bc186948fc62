// The logits of DeepSeek's indexer: for a query and a key, the weighted sum over heads of max(0, q·k).
//
// A block keeps a few queries in shared memory, in units of 64 heads, and takes a run of keys. Each of its warpgroups
// loads 64 keys at a time straight into registers, as the rows of the product. So the heads are its columns, and their
// sum stays within four lanes. Only one barrier is needed, after the queries are stored.
#pragma once

#include <cmath>

#include "common/divisor.cuh"
#include "common/tensors.cuh"
#include "common/warp_matrix.cuh"
#include "launcher/native_kernel.h"

namespace attention::indexer {

constexpr int kThreads = 256, kUnitHeads = 64, kTileKeys = 64, kHeadDim = 128;

struct Params {
  View q, weights;
  View keys, scales;                     // a sequence is a page, if there is a table
  const int32_t *starts, *ends, *table;  // the first may be null too
  float* logits;
  int64_t sequences, queries, heads, head_dim, width, table_width, pages;
  Divisor page_size;
  int64_t block_queries, block_keys;

  static constexpr int kFloats = 0;
  NAMED_FIELDS(q, weights, keys, scales, starts, ends, table, logits, sequences, queries, heads, head_dim, width,
               table_width, pages, page_size, block_queries, block_keys)

  __host__ __device__ int query_units() const { return ceil_div(int(heads), kUnitHeads); }
};

// A lane's two keys. Lane l has bytes 16 * (l % 4) and on, of each half of a key.
struct Keys {
  uint32_t words[2][8];
  float scales[2];

  __device__ static Keys load(const Params& p, int sequence, int first, int2 wanted) {
    Keys own{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = first + threadIdx.x % 32 / 4 + 8 * half;
      if (key < wanted.x || key >= wanted.y) continue;
      const int page = p.table ? __ldg(p.table + sequence * p.table_width + p.page_size.quotient(key)) : sequence;
      const int row = p.table ? p.page_size.remainder(key) : key;
      own.scales[half] = NAN;
      if (uint32_t(page) >= uint32_t(p.pages)) continue;
      own.scales[half] = __ldg(p.scales.at<float>(page, row, 0));
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        const int chunk = 4 * part + threadIdx.x % 4;
        if (16 * chunk < p.head_dim)
          reinterpret_cast<uint4*>(own.words[half])[part] = __ldg(p.keys.at<uint4>(page, row, 0) + chunk);
      }
    }
    return own;
  }

  // The scale is applied last, so its sign must go into the key.
  __device__ uint32_t signed_word(int half, int index) const {
    return words[half][index] ^ (scales[half] < 0 ? 0x80808080 : 0);
  }
};

// `Products` has kUnitBytes, `store` for 16 bytes of a unit's row, and `multiply` for the keys that it was made of.
template <typename Products>
__global__ __launch_bounds__(kThreads, 2) void indexer_logits(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  const int query_units = p.query_units(), groups = ceil_div(int(p.queries), p.block_queries);
  const int sequence = blockIdx.x / groups, first_query = blockIdx.x % groups * p.block_queries;
  const int queries = min(p.block_queries, p.queries - first_query), units = queries * query_units;
  float* weights = reinterpret_cast<float*>(memory + units * Products::kUnitBytes);
  int2* ranges = reinterpret_cast<int2*>(weights + units * kUnitHeads);
  const int begin = blockIdx.y * p.block_keys, end = min(begin + p.block_keys, p.width);
  const int64_t first_row = sequence * p.queries + first_query;

  const int lane = threadIdx.x % 32;
  int2 own{end, begin};
  if (lane < queries) own = {max(p.starts ? p.starts[first_row + lane] : 0, begin), min(p.ends[first_row + lane], end)};
  if (threadIdx.x < queries) ranges[threadIdx.x] = own;
  const int2 wanted{__reduce_min_sync(kWholeWarp, own.x), __reduce_max_sync(kWholeWarp, own.y)};
  constexpr int kStep = kThreads / 128 * kTileKeys;
  const int band = threadIdx.x / 32 % 4 * 16, first_tile = begin + uniform(threadIdx.x / 128) * kTileKeys;
  Keys next = Keys::load(p, sequence, first_tile + band, wanted);

#pragma unroll 4
  for (int index = threadIdx.x; index < (wanted.x < wanted.y) * units * kUnitHeads * 8; index += kThreads) {
    const int unit = index / (8 * kUnitHeads), row = index / 8 % kUnitHeads, chunk = index % 8;
    const int query = first_query + unit / query_units, head = unit % query_units * kUnitHeads + row;
    const bool present = head < p.heads && 16 * chunk < p.head_dim;
    Products::store(memory + unit * Products::kUnitBytes, row, chunk,
                    present ? __ldg(p.q.at<uint4>(sequence, query, head) + chunk) : uint4{});
    // A lane's 16 weights lie together, with those of the other three after every four.
    if (chunk == 0)
      weights[unit * kUnitHeads + row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2] =
          present ? *p.weights.at<float>(sequence, query, head) : 0.0f;
  }
  Products::publish();
  __syncthreads();

  for (int tile = first_tile; tile < end; tile += kStep) {
    const int key = tile + band + lane / 4 + lane % 2 * 8;
    const bool any = uniform(tile < wanted.y && tile + kTileKeys > wanted.x && wanted.x < wanted.y),
               stores = lane % 4 < 2 && key < end;
    const float scale = fabsf(lane % 2 ? next.scales[1] : next.scales[0]);
    Products products(next);
    next = Keys::load(p, sequence, tile + kStep + band, wanted);
    float* target = p.logits + first_row * p.width + key;
#pragma unroll 1
    for (int query = 0, unit = 0; query < queries; ++query, target += p.width) {
      float sums[2] = {};
#pragma unroll 1
      for (const int last = unit + any * query_units; unit < last; ++unit) {
        float scores[kUnitHeads / 2];
        products.multiply(memory + unit * Products::kUnitBytes, scores);
#pragma unroll
        for (int i = 0; i < kUnitHeads / 2; i += 8) {
          const float4 four = reinterpret_cast<const float4*>(weights + unit * kUnitHeads)[i / 2 + lane % 4];
          const float factors[] = {four.x, four.y, four.z, four.w};
#pragma unroll
          for (int j = 0; j < 8; ++j)
            sums[j / 2 % 2] = fmaf(max_or_nan(scores[i + j], 0.0f), factors[j / 4 * 2 + j % 2], sums[j / 2 % 2]);
        }
      }
      float sum = (lane % 2 ? sums[1] : sums[0]) + __shfl_xor_sync(kWholeWarp, lane % 2 ? sums[0] : sums[1], 1);
      sum += __shfl_xor_sync(kWholeWarp, sum, 2);
      const int2 range = ranges[query];
      if (stores) *target = key >= range.x && key < range.y ? sum * scale : -INFINITY;
    }
  }
}

template <typename Products>
cudaError_t launch(const Params& p, cudaStream_t stream) {
  const dim3 grid(p.sequences * ceil_div(p.queries, p.block_queries), ceil_div(p.width, p.block_keys));
  const int bytes =
      p.block_queries * (p.query_units() * (Products::kUnitBytes + kUnitHeads * sizeof(float)) + sizeof(int2));
  return start(indexer_logits<Products>, grid, kThreads, bytes, stream, p);
}

}  // namespace attention::indexer
