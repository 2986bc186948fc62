// The indexer's products on mma.sync, in float16.
#include "logits.cuh"

namespace attention::indexer {
namespace {

__device__ uint32_t widened(uint32_t word, int half) {
  const __half2 pair = unpack_e4m3(word, half);
  return reinterpret_cast<const uint32_t&>(pair);
}

struct MmaProducts {
  // The padding lets two rows meet different banks.
  static constexpr int kRowBytes = 2 * kHeadDim + 16, kUnitBytes = kUnitHeads * kRowBytes;
  static_assert(4 * kUnitBytes <= 96 * 1024, "a block's four units must fit the smallest SM");
  uint32_t keys[32];

  __device__ explicit MmaProducts(const Keys& loaded) {
#pragma unroll
    for (int i = 0; i < 32; ++i) keys[i] = widened(loaded.signed_word(i % 2, i / 4), i / 2 % 2);
  }

  __device__ static void store(char* unit, int row, int chunk, const uint4& bytes) {
    uint4* target = reinterpret_cast<uint4*>(unit + row * kRowBytes) + 2 * chunk;
    target[0] = {widened(bytes.x, 0), widened(bytes.x, 1), widened(bytes.y, 0), widened(bytes.y, 1)};
    target[1] = {widened(bytes.z, 0), widened(bytes.z, 1), widened(bytes.w, 0), widened(bytes.w, 1)};
  }

  __device__ static void publish() {}

  __device__ void multiply(const char* unit, float (&scores)[kUnitHeads / 2]) {
    const uint4* own = reinterpret_cast<const uint4*>(unit + threadIdx.x % 32 / 4 * kRowBytes) + threadIdx.x % 4 * 2;
#pragma unroll
    for (int block = 0; block < kUnitHeads / 8; ++block) {
      float* sums = scores + 4 * block;
      sums[0] = sums[1] = sums[2] = sums[3] = 0.0f;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4 eight = own[block * 8 * kRowBytes / 16 + i / 2 * 8 + i % 2];
        const uint32_t words[] = {eight.x, eight.y, eight.z, eight.w};
        mma_16bit<Dtype::kFloat16>(sums, keys + 8 * i, words);
        mma_16bit<Dtype::kFloat16>(sums, keys + 8 * i + 4, words + 2);
      }
    }
  }
};

const NativeKernel<Params, launch<MmaProducts>> instance("indexer_sm80");

}  // namespace
}  // namespace attention::indexer
