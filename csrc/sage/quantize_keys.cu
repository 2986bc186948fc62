// K for the quantized functions: less its mean, rotated, and in int8. A block takes 128 rows, and a warp 16 of them.
//
// Any vector may be taken from all keys. So the mean is that of a few, which each block finds again, and K is read
// once.
#include "rotation.cuh"
#include "rows.cuh"

namespace attention::sage {
namespace {

constexpr int kWarps = kQuantizeThreads / 32, kSamples = 32;

struct Params {
  Source input;
  View output, scale;  // a packed sequence's rows and scales start at its first slot
  float* mean;         // receives what is taken from the keys; null to take nothing
  Extent extent;
  int64_t span, ways;   // each `span` rows, 64 or 128, form `ways` groups, 1 or 4, as in `quantize_int8`
  int64_t scale_count;  // of a head
  float2* sizes;        // (slots, heads): the largest norm and the largest scale, or null
  int32_t* zeroed[2];   // for later kernels, or null
  NAMED_FIELDS(input, output, scale, mean, extent, span, ways, scale_count, sizes, zeroed[0], zeroed[1])

  static constexpr int kFloats = 0;
};

// Called by a whole block. The first kHeadDim / 2 threads each get two channels, in the input's precision: such a mean
// is subtracted without rounding.
template <int kHeadDim, Dtype kDtype>
__device__ uint32_t sampled_mean(const Source& input, const RowBlock<kHeadDim>& block) {
  using Block = RowBlock<kHeadDim>;
  __shared__ uint4 samples[kSamples][Block::kLanes];
#pragma unroll
  for (int sample = block.row; sample < kSamples; sample += Block::kRowsAtOnce) {
    const int token = uint64_t(2 * sample + 1) * block.sequence.length / (2 * kSamples);
    const uint4* row = input.view.at<uint4>(block.sequence.index, block.sequence.first + token, block.head);
    samples[sample][block.column / 8] = block.column < input.columns ? __ldg(row + block.column / 8) : uint4{};
  }
  __syncthreads();
  float2 mean{};
  if (threadIdx.x < kHeadDim / 2) {
#pragma unroll 16
    for (const auto& sample : samples) {
      const float2 pair = unpack(reinterpret_cast<const uint32_t*>(sample)[threadIdx.x], kDtype);
      mean = {fmaf(pair.x, 1.0f / kSamples, mean.x), fmaf(pair.y, 1.0f / kSamples, mean.y)};
    }
  }
  return pack(mean.x, mean.y, kDtype);
}

template <int kHeadDim, Dtype kDtype>
__global__ __launch_bounds__(kQuantizeThreads,
                             kHeadDim == 64 ? 4 : 3) void quantize_keys(const __grid_constant__ Params p) {
  using Keys = Rotated<kHeadDim, Side::kKeys>;
  __shared__ uint4 negated_mean[kHeadDim / 8];
  __shared__ float largest[kWarps][4];
  __shared__ float2 sizes[kWarps];
  pdl_wait_and_trigger();
  if (blockIdx.x == 0 && threadIdx.x < 2 && p.zeroed[threadIdx.x]) *p.zeroed[threadIdx.x] = 0;
  const RowBlock<kHeadDim> block(p.extent, kQuantizedRows);
  const Sequence& sequence = block.sequence;
  if (block.tile * kQuantizedRows >= sequence.length) return;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, row = 16 * warp + lane / 4;
  const auto token = [&](int half) { return block.tile * kQuantizedRows + row + 8 * half; };
  const bool present[] = {token(0) < sequence.length, token(1) < sequence.length};

  typename Keys::Raw raw;
  Keys keys;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const char* source = p.input.view.at(sequence.index, sequence.first + token(half), block.head);
    Keys::load(raw[half], source, present[half] ? p.input.columns : 0);
  }
  if (p.mean) {
    const uint32_t pair = sampled_mean<kHeadDim, kDtype>(p.input, block);
    if (threadIdx.x < kHeadDim / 2) {
      reinterpret_cast<uint32_t*>(negated_mean)[threadIdx.x] = pair ^ 0x80008000;
      if (block.tile == 0)
        reinterpret_cast<float2*>(p.mean + block.channels(p.extent))[threadIdx.x] = unpack(pair, kDtype);
    }
    __syncthreads();
  }
#pragma unroll
  for (int j = 0; j < Keys::kChunks; ++j) {
    keys.template add<kDtype>(0, j, p.mean ? negated_mean[4 * j + lane % 4] : uint4{});
#pragma unroll
    for (int i = 0; i < 8; ++i) keys.values[1][j][i] = keys.values[0][j][i];
    keys.template add<kDtype>(1, j, raw[1][j]);
    keys.template add<kDtype>(0, j, raw[0][j]);
  }
  keys.mix_blocks();

  // Both of a lane's rows are in group lane / 8.
  float own = max_or_nan(present[0] ? keys.largest(0) : 0.0f, present[1] ? keys.largest(1) : 0.0f);
  own = across_lanes<1, 8>(own, Largest());
  if (p.ways == 1) own = across_lanes<8, 32>(own, Largest());
  if (lane % 8 == 0) largest[warp][lane / 8] = own;
  __syncthreads();
  const int span_warps = p.span / 16, first_warp = warp & -span_warps;
  const float other = largest[first_warp + (lane & (span_warps - 1))][lane / 8];
  const Scale step = Keys::scale(across_lanes<1, 8>(other, Largest()));

  const int slot = p.extent.tokens.stored_slot(sequence, kQuantizedRows) + block.tile;
  const int index = (p.span == kQuantizedRows ? slot : 2 * slot + warp / 4) * int(p.ways) + lane / 8;
  if (warp == first_warp && lane % 8 == 0 && lane / 8 < p.ways && index < p.scale_count) {
    *p.scale.at<float>(sequence.index, index, block.head) = step.size;
  }

  float squares[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint4* target = p.output.at<uint4>(sequence.index, slot * kQuantizedRows + row + 8 * half, block.head) + lane % 4;
    int sum = 0;
#pragma unroll
    for (int i = 0; i < Keys::kWords; i += 4) {
      const auto word = [&](int j) { return keys.word(half, i + j, step.inverse); };
      const uint4 words{word(0), word(1), word(2), word(3)};
      if (present[half]) target[i] = words;
      sum = add_squares(words.x, add_squares(words.y, add_squares(words.z, add_squares(words.w, sum))));
    }
    squares[half] = present[half] ? sum : 0;
  }

  if (!p.sizes) return;
  const float longer = fmaxf(across_lanes<1, 4>(squares[0], Sum()), across_lanes<1, 4>(squares[1], Sum()));
  const float2 found{across_lanes<4, 32>(sqrtf(longer) * step.size, Largest()),
                     across_lanes<8, 32>(step.size, Largest())};
  if (lane == 0) sizes[warp] = found;
  __syncthreads();
  if (warp > 0) return;
  const float2 all{across_lanes<1, kWarps>(sizes[lane % kWarps].x, Largest()),
                   across_lanes<1, kWarps>(sizes[lane % kWarps].y, Largest())};
  if (lane == 0) p.sizes[blockIdx.x] = all;
}

cudaError_t launch(const Params& p, cudaStream_t stream) {
  const auto kernel =
      instance_for(p.input, p.extent, []<int kHeadDim, Dtype kDtype>() { return quantize_keys<kHeadDim, kDtype>; });
  return start(kernel, p.extent.blocks(kQuantizedRows), kQuantizeThreads, 0, early(stream), p);
}

const NativeKernel<Params, launch> instance("sage_quantize_keys");

}  // namespace
}  // namespace attention::sage
