#include "attention_wgmma.cuh"

namespace attention::sage {
namespace {

#define V(n, ...) const WgmmaInstance<WgmmaAttention<__VA_ARGS__>> n("sage_wgmma_" #n);
V(fp8_d64_192x128, 64, 3, 128, 8, true)
V(fp8_d64_256x64, 64, 4, 64, 8, true)
V(fp8_d128_128x128, 128, 2, 128, 5, true)
V(fp8_d128_192x64, 128, 3, 64, 8, true)
V(fp16_d64_192x64, 64, 3, 64, 8, false)
V(fp16_d128_128x128, 128, 2, 128, 4, false)
V(fp16_d128_192x64, 128, 3, 64, 8, false)

}  // namespace
}  // namespace attention::sage
