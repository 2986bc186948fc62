#include "attention_mma.cuh"

namespace attention::sage {
namespace {

const MmaInstance<64, true, Summed::kFp32> fp32_d64("sage_mma_fp8_fp32_d64");
const MmaInstance<64, true, Summed::kFp32Flushed> fp32_flushed_d64("sage_mma_fp8_fp32_flushed_d64");
const MmaInstance<64, true, Summed::kFp16Flushed> fp16_flushed_d64("sage_mma_fp8_fp16_flushed_d64");
const MmaInstance<128, true, Summed::kFp32> fp32_d128("sage_mma_fp8_fp32_d128");
const MmaInstance<128, true, Summed::kFp32Flushed> fp32_flushed_d128("sage_mma_fp8_fp32_flushed_d128");
const MmaInstance<128, true, Summed::kFp16Flushed> fp16_flushed_d128("sage_mma_fp8_fp16_flushed_d128");
const MmaInstance<64, true, Summed::kFp16Flushed, true> masked_d64("sage_mma_fp8_fp16_flushed_d64_masked");
const MmaInstance<128, true, Summed::kFp16Flushed, true> masked_d128("sage_mma_fp8_fp16_flushed_d128_masked");

}  // namespace
}  // namespace attention::sage
