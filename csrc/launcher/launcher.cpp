#include "launcher.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "driver.h"
#include "dsl_runtime.h"

namespace attention {
namespace {

constexpr size_t kMaxArguments = 160;

std::vector<Kernel>& kernel_table() {
  static std::vector<Kernel> table;
  return table;
}

std::string current_capability() {
  int device = 0, major = 0, minor = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  return std::to_string(major) + "." + std::to_string(minor);
}

void check(cudaError_t status, const char* action, const Kernel& kernel) {
  if (status == cudaSuccess) return;
  // Clear the error, or torch would report it again at its own next launch.
  cudaGetLastError();
  if (status == cudaErrorNoKernelImageForDevice) {
    throw std::runtime_error(std::string("this build has no ") + kernel.name + " for compute capability " +
                             current_capability() + "; load one that was built for it");
  }
  throw std::runtime_error(std::string("could not ") + action + " " + kernel.name + ": " + cudaGetErrorString(status));
}

void ensure_loaded(size_t index, int device) {
  struct Loaded {
    CUlibrary library = nullptr;
    std::vector<int> devices;
  };
  static std::mutex mutex;
  static std::vector<Loaded> states(kernel_table().size());

  const std::lock_guard lock(mutex);
  Loaded& state = states[index];
  if (std::ranges::find(state.devices, device) != state.devices.end()) return;

  const Kernel& kernel = kernel_table()[index];
  CUlibrary* library = &state.library;
  cudaError_t status = cudaSuccess;
  if (state.library == nullptr) {
    void* arguments[] = {&library, &status};
    kernel.load(arguments);
    check(status, "load", kernel);
  }
  void* arguments[] = {&library, &device, &status};
  kernel.prepare_device(arguments);
  check(status, "prepare", kernel);
  state.devices.push_back(device);
}

void launch(int64_t index, int device, cudaStream_t stream, std::span<int64_t> values) {
  const Kernel& kernel = kernel_table()[index];
  if (kernel.load) ensure_loaded(index, device);

  std::array<void*, kMaxArguments + 2> arguments;
  int32_t count = 0;
  for (int64_t& value : values) arguments[count++] = &value;
  cudaError_t status = cudaSuccess;
  arguments[count++] = &stream;
  arguments[count++] = &status;
  kernel.launch(arguments.data(), count);

  if (const CUresult error = take_tensor_map_error(); error != CUDA_SUCCESS) {
    throw std::runtime_error(std::string("could not describe a tensor to ") + kernel.name + ": driver error " +
                             std::to_string(error));
  }
  check(status, "launch", kernel);
}

CUcontext current_context() {
  CUcontext context = nullptr;
  CALL_DRIVER(cuCtxGetCurrent, &context);
  return context;
}

}  // namespace

KeptContext::KeptContext() : context(current_context()) {}

KeptContext::~KeptContext() {
  if (context && current_context() != context) CALL_DRIVER(cuCtxSetCurrent, context);
}

void add_kernel(const Kernel& kernel) { kernel_table().push_back(kernel); }

int find_kernel(std::string_view name) {
  const auto& table = kernel_table();
  const auto found = std::ranges::find_if(table, [&](const Kernel& kernel) { return name == kernel.name; });
  return found == table.end() ? -1 : found - table.begin();
}

const Kernel& kernel_at(int64_t index) { return kernel_table().at(index); }

void launch_all(std::span<const Word> words, std::span<const int64_t> addresses, int device, cudaStream_t stream) {
  if (words.empty()) return;
  // The driver needs a current context, which a new thread lacks even when its device number is right.
  int current = -1;
  if (current_context()) cudaGetDevice(&current);
  if (current != device) check(cudaSetDevice(device), "select the device for", kernel_at(words[0].value));
  while (!words.empty()) {
    const Kernel& kernel = kernel_at(words[0].value);
    const size_t count = kernel.integers + kernel.floats;
    if (count >= words.size() || count > kMaxArguments) throw std::length_error("a launch lacks arguments");
    std::array<int64_t, kMaxArguments> values;
    for (size_t i = 0; i < count; ++i) {
      const auto [slot, value] = words[1 + i];
      if (size_t(slot) >= addresses.size()) throw std::out_of_range("a launch lacks an address");
      values[i] = addresses[slot] + value;
    }
    launch(words[0].value, device, stream, {values.data(), count});
    words = words.subspan(1 + count);
  }
}

}  // namespace attention
