#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <span>
#include <string_view>

#include "kernel_table.h"

namespace attention {

// Packed launches are a run of these: one whose value is the kernel's index, and then one for each of its arguments.
// An argument is its value plus the address in its slot. Slot 0 holds 0, and a float lies in the value's low bits.
struct Word {
  int64_t slot, value;
};

// Returns the kernel's index, or -1 if the build does not hold it.
int find_kernel(std::string_view name);

// Throws if there is no such kernel.
const Kernel& kernel_at(int64_t index);

// Selecting a device makes its primary context current. This puts back the caller's, if it had one. A thread
// that had none keeps the primary one, as after any op of torch: without it, each later CUDA call there is slower.
struct KeptContext {
  const CUcontext context;

  KeptContext();
  ~KeptContext();
};

// Makes all launches on the current device, which must be `device`. A kernel is loaded at its first use there.
// Throws on any error.
void launch_all(std::span<const Word> words, std::span<const int64_t> addresses, int device, cudaStream_t stream);

}  // namespace attention
