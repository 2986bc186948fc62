// What an exported CuTe DSL object calls, forwarded to the driver: CUDA 12.6's runtime loads no libraries. NVIDIA's own
// runtime library for the DSL may not be redistributed. The names are private to the DSL: its version is pinned, and a
// new one fails the build.
#include "dsl_runtime.h"

#include <cuda_runtime.h>

#include <utility>

#include "driver.h"

namespace {

thread_local CUresult tensor_map_error = CUDA_SUCCESS;

// The runtime and the driver number their errors and attributes alike.
static_assert(sizeof(cudaLaunchAttribute) == sizeof(CUlaunchAttribute));

}  // namespace

CUresult attention::take_tensor_map_error() { return std::exchange(tensor_map_error, CUDA_SUCCESS); }

extern "C" {

cudaError_t _cudaGetDevice(int* device) { return cudaGetDevice(device); }

cudaError_t _cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}

CUresult _cudaKernelSetAttributeForDevice(CUkernel kernel, CUfunction_attribute attribute, int value, CUdevice device) {
  return CALL_DRIVER(cuKernelSetAttribute, attribute, value, kernel, device);
}

CUresult _cudaFuncSetAttribute(CUkernel kernel, CUfunction_attribute attribute, int value) {
  int device = 0;
  cudaGetDevice(&device);
  return _cudaKernelSetAttributeForDevice(kernel, attribute, value, device);
}

CUresult _cudaLaunchKernelEx(const cudaLaunchConfig_t* given, CUfunction kernel, void** arguments) {
  if (tensor_map_error != CUDA_SUCCESS) return CUDA_ERROR_INVALID_VALUE;
  const dim3 grid = given->gridDim, block = given->blockDim;
  const CUlaunchConfig config{grid.x,
                              grid.y,
                              grid.z,
                              block.x,
                              block.y,
                              block.z,
                              unsigned(given->dynamicSmemBytes),
                              given->stream,
                              reinterpret_cast<CUlaunchAttribute*>(given->attrs),
                              given->numAttrs};
  return CALL_DRIVER(cuLaunchKernelEx, &config, kernel, arguments, nullptr);
}

CUresult _cudaLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  return CALL_DRIVER(cuLibraryGetKernel, kernel, library, name);
}

CUresult _cudaLibraryLoadData(CUlibrary* library, const void* code, CUjit_option* jit_options, void** jit_values,
                              unsigned jit_count, CUlibraryOption* options, void** values, unsigned count) {
  return CALL_DRIVER(cuLibraryLoadData, library, code, jit_options, jit_values, jit_count, options, values, count);
}

CUresult _cuKernelGetAttribute(int* value, CUfunction_attribute attribute, CUkernel kernel, CUdevice device) {
  return CALL_DRIVER(cuKernelGetAttribute, value, attribute, kernel, device);
}

CUresult _cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                 const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                 const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  return CALL_DRIVER(cuTensorMapEncodeTiled, map, type, rank, address, sizes, strides, box, steps, interleave, swizzle,
                     promotion, fill);
}

// Gets the result of each tensor map's encoding. The generated code goes on regardless, and cannot be unwound.
void cuda_dialect_assert_success(CUresult result) {
  if (tensor_map_error == CUDA_SUCCESS) tensor_map_error = result;
}

}  // extern "C"
