// The indexer's products on Hopper's FP8 tensor cores.
#include "common/wgmma.cuh"
#include "logits.cuh"

namespace attention::indexer {
namespace {

struct WgmmaProducts {
  static constexpr int kUnitBytes = kUnitHeads * kHeadDim;
  uint32_t keys[16];

  __device__ explicit WgmmaProducts(const Keys& loaded) {
#pragma unroll
    for (int i = 0; i < 16; ++i) keys[i] = loaded.signed_word(i % 2, i / 2);
  }

  // Brings the channels into the order in which the lanes hold a key's.
  __device__ static void store(char* unit, int row, int chunk, const uint4& bytes) {
    const uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      reinterpret_cast<uint32_t*>(unit + row * kHeadDim)[4 * ((chunk / 4 * 4 + i) ^ row % 8) + chunk % 4] = words[i];
  }

  __device__ static void publish() { wgmma::see_stores(); }

  __device__ void multiply(const char* unit, float (&scores)[kUnitHeads / 2]) {
    wgmma::pin(keys);
    wgmma::fence();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      wgmma::e4m3(scores, keys + 4 * i, wgmma::describe(wgmma::locate(shared_address(unit)), 32 * i, kHeadDim), i > 0);
    wgmma::commit();
    wgmma::wait<0>();
    wgmma::pin(scores);
  }
};

const NativeKernel<Params, launch<WgmmaProducts>> instance("indexer_sm90");

}  // namespace
}  // namespace attention::indexer
