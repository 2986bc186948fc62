// The low-level ops' Q or K to int8, with a scale for each group of rows. A block keeps its 128 rows in registers
// between finding the scales and rounding, so the input is read once.
#include "rows.cuh"

namespace attention::sage {
namespace {

struct Params {
  Source input;
  View output, scale;
  const float* mean;  // to subtract, or null
  Extent extent;
  // Each `span` rows form `ways` groups, 1, 4 or 8; a row's group is its number % 8 * ways / 8.
  int64_t span, ways;
  int64_t scale_count;  // of a head

  static constexpr int kFloats = 1;
  float factor;
  NAMED_FIELDS(input, output, scale, mean, extent, span, ways, scale_count, factor)
};

template <int kHeadDim, Dtype kDtype>
__global__ __launch_bounds__(kQuantizeThreads, 4) void quantize_int8(const __grid_constant__ Params p) {
  using Block = RowBlock<kHeadDim>;
  __shared__ uint32_t largest[kQuantizedRows / 2];
  __shared__ float inverses[kQuantizedRows / 2];
  pdl_wait_and_trigger();
  const Block block(p.extent, kQuantizedRows);
  const int first = block.tile * kQuantizedRows;
  if (first >= block.sequence.length) return;

  uint4 raw[Block::kPasses];
  float mean[8];
  block.load(p.input, first, raw);
  block.read_channels(p.extent, p.mean, 0.0f, mean);
  const int span_bits = __ffs(p.span) - 1, ways = p.ways, groups = (kQuantizedRows >> span_bits) * ways;
  const auto group = [&](int pass) { return (block.token(0, pass) >> span_bits) * ways + block.row % 8 * ways / 8; };
  const auto read = [&](int pass, float (&values)[8]) {
    unpack(raw[pass], kDtype, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = (values[i] - mean[i]) * p.factor;
  };
  if (threadIdx.x < groups) largest[threadIdx.x] = 0;
  __syncthreads();

#pragma unroll
  for (int pass = 0; pass < Block::kPasses; ++pass) {
    float values[8], own = 0.0f;
    read(pass, values);
#pragma unroll
    for (float value : values) own = max_or_nan(own, fabsf(value));
    own = across_lanes<1, Block::kLanes>(own, Largest());
    // Magnitudes order like their bits, NaN last.
    if (block.column == 0 && block.token(first, pass) < block.sequence.length) {
      atomicMax(largest + group(pass), __float_as_uint(own));
    }
    // Unpacking again is cheaper than the registers to keep the floats in.
    asm volatile("" : "+r"(raw[pass].x), "+r"(raw[pass].y), "+r"(raw[pass].z), "+r"(raw[pass].w));
  }
  __syncthreads();

  if (threadIdx.x < groups) {
    const Scale step = int8_scale(__uint_as_float(largest[threadIdx.x]));
    inverses[threadIdx.x] = step.inverse;
    const int index = block.tile * groups + threadIdx.x;
    if (index < p.scale_count) *p.scale.at<float>(block.sequence.index, index, block.head) = step.size;
  }
  __syncthreads();

#pragma unroll
  for (int pass = 0; pass < Block::kPasses; ++pass) {
    const int token = block.token(first, pass);
    if (token >= block.sequence.length) break;
    const float inverse = inverses[group(pass)];
    float v[8];
    read(pass, v);
#pragma unroll
    for (float& value : v) value *= inverse;
    p.output.at<uint2>(block.sequence.index, token, block.head)[block.column / 8] = {pack_int8(v[0], v[1], v[2], v[3]),
                                                                                     pack_int8(v[4], v[5], v[6], v[7])};
  }
}

cudaError_t launch(const Params& p, cudaStream_t stream) {
  const auto kernel =
      instance_for(p.input, p.extent, []<int kHeadDim, Dtype kDtype>() { return quantize_int8<kHeadDim, kDtype>; });
  return start(kernel, p.extent.blocks(kQuantizedRows), kQuantizeThreads, 0, early(stream), p);
}

const NativeKernel<Params, launch> instance("sage_quantize_int8");

}  // namespace
}  // namespace attention::sage
