#include "attention_mma.cuh"

namespace attention::sage {
namespace {

const MmaInstance<64, false, Summed::kFp32> fp32_d64("sage_mma_fp16_fp32_d64");
const MmaInstance<64, false, Summed::kFp16> fp16_d64("sage_mma_fp16_fp16_d64");
const MmaInstance<64, false, Summed::kFp16Flushed> fp16_flushed_d64("sage_mma_fp16_fp16_flushed_d64");
const MmaInstance<128, false, Summed::kFp32> fp32_d128("sage_mma_fp16_fp32_d128");
const MmaInstance<128, false, Summed::kFp16> fp16_d128("sage_mma_fp16_fp16_d128");
const MmaInstance<128, false, Summed::kFp16Flushed> fp16_flushed_d128("sage_mma_fp16_fp16_flushed_d128");
const MmaInstance<64, false, Summed::kFp32, true> masked_d64("sage_mma_fp16_fp32_d64_masked");
const MmaInstance<128, false, Summed::kFp32, true> masked_d128("sage_mma_fp16_fp32_d128_masked");

}  // namespace
}  // namespace attention::sage
