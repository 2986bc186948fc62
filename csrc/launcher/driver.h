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

// Takes cuTensorMapEncodeTiled's arguments.
template <typename... Arguments>
CUresult encode_tensor_map(Arguments... arguments) {
  static auto* const call = find_in_driver<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  return call ? call(arguments...) : CUDA_ERROR_NOT_FOUND;
}

}  // namespace attention
