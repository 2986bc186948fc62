// Puts a CUDA C++ kernel in the launcher's table.
#pragma once

#include <cuda_runtime.h>

#include <cstring>

#include "kernel_table.h"
#include "named_fields.h"

namespace attention {

// `Params` is 64-bit integers and pointers, then `Params::kFloats` floats. It lists them with NAMED_FIELDS.
template <typename Params, cudaError_t (*kLaunch)(const Params&, cudaStream_t)>
struct NativeKernel {
  static constexpr int kIntegers = (sizeof(Params) - Params::kFloats * sizeof(float)) / sizeof(int64_t);

  explicit NativeKernel(const char* name) {
    add_kernel({name, nullptr, nullptr, launch, kIntegers, Params::kFloats, FieldNames::of<Params>()});
  }

  static void launch(void** arguments, int32_t count) {
    Params params{};
    char* bytes = reinterpret_cast<char*>(&params);
    std::memcpy(bytes, arguments[0], kIntegers * sizeof(int64_t));
    for (int i = 0; i < Params::kFloats; ++i) {
      std::memcpy(bytes + kIntegers * sizeof(int64_t) + i * sizeof(float), arguments[kIntegers + i], sizeof(float));
    }
    *static_cast<cudaError_t*>(arguments[count - 1]) =
        kLaunch(params, *static_cast<cudaStream_t*>(arguments[count - 2]));
  }
};

struct Queue {
  cudaStream_t stream;
  bool starts_early;
  unsigned cluster;  // so many blocks start together, and can reach each other's shared memory

  Queue(cudaStream_t stream, bool starts_early = false, int cluster = 1)
      : stream(stream), starts_early(starts_early), cluster(cluster) {}
};

// From compute capability 9.0 on, programmatic dependent launch lets a kernel set itself up under the one before it.
inline Queue early(cudaStream_t stream) {
  int device = 0, major = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  return {stream, major >= 9};
}

__device__ inline void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Must come before a kernel that starts early touches global memory.
__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For a kernel that has nothing to set up.
__device__ inline void pdl_wait_and_trigger() {
  pdl_wait();
  pdl_trigger();
}

template <typename... Arguments>
cudaError_t start(void (*kernel)(Arguments...), dim3 grid, int threads, int shared_bytes, Queue queue,
                  const Arguments&... arguments) {
  const void* function = reinterpret_cast<const void*>(kernel);
  if (shared_bytes >= 48 * 1024) {
    const cudaError_t status =
        cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
    if (status != cudaSuccess) return status;
  }
  void* pointers[] = {const_cast<Arguments*>(&arguments)...};
  cudaLaunchAttribute attributes[] = {
      {.id = cudaLaunchAttributeProgrammaticStreamSerialization, .val = {.programmaticStreamSerializationAllowed = 1}},
      {.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {queue.cluster, 1, 1}}}};
  const cudaLaunchConfig_t config{grid,
                                  dim3(threads),
                                  size_t(shared_bytes),
                                  queue.stream,
                                  attributes + !queue.starts_early,
                                  unsigned(queue.starts_early + (queue.cluster > 1))};
  return cudaLaunchKernelExC(&config, function, pointers);
}

}  // namespace attention
