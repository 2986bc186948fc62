// What an exported CuTe DSL object calls, forwarded to CUDA's public interface. NVIDIA's own runtime library for the
// DSL may not be redistributed. The names are private to the DSL: its version is pinned, and a new one fails the build.
#include "dsl_runtime.h"

#include <cuda_runtime.h>

#include <utility>

#include "driver.h"

namespace {

thread_local CUresult tensor_map_error = CUDA_SUCCESS;

}  // namespace

CUresult attention::take_tensor_map_error() { return std::exchange(tensor_map_error, CUDA_SUCCESS); }

extern "C" {

cudaError_t _cudaGetDevice(int* device) { return cudaGetDevice(device); }

cudaError_t _cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}

cudaError_t _cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  return cudaFuncSetAttribute(function, attribute, value);
}

cudaError_t _cudaKernelSetAttributeForDevice(cudaKernel_t kernel, cudaFuncAttribute attribute, int value, int device) {
  return cudaKernelSetAttributeForDevice(kernel, attribute, value, device);
}

cudaError_t _cudaLaunchKernelEx(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  return tensor_map_error == CUDA_SUCCESS ? cudaLaunchKernelExC(config, function, arguments) : cudaErrorInvalidValue;
}

cudaError_t _cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  return cudaLibraryGetKernel(kernel, library, name);
}

cudaError_t _cudaLibraryLoadData(cudaLibrary_t* library, const void* code, cudaJitOption* jit_options,
                                 void** jit_values, unsigned jit_count, cudaLibraryOption* options, void** values,
                                 unsigned count) {
  return cudaLibraryLoadData(library, code, jit_options, jit_values, jit_count, options, values, count);
}

CUresult _cuKernelGetAttribute(int* value, CUfunction_attribute attribute, CUkernel kernel, CUdevice device) {
  static auto* const call = attention::find_in_driver<decltype(cuKernelGetAttribute)>("cuKernelGetAttribute");
  return call ? call(value, attribute, kernel, device) : CUDA_ERROR_NOT_FOUND;
}

CUresult _cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                 const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                 const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  return attention::encode_tensor_map(map, type, rank, address, sizes, strides, box, steps, interleave, swizzle,
                                      promotion, fill);
}

// Gets the result of each tensor map's encoding. The generated code goes on regardless, and cannot be unwound.
void cuda_dialect_assert_success(CUresult result) {
  if (tensor_map_error == CUDA_SUCCESS) tensor_map_error = result;
}

}  // extern "C"
