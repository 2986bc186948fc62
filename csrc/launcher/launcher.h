#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <span>
#include <string_view>

namespace attention {

// The kernel's index, or -1 if the build does not hold it.
int find_kernel(std::string_view name);

// Launches on the current device, which must be `device`. Loads the kernel at its first use there. Throws on any error.
void launch_kernel(int index, int device, cudaStream_t stream, std::span<int64_t> integers, std::span<float> floats);

}  // namespace attention
