#pragma once

#include <cstdint>
#include <span>

namespace attention {

// One kernel exported by the CuTe DSL. Each function takes an array of pointers to its arguments, then to its status.
struct Kernel {
  const char* name;
  void (*load)(void**);             // (cudaLibrary_t*)
  void (*prepare_device)(void**);   // (cudaLibrary_t*, device)
  void (*launch)(void**, int32_t);  // (integers..., floats..., stream)
  int integers;
  int floats;
};

// Written by the builder.
std::span<const Kernel> kernel_table();

}  // namespace attention
