// Warpgroup matrix products: 64 rows, N columns, 32 bytes deep. A thread holds N/2 results.
#pragma once

#include <cstdint>

#include "numbers.cuh"

namespace attention::wgmma {

// A shared-memory address as descriptors hold it.
__device__ inline uint32_t locate(uint32_t address) { return (address & 0x3ffff) >> 4; }

// A tile `offset` bytes past `location`, whose rows are `row_bytes` (64 or 128) long and swizzled over that span. One
// that is read transposed may have several such panels side by side.
__device__ inline uint64_t describe(uint32_t location, int offset, int row_bytes, int panel_bytes = 0) {
  const uint64_t layout = uint64_t(row_bytes == 128 ? 1 : 2) << 62 | uint64_t(8 * row_bytes / 16) << 32;
  return layout | (location + offset / 16 + (panel_bytes / 16 << 16));
}

// A tile of any size whose every 8x16 bytes are the 128 at `address`.
__device__ inline uint64_t describe_repeated(uint32_t address) { return locate(address); }

// Orders ordinary stores to shared memory before the products that read them.
__device__ inline void see_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kInFlight>
__device__ void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kInFlight) : "memory");
}

// Keeps the compiler from moving a use of these registers across a fence or a wait.
template <int kCount>
__device__ void pin(float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

template <int kCount>
__device__ void pin(uint32_t (&values)[kCount]) {
#pragma unroll
  for (uint32_t& value : values) asm volatile("" : "+r"(value)::"memory");
}

#define WGMMA_8(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define WGMMA_32(c, i) WGMMA_8(c, i), WGMMA_8(c, i + 8), WGMMA_8(c, i + 16), WGMMA_8(c, i + 24)
#define WGMMA_LIST_32                                                      \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_LIST_64                                                                \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "           \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate))
#define WGMMA_FROM_REGISTERS(types, signs)                                                              \
  if constexpr (kCount == 32) {                                                                         \
    asm volatile("{.reg .pred add; setp.ne.b32 add, %37, 0; wgmma.mma_async.sync.aligned.m64n64" types  \
                 " {" WGMMA_LIST_32 "}, {%32, %33, %34, %35}, %36, add" signs ";}"                      \
                 : WGMMA_32("+f", 0)                                                                    \
                 : WGMMA_INPUTS);                                                                       \
  } else {                                                                                              \
    static_assert(kCount == 64);                                                                        \
    asm volatile("{.reg .pred add; setp.ne.b32 add, %69, 0; wgmma.mma_async.sync.aligned.m64n128" types \
                 " {" WGMMA_LIST_64 "}, {%64, %65, %66, %67}, %68, add" signs ";}"                      \
                 : WGMMA_32("+f", 0), WGMMA_32("+f", 32)                                                \
                 : WGMMA_INPUTS);                                                                       \
  }

template <int kCount>
__device__ void e4m3(float (&d)[kCount], const uint32_t* a, uint64_t b, bool accumulate) {
  WGMMA_FROM_REGISTERS("k32.f32.e4m3.e4m3", ", 1, 1");
}

template <Dtype kDtype, int kCount>
__device__ void from_registers(float (&d)[kCount], const uint32_t* a, uint64_t b, bool accumulate) {
  if constexpr (kDtype == Dtype::kBfloat16) {
    WGMMA_FROM_REGISTERS("k16.f32.bf16.bf16", ", 1, 1, 0");
  } else {
    WGMMA_FROM_REGISTERS("k16.f32.f16.f16", ", 1, 1, 0");
  }
}

// A row of b is one step in depth.
template <Dtype kDtype, int kCount>
__device__ void transposed(float (&d)[kCount], const uint32_t* a, uint64_t b, bool accumulate) {
  if constexpr (kDtype == Dtype::kBfloat16) {
    WGMMA_FROM_REGISTERS("k16.f32.bf16.bf16", ", 1, 1, 1");
  } else {
    WGMMA_FROM_REGISTERS("k16.f32.f16.f16", ", 1, 1, 1");
  }
}

#define WGMMA_FROM_SHARED(types)                                                                             \
  asm volatile("{.reg .pred add; setp.ne.b32 add, %34, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32." types \
               " {" WGMMA_LIST_32 "}, %32, %33, add, 1, 1, 0, 0;}"                                           \
               : WGMMA_32("+f", 0)                                                                           \
               : "l"(a), "l"(b), "r"(int(accumulate)))

template <Dtype kDtype>
__device__ void from_shared(float (&d)[32], uint64_t a, uint64_t b, bool accumulate) {
  if constexpr (kDtype == Dtype::kBfloat16) {
    WGMMA_FROM_SHARED("bf16.bf16");
  } else {
    WGMMA_FROM_SHARED("f16.f16");
  }
}

// With both operands in shared memory.
__device__ inline void add_int8(uint32_t (&d)[64], uint64_t a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" WGMMA_LIST_64 "}, %64, %65, 1;"
               : WGMMA_32("+r", 0), WGMMA_32("+r", 32)
               : "l"(a), "l"(b));
}

// Sets d to the float bits of the product of an e5m2 tile with its own transpose.
__device__ inline void square_e5m2(uint32_t (&d)[64], uint64_t tile) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e5m2.e5m2 {" WGMMA_LIST_64 "}, %64, %64, 0, 1, 1;"
               : WGMMA_32("=r", 0), WGMMA_32("=r", 32)
               : "l"(tile));
}

#undef WGMMA_8
#undef WGMMA_32
#undef WGMMA_LIST_32
#undef WGMMA_LIST_64
#undef WGMMA_INPUTS
#undef WGMMA_FROM_REGISTERS
#undef WGMMA_FROM_SHARED

}  // namespace attention::wgmma
