// V into what P·V reads: float16 rows, or the transposed and permuted layout, in e4m3 or unchanged.
#include "common/warp_matrix.cuh"
#include "rows.cuh"
#include "verdicts.cuh"

namespace attention::sage {
namespace {

struct Params {
  Source input;
  View output;
  const float *mean, *scale;  // contiguous (sequences, heads, head size), or null; stores (value - mean) / scale
  Extent extent;
  int64_t padded_tokens;  // the length of a transposed row, a multiple of 64; packed sequences lie at their slots in it
  Verdicts verdicts;
  NAMED_FIELDS(input, output, mean, scale, extent, padded_tokens, verdicts)

  static constexpr int kFloats = 0;
};

// The padding of a transposed row gets blocks too.
__host__ __device__ Extent with_padding(const Params& p) {
  Extent extent = p.extent;
  if (!extent.tokens.offsets) extent.tokens.length = p.padded_tokens;
  return extent;
}

// The rows that the statistics read last are still in L2.
__device__ uint32_t backwards() { return gridDim.x - 1 - blockIdx.x; }

template <int kHeadDim>
__global__ __launch_bounds__(kQuantizeThreads, 4) void to_float16(const __grid_constant__ Params p) {
  using Block = RowBlock<kHeadDim>;
  pdl_wait_and_trigger();
  const Block block(p.extent, kQuantizedRows, backwards());
  const int first = block.tile * kQuantizedRows;
  if (first >= block.sequence.length || p.verdicts.all_exact()) return;
  uint4 raw[Block::kPasses];
  float mean[8], inverse[8];
  block.load(p.input, first, raw);
  block.read_channels(p.extent, p.mean, 0.0f, mean);
  block.read_channels(p.extent, p.scale, 1.0f, inverse);
#pragma unroll
  for (int i = 0; i < 8 && p.scale; ++i) inverse[i] = channel_inverse(inverse[i]);

#pragma unroll
  for (int pass = 0; pass < Block::kPasses; ++pass) {
    const int token = block.token(first, pass);
    if (token >= block.sequence.length) break;
    float values[8];
    unpack(raw[pass], p.input.dtype, values);
    const auto pair = [&](int i) {
      return pack((values[i] - mean[i]) * inverse[i], (values[i + 1] - mean[i + 1]) * inverse[i + 1], Dtype::kFloat16);
    };
    p.output.at<uint4>(block.sequence.index, block.sequence.first + token, block.head)[block.column / 8] = {
        pair(0), pair(2), pair(4), pair(6)};
  }
}

// Rows go to shared memory, and come back through a transposing ldmatrix whose row addresses are chosen so that each
// lane receives the 16 output bytes that it stores.
template <int kHeadDim, bool kFp8>
__global__ __launch_bounds__(kQuantizeThreads, 4) void transpose(const __grid_constant__ Params p) {
  using Block = RowBlock<kHeadDim>;
  constexpr int kPerLane = kFp8 ? 16 : 8;
  __shared__ uint4 tile[kQuantizedRows][Block::kLanes];
  // The eight rows of one matrix are two neighbours for each of four lanes.
  const auto cell = [&](int position, int chunk) {
    return &tile[position][chunk ^ (position / kPerLane % 4 * 2 + position % 2)];
  };

  pdl_wait_and_trigger();
  const bool packed = p.extent.tokens.offsets;
  Block block(with_padding(p), kQuantizedRows, backwards());
  if (!packed) block.sequence.length = p.extent.tokens.length;
  const int first = block.tile * kQuantizedRows, lane = threadIdx.x % 32;
  if ((packed && first >= block.sequence.length) || p.verdicts.all_exact()) return;
  const int stored = p.extent.tokens.stored_slot(block.sequence, kQuantizedRows) * kQuantizedRows;

  uint4 raw[Block::kPasses];
  block.load(p.input, first, raw);
#pragma unroll
  for (int pass = 0; pass < Block::kPasses; ++pass)
    *cell(position_of(block.token(0, pass)), block.column / 8) = raw[pass];
  __syncthreads();

#pragma unroll
  for (int chunk = threadIdx.x / 32; chunk < Block::kLanes; chunk += kQuantizeThreads / 32) {
    const int channel = 8 * chunk + lane / 4;
    const float mean = kFp8 && p.mean ? p.mean[block.channels(p.extent) + channel] : 0.0f;
    const float inverse = kFp8 ? channel_inverse(p.scale[block.channels(p.extent) + channel]) : 1.0f;
    uint4* target = p.output.at<uint4>(block.sequence.index, channel, block.head) + stored / kPerLane;
#pragma unroll
    for (int begin = 0; begin < kQuantizedRows; begin += 4 * kPerLane) {
      if (first + begin >= p.padded_tokens) break;
      uint32_t pairs[kPerLane / 2];
#pragma unroll
      for (int i = 0; i < kPerLane / 2; i += 4) {
        const int position = begin + lane % 8 / 2 * kPerLane + 2 * (i + lane / 8) + lane % 2;
        load_matrices<true>(pairs + i, shared_address(cell(position, chunk)));
      }
      const int position = first + begin + lane % 4 * kPerLane;
      if constexpr (kFp8) {
        target[position / 16] =
            quantize_positions(pairs, p.input.dtype, mean, inverse, block.sequence.length - position);
      } else {
        target[position / 8] = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
    }
  }
}

cudaError_t launch_float16(const Params& p, cudaStream_t stream) {
  const auto kernel = p.extent.head_dim == 64 ? to_float16<64> : to_float16<128>;
  return start(kernel, p.extent.blocks(kQuantizedRows), kQuantizeThreads, 0, early(stream), p);
}

template <bool kFp8>
cudaError_t launch_transpose(const Params& p, cudaStream_t stream) {
  const int blocks = with_padding(p).blocks(kQuantizedRows);
  return start(p.extent.head_dim == 64 ? transpose<64, kFp8> : transpose<128, kFp8>, blocks, kQuantizeThreads, 0,
               early(stream), p);
}

const NativeKernel<Params, launch_float16> float16("sage_to_float16");
const NativeKernel<Params, launch_transpose<false>> unchanged("sage_transpose");
const NativeKernel<Params, launch_transpose<true>> fp8("sage_transpose_to_fp8");

}  // namespace
}  // namespace attention::sage
