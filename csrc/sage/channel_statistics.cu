// Each channel's mean and scale over a sequence's tokens.
//
// Blocks summarize chunks of tokens, and a second kernel combines them in a fixed order, so results repeat bit for bit.
// A sequence of one chunk is finished by the first kernel.
#include <cmath>
#include <type_traits>

#include "rows.cuh"

namespace attention::sage {
namespace {

constexpr int kChunk = 512;

// Of a channel. The rows' squared norms count as one more channel, after the last.
struct Summary {
  float mean, low, high;

  __device__ static Summary empty() { return {0.0f, INFINITY, -INFINITY}; }

  __device__ void add(const Summary& other) {
    mean += other.mean;
    low = fminf(low, other.low);
    high = max_or_nan(high, other.high);
  }
};

struct Params {
  Source input;
  float *mean, *scale;  // contiguous (sequences, heads, head size), or null. Without a mean, the scale is around zero.
  float2* energy;       // contiguous (sequences, heads): the mean and the least of the rows' squared norms, or null
  int64_t rounds_mean;  // to the input's precision
  Summary* parts;       // (chunk slots, heads, head size + 1)
  Extent extent;
  int64_t overlaps;  // the launch before it, which has itself waited, and writes nothing that this one touches

  static constexpr int kFloats = 2;
  float limit;       // see channel_scale
  float small_mean;  // beside a scale, a mean up to this share of the largest magnitude counts as zero
  NAMED_FIELDS(input, mean, scale, energy, rounds_mean, parts, extent, overlaps, limit, small_mean)
};

// Called by a whole block, whose threads each bring their channel's summary.
__device__ void finish(const Summary& own, int64_t batch_head, const Params& p) {
  __shared__ float warps[32], least_energy;
  const int head_dim = p.extent.head_dim, channel = threadIdx.x;
  const bool small = p.scale && fabsf(own.mean) <= p.small_mean * fmaxf(own.high, -own.low);
  float centre = p.mean && !small && channel < head_dim ? own.mean : 0.0f;
  if (p.rounds_mean) centre = unpack(pack(centre, 0.0f, p.input.dtype), p.input.dtype).x;
  if (p.energy) {
    if (channel == head_dim) p.energy[batch_head] = {own.mean, least_energy = own.low};
    const float taken = across_block(centre * centre, 0.0f, warps, Sum());
    // A row near zero, such as a sink's, would come back with the rounding error of the mean.
    if (least_energy < 0.5f * taken) centre = 0.0f;
  }
  if (channel >= head_dim) return;
  const int64_t index = batch_head * head_dim + channel;
  if (p.mean) p.mean[index] = centre;
  if (p.scale) p.scale[index] = channel_scale(max_or_nan(own.high - centre, centre - own.low), p.limit);
}

// The least and the largest of two channels, in their own 16 bits.
template <Dtype kDtype>
struct PairRange {
  using Pair = std::conditional_t<kDtype == Dtype::kBfloat16, __nv_bfloat162, __half2>;
  uint32_t low = pack(INFINITY, INFINITY, kDtype), high = pack(-INFINITY, -INFINITY, kDtype);

  __device__ void add(uint32_t word) {
    Pair &least = reinterpret_cast<Pair&>(low), &largest = reinterpret_cast<Pair&>(high);
    least = __hmin2(least, reinterpret_cast<Pair&>(word)),
    largest = __hmax2_nan(largest, reinterpret_cast<Pair&>(word));
  }
};

// Sums each row over its lanes, and returns one of the sums. Each exchange halves the rows that a lane keeps.
template <int kLanes, int kRows>
__device__ float sum_rows(float (&parts)[kRows]) {
#pragma unroll
  for (int kept = kRows / 2; kept > 0; kept /= 2) {
    const bool upper = threadIdx.x & kept;
#pragma unroll
    for (int i = 0; i < kept; ++i) {
      const float given = upper ? parts[i] : parts[i + kept];
      parts[i] = (upper ? parts[i + kept] : parts[i]) + __shfl_xor_sync(kWholeWarp, given, kept);
    }
  }
  return across_lanes<kRows, kLanes>(parts[0], Sum());
}

template <int kHeadDim, Dtype kDtype>
__device__ void summarize_chunk(const Params& p) {
  using Block = RowBlock<kHeadDim>;
  __shared__ Summary summaries[Block::kRowsAtOnce][kHeadDim + 1];
  const Block block(p.extent, kChunk);
  const int length = block.sequence.length, begin = block.tile * kChunk;
  if (begin >= length) return;

  // Each term is divided first, so that the sum cannot overflow.
  const float share = 1.0f / length;
  float means[8] = {};
  PairRange<kDtype> ranges[4];
  Summary energy = Summary::empty();
#pragma unroll 1
  for (int first = begin; first < min(begin + kChunk, length); first += kQuantizedRows) {
    uint4 raw[Block::kPasses];
    float squares[Block::kPasses] = {};
    block.load(p.input, first, raw);
#pragma unroll
    for (int pass = 0; pass < Block::kPasses; ++pass) {
      float values[8];
      unpack(raw[pass], kDtype, values);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        means[i] = fmaf(values[i], share, means[i]);
        squares[pass] = fmaf(values[i], values[i], squares[pass]);
      }
      if (block.token(first, pass) < length) {
        ranges[0].add(raw[pass].x), ranges[1].add(raw[pass].y), ranges[2].add(raw[pass].z), ranges[3].add(raw[pass].w);
      }
    }
    const float own = sum_rows<Block::kLanes>(squares);
    if (block.token(first, threadIdx.x % Block::kPasses) < length) energy.add({own * share, own, 0.0f});
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float2 low = unpack(ranges[i / 2].low, kDtype), high = unpack(ranges[i / 2].high, kDtype);
    summaries[block.row][i * Block::kLanes + block.column / 8] = {means[i], i % 2 ? low.y : low.x,
                                                                  i % 2 ? high.y : high.x};
  }
  energy.mean = across_lanes<1, Block::kPasses>(energy.mean, Sum());
  energy.low = across_lanes<1, Block::kPasses>(energy.low, fminf);
  if (block.column == 0) summaries[block.row][kHeadDim] = energy;
  __syncthreads();

  const int channel = threadIdx.x, place = channel < kHeadDim ? channel % 8 * Block::kLanes + channel / 8 : kHeadDim;
  Summary all = Summary::empty();
  if (channel <= kHeadDim) {
    for (int row = 0; row < Block::kRowsAtOnce; ++row) all.add(summaries[row][place]);
  }
  if (length <= kChunk) return finish(all, block.sequence.index * p.extent.heads + block.head, p);
  if (channel <= kHeadDim) p.parts[int64_t(blockIdx.x) * (kHeadDim + 1) + channel] = all;
}

template <int kHeadDim, Dtype kDtype>
__global__ __launch_bounds__(kQuantizeThreads, 3) void summarize_chunks(const __grid_constant__ Params p) {
  if (!p.overlaps) pdl_wait();
  pdl_trigger();
  summarize_chunk<kHeadDim, kDtype>(p);
  // What follows in the stream waits for this kernel alone.
  if (blockIdx.x == gridDim.x - 1) pdl_wait();
}

__global__ void combine_chunks(const __grid_constant__ Params p) {
  pdl_wait_and_trigger();
  const int heads = p.extent.heads, channels = p.extent.head_dim + 1;
  const Sequence sequence = p.extent.tokens[blockIdx.x / heads];
  if (sequence.length <= kChunk) return;
  const int64_t first = int64_t(p.extent.tokens.first_slot(sequence, kChunk)) * heads + blockIdx.x % heads;
  const int chunks = threadIdx.x < channels ? ceil_div(sequence.length, kChunk) : 0;
  Summary all = Summary::empty();
#pragma unroll 8
  for (int chunk = 0; chunk < chunks; ++chunk)
    all.add(p.parts[(first + int64_t(chunk) * heads) * channels + threadIdx.x]);
  finish(all, blockIdx.x, p);
}

cudaError_t launch(const Params& p, cudaStream_t stream) {
  const Extent& extent = p.extent;
  const auto kernel =
      instance_for(p.input, extent, []<int kHeadDim, Dtype kDtype>() { return summarize_chunks<kHeadDim, kDtype>; });
  const cudaError_t status = start(kernel, extent.blocks(kChunk), kQuantizeThreads, 0, early(stream), p);
  if (status != cudaSuccess || extent.tokens.length <= kChunk) return status;
  return start(combine_chunks, extent.tokens.count * extent.heads, extent.head_dim + 32, 0, early(stream), p);
}

const NativeKernel<Params, launch> instance("sage_channel_statistics");

}  // namespace
}  // namespace attention::sage
