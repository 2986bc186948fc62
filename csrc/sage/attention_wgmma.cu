// `sage/tilings.py` lists these too.
#include "attention_wgmma.cuh"

namespace attention::sage {
namespace {

const WgmmaInstance<64, true, 3> fp8_d64("sage_wgmma_fp8_d64_192x128");
const WgmmaInstance<128, true, 3> fp8_d128("sage_wgmma_fp8_d128_192x128");
const WgmmaInstance<128, true, 2> fp8_d128_short("sage_wgmma_fp8_d128_128x128");
const WgmmaInstance<64, true, 2, true> masked_d64("sage_wgmma_fp8_d64_128x128_masked");
const WgmmaInstance<128, true, 2, true> masked_d128("sage_wgmma_fp8_d128_128x128_masked");
const WgmmaInstance<64, false, 3> fp16_d64("sage_wgmma_fp16_d64_192x128");
const WgmmaInstance<128, false, 2> fp16_d128("sage_wgmma_fp16_d128_128x128");

}  // namespace
}  // namespace attention::sage
