// V that is already transposed, to e4m3. A block takes one channel, and keeps up to 65536 of its tokens in registers
// between finding the scale and rounding; any more are read twice.
#include <algorithm>
#include <cmath>

#include "rows.cuh"

namespace attention::sage {
namespace {

constexpr int kKept = 4;  // groups of 16 positions, for each thread
constexpr int kMaxThreads = 1024;

struct Params {
  Source input;  // a row is a channel
  View output;
  float *mean, *scale;  // contiguous (sequences, heads, head size). Without a mean, the scale is around zero.
  Extent extent;
  int64_t padded_tokens;

  static constexpr int kFloats = 1;
  float limit;
  NAMED_FIELDS(input, output, mean, scale, extent, padded_tokens, limit)
};

template <Dtype kDtype, bool kCentred>
__global__ __launch_bounds__(kMaxThreads) void quantize_transposed(const __grid_constant__ Params p) {
  __shared__ float sums[32], magnitudes[32];
  const uint32_t head_dim = p.extent.head_dim, heads = p.extent.heads, batch_head = blockIdx.x / head_dim;
  const uint4* source = p.input.view.at<uint4>(batch_head / heads, blockIdx.x % head_dim, batch_head % heads);
  uint4* target = p.output.at<uint4>(batch_head / heads, blockIdx.x % head_dim, batch_head % heads);
  const int tokens = p.extent.tokens.length, groups = p.padded_tokens / 16;

  const auto load = [&](int group, uint32_t (&pairs)[8]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4 words = 16 * group < tokens ? __ldg(source + 2 * group + i) : uint4{};
      pairs[4 * i] = words.x, pairs[4 * i + 1] = words.y, pairs[4 * i + 2] = words.z, pairs[4 * i + 3] = words.w;
    }
  };
  uint32_t kept[kKept][8];
#pragma unroll
  for (int i = 0; i < kKept; ++i) load(threadIdx.x + i * blockDim.x, kept[i]);
  const auto each_group = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      // Unpacking again is cheaper than the registers to keep the floats in.
#pragma unroll
      for (uint32_t& pair : kept[i]) asm volatile("" : "+r"(pair));
      if (threadIdx.x + i * blockDim.x < groups) visit(threadIdx.x + i * blockDim.x, kept[i]);
    }
    for (int group = threadIdx.x + kKept * blockDim.x; group < groups; group += blockDim.x) {
      uint32_t pairs[8];
      load(group, pairs);
      visit(group, pairs);
    }
  };

  float sum = 0.0f, low = INFINITY, high = -INFINITY;
  const float share = 1.0f / max(tokens, 1);
  each_group([&](int group, const uint32_t (&pairs)[8]) {
    const int present = tokens - 16 * group;
    const auto add = [&](bool whole) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (!whole && token_at(i) >= present) continue;
        const float2 pair = unpack(pairs[i / 2], kDtype);
        const float value = i % 2 ? pair.y : pair.x;
        if (kCentred) sum += value * share, low = fminf(low, value);
        high = max_or_nan(high, kCentred ? value : fabsf(value));
      }
    };
    present >= 16 ? add(true) : add(false);
  });
  const float mean = kCentred ? across_block(sum, 0.0f, sums, Sum()) : 0.0f;
  const float own = max_or_nan(max_or_nan(high - mean, mean - low), 0.0f);
  const float scale = channel_scale(across_block(own, 0.0f, magnitudes, Largest()), p.limit);
  if (threadIdx.x == 0) {
    p.scale[blockIdx.x] = scale;
    if (kCentred) p.mean[blockIdx.x] = mean;
  }

  const float inverse = channel_inverse(scale);
  each_group([&](int group, const uint32_t (&pairs)[8]) {
    target[group] = quantize_positions(pairs, kDtype, mean, inverse, tokens - 16 * group);
  });
}

template <Dtype kDtype>
auto choose(bool centred) {
  return centred ? quantize_transposed<kDtype, true> : quantize_transposed<kDtype, false>;
}

cudaError_t launch(const Params& p, cudaStream_t stream) {
  const auto kernel =
      p.input.dtype == Dtype::kBfloat16 ? choose<Dtype::kBfloat16>(p.mean) : choose<Dtype::kFloat16>(p.mean);
  const int threads = 32 * std::clamp<int64_t>(ceil_div(p.padded_tokens, 32 * 16 * kKept), 1, kMaxThreads / 32);
  return start(kernel, p.extent.tokens.count * p.extent.heads * p.extent.head_dim, threads, 0, stream, p);
}

const NativeKernel<Params, launch> instance("sage_quantize_transposed");

}  // namespace
}  // namespace attention::sage
