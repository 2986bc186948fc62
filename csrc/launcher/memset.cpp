// Zeroing memory is a launch like any other, so that a program needs no second way to the stream.
#include "native_kernel.h"

namespace attention {
namespace {

struct Params {
  void* address;
  int64_t bytes;
  NAMED_FIELDS(address, bytes)

  static constexpr int kFloats = 0;
};

cudaError_t launch(const Params& p, cudaStream_t stream) { return cudaMemsetAsync(p.address, 0, p.bytes, stream); }

const NativeKernel<Params, launch> instance("memset");

}  // namespace
}  // namespace attention
