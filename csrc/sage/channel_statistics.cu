// Each channel's mean and scale over a sequence's tokens, for up to two tensors (K and V) at once.
//
// Blocks summarize chunks of tokens, and a second kernel combines them in a fixed order, so results repeat bit for bit.
// A sequence of one chunk is finished by the first kernel.
#include <cmath>

#include "rows.cuh"

namespace attention::sage {
namespace {

constexpr int kChunk = 512;

struct Job {
  Source input;
  float *mean, *scale;  // contiguous (sequences, heads, head size), or null. Without a mean, the scale is around zero.
  float* parts;         // (chunk slots, heads, 3, head size)
};

struct Params {
  Job jobs[2];
  int64_t job_count;
  Extent extent;

  static constexpr int kFloats = 2;
  float limit;       // see channel_scale
  float small_mean;  // beside a scale, a mean up to this share of the largest magnitude counts as zero
};

struct Summary {
  float mean, low, high;

  __device__ static Summary empty() { return {0.0f, INFINITY, -INFINITY}; }

  __device__ void add(const Summary& other) {
    mean += other.mean;
    low = fminf(low, other.low);
    high = max_or_nan(high, other.high);
  }

  __device__ void finish(const Job& job, int64_t channel, const Params& p) const {
    const bool small = job.scale && fabsf(mean) <= p.small_mean * fmaxf(high, -low);
    const float centre = job.mean && !small ? mean : 0.0f;
    if (job.mean) job.mean[channel] = centre;
    if (job.scale) job.scale[channel] = channel_scale(max_or_nan(high - centre, centre - low), p.limit);
  }
};

template <int kHeadDim>
__global__ __launch_bounds__(kQuantizeThreads, 3) void summarize_chunks(const __grid_constant__ Params p) {
  using Block = RowBlock<kHeadDim>;
  __shared__ Summary summaries[Block::kRowsAtOnce][8][Block::kLanes];
  take_turn();
  const Job& job = p.jobs[blockIdx.y];
  const Block block(p.extent, kChunk);
  const int length = block.sequence.length, begin = block.tile * kChunk;
  if (begin >= length) return;

  // Each term is divided first, so that the sum cannot overflow.
  const float share = 1.0f / length;
  Summary own[8];
#pragma unroll
  for (Summary& summary : own) summary = Summary::empty();
#pragma unroll 1
  for (int first = begin; first < min(begin + kChunk, length); first += kQuantizedRows) {
    uint4 raw[Block::kPasses];
    block.load(job.input, first, raw);
#pragma unroll
    for (int pass = 0; pass < Block::kPasses; ++pass) {
      if (block.token(first, pass) >= length) break;
      float values[8];
      unpack(raw[pass], job.input.dtype, values);
#pragma unroll
      for (int i = 0; i < 8; ++i) own[i].add({values[i] * share, values[i], values[i]});
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) summaries[block.row][i][block.column / 8] = own[i];
  __syncthreads();

  if (threadIdx.x >= kHeadDim) return;
  Summary all = Summary::empty();
  for (int row = 0; row < Block::kRowsAtOnce; ++row) all.add(summaries[row][threadIdx.x % 8][threadIdx.x / 8]);
  if (length <= kChunk) return all.finish(job, block.channels(p.extent) + threadIdx.x, p);
  float* part = job.parts + int64_t(blockIdx.x) * 3 * kHeadDim + threadIdx.x;
  part[0] = all.mean, part[kHeadDim] = all.low, part[2 * kHeadDim] = all.high;
}

__global__ void combine_chunks(const __grid_constant__ Params p) {
  take_turn();
  const Job& job = p.jobs[blockIdx.y];
  const int heads = p.extent.heads, head_dim = p.extent.head_dim;
  const Sequence sequence = p.extent.tokens[blockIdx.x / heads];
  if (sequence.length <= kChunk) return;
  const int64_t first = int64_t(p.extent.tokens.first_slot(sequence, kChunk)) * heads + blockIdx.x % heads;
  Summary all = Summary::empty();
#pragma unroll 8
  for (int chunk = 0; chunk < ceil_div(sequence.length, kChunk); ++chunk) {
    const float* part = job.parts + (first + int64_t(chunk) * heads) * 3 * head_dim + threadIdx.x;
    all.add({part[0], part[head_dim], part[2 * head_dim]});
  }
  all.finish(job, int64_t(blockIdx.x) * head_dim + threadIdx.x, p);
}

cudaError_t launch(const Params& p, cudaStream_t stream) {
  const Extent& extent = p.extent;
  const cudaError_t status = start(extent.head_dim == 64 ? summarize_chunks<64> : summarize_chunks<128>,
                                   dim3(extent.blocks(kChunk), p.job_count), kQuantizeThreads, 0, early(stream), p);
  if (status != cudaSuccess || extent.tokens.length <= kChunk) return status;
  return start(combine_chunks, dim3(extent.tokens.count * extent.heads, p.job_count), extent.head_dim, 0, early(stream),
               p);
}

const NativeKernel<Params, launch> instance("sage_channel_statistics");

}  // namespace
}  // namespace attention::sage
