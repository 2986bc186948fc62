// The launcher as private ops on torch's stable ABI. The public ops are defined in Python.
#include <Python.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include <string>
#include <vector>

#include "launcher/launcher.h"

namespace {

int64_t find_kernel(std::string name) { return attention::find_kernel(name); }

void launch(int64_t kernel, int64_t device, std::vector<int64_t> integers, std::vector<double> floats) {
  const torch::stable::accelerator::DeviceGuard guard(device);
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  attention::launch_kernel(kernel, device, static_cast<cudaStream_t>(stream), integers, floats);
}

}  // namespace

// One more level of macros, so that the build's name is expanded before it is pasted.
#define DEFINE_OPS(name, library) STABLE_TORCH_LIBRARY_FRAGMENT(name, library)
#define IMPLEMENT_OPS(name, key, library) STABLE_TORCH_LIBRARY_IMPL(name, key, library)
#define PASTE(a, b) a##b
#define QUOTE(name) #name
#define DEFINE_MODULE(name)                                                           \
  PyMODINIT_FUNC PASTE(PyInit_, name)() {                                             \
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, QUOTE(name), nullptr, 0}; \
    return PyModule_Create(&definition);                                              \
  }

DEFINE_OPS(TORCH_EXTENSION_NAME, library) {
  library.def("_find_kernel(str name) -> int");
  library.def("_launch(int kernel, int device, int[] integers, float[] floats) -> ()");
}

IMPLEMENT_OPS(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, library) {
  library.impl("_find_kernel", TORCH_BOX(&find_kernel));
  library.impl("_launch", TORCH_BOX(&launch));
}

DEFINE_MODULE(TORCH_EXTENSION_NAME)
