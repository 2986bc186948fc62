// Puts a CUDA C++ kernel in the launcher's table.
#pragma once

#include <cuda_runtime.h>

#include <cstring>

#include "kernel_table.h"

namespace attention {

// `Params` is 64-bit integers and pointers, then `Params::kFloats` floats, in the order in which Python passes them.
template <typename Params, cudaError_t (*kLaunch)(const Params&, cudaStream_t)>
struct NativeKernel {
  static constexpr int kIntegers = (sizeof(Params) - Params::kFloats * sizeof(float)) / sizeof(int64_t);

  explicit NativeKernel(const char* name) { add_kernel({name, nullptr, nullptr, launch, kIntegers, Params::kFloats}); }

  static void launch(void** arguments, int32_t count) {
    Params params{};
    char* bytes = reinterpret_cast<char*>(&params);
    std::memcpy(bytes, arguments[0], kIntegers * sizeof(int64_t));
    std::memcpy(bytes + kIntegers * sizeof(int64_t), arguments[kIntegers], Params::kFloats * sizeof(float));
    *static_cast<cudaError_t*>(arguments[count - 1]) =
        kLaunch(params, *static_cast<cudaStream_t*>(arguments[count - 2]));
  }
};

template <typename... Arguments>
cudaError_t start(void (*kernel)(Arguments...), dim3 grid, int threads, int shared_bytes, cudaStream_t stream,
                  const Arguments&... arguments) {
  const void* function = reinterpret_cast<const void*>(kernel);
  if (shared_bytes >= 48 * 1024) {
    const cudaError_t status =
        cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
    if (status != cudaSuccess) return status;
  }
  void* pointers[] = {const_cast<Arguments*>(&arguments)...};
  return cudaLaunchKernel(function, grid, threads, pointers, shared_bytes, stream);
}

}  // namespace attention
