// Warp-level matrix instructions and asynchronous copies, for compute capability 8.0 and later.
#pragma once

#include <cstdint>

#include "numbers.cuh"

namespace attention {

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Tells the compiler that a warp's lanes agree, so that it can use uniform registers.
__device__ inline int uniform(int value) { return __shfl_sync(0xffffffff, value, 0); }

// Copies 16 bytes from kOffset past `source`, or writes zeros without reading.
template <int kOffset = 0>
__device__ void copy_async(uint32_t target, const void* source, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1 + %3], 16, %2;" ::"r"(target), "l"(source), "r"(present ? 16 : 0),
               "n"(kOffset));
}

__device__ inline void copy_word_async(uint32_t target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

__device__ inline float load_shared(uint32_t address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address));
  return value;
}

__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Until only so many of the committed groups are under way.
template <int kInFlight>
__device__ void wait_for_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kInFlight) : "memory");
}

// Four 8x8 matrices of 16-bit values; lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
__device__ void load_matrices(uint32_t* words, uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  }
}

// The reverse, from compute capability 9.0 on.
__device__ inline void store_matrices(uint32_t address, const uint32_t (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

#define ATTENTION_MMA_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])
#define ATTENTION_MMA_WIDE(shape_and_types, constraint)                                                      \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : constraint(sum[0]), constraint(sum[1]), constraint(sum[2]), constraint(sum[3])                       \
      : ATTENTION_MMA_INPUTS)
#define ATTENTION_MMA_NARROW(shape_and_types)                                                \
  asm("mma.sync.aligned." shape_and_types " {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};" \
      : "+r"(sum[0]), "+r"(sum[1])                                                           \
      : ATTENTION_MMA_INPUTS)

// Each adds to a 16x8 block the product of a and b, which are 32 bytes deep.
__device__ inline void mma_int8(uint32_t* sum, const uint32_t* a, const uint32_t* b) {
  ATTENTION_MMA_WIDE("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}

template <Dtype kDtype>
__device__ void mma_16bit(float* sum, const uint32_t* a, const uint32_t* b) {
  if constexpr (kDtype == Dtype::kBfloat16) {
    ATTENTION_MMA_WIDE("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else {
    ATTENTION_MMA_WIDE("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  }
}

template <bool kFp8>
__device__ void mma_into_fp32(float* sum, const uint32_t* a, const uint32_t* b) {
  if constexpr (kFp8) {
    ATTENTION_MMA_WIDE("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
  } else {
    mma_16bit<Dtype::kFloat16>(sum, a, b);
  }
}

template <bool kFp8>
__device__ void mma_into_fp16(uint32_t* sum, const uint32_t* a, const uint32_t* b) {
  if constexpr (kFp8) {
    ATTENTION_MMA_NARROW("m16n8k32.row.col.f16.e4m3.e4m3.f16");
  } else {
    ATTENTION_MMA_NARROW("m16n8k16.row.col.f16.f16.f16.f16");
  }
}

#undef ATTENTION_MMA_INPUTS
#undef ATTENTION_MMA_WIDE
#undef ATTENTION_MMA_NARROW

}  // namespace attention
