// The CUDA driver's functions, looked up at run time so that the library loads on a machine without a driver.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

namespace attention {

template <typename Function>
Function* find_in_driver(const char* name) {
  void* entry = nullptr;
  cudaGetDriverEntryPointByVersion(name, &entry, 12000, cudaEnableDefault, nullptr);
  return reinterpret_cast<Function*>(entry);
}

}  // namespace attention

#define CALL_DRIVER(name, ...)                                                  \
  [&] {                                                                         \
    static auto* const call = attention::find_in_driver<decltype(name)>(#name); \
    return call ? call(__VA_ARGS__) : CUDA_ERROR_NOT_FOUND;                     \
  }()
