#pragma once

#include <cstdint>
#include <string>

namespace attention {

// Each function takes an array of pointers to its arguments, then to its status, as the CuTe DSL exports them.
// A CUDA C++ kernel has only `launch`.
struct Kernel {
  const char* name;
  void (*load)(void**);             // (CUlibrary*)
  void (*prepare_device)(void**);   // (CUlibrary*, device)
  void (*launch)(void**, int32_t);  // (integers..., floats..., stream)
  int integers;
  int floats;
  // The names in order. A space follows each number's, and a struct's fields stand in braces: "q{data stride }scale ".
  std::string parameters;
};

// To be called while the library loads.
void add_kernel(const Kernel& kernel);

}  // namespace attention
