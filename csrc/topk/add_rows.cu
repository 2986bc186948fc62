// Adds the gradients of gathered keys to their keys' float32 sums. A warp takes a row.
#include "common/numbers.cuh"
#include "common/tensors.cuh"
#include "launcher/native_kernel.h"

namespace attention::topk {
namespace {

constexpr int kWarps = 8, kAtOnce = 8;

struct AddParams {
  float* sums;
  const void* rows;
  const int64_t* targets;
  int64_t count, columns;
  Dtype dtype;

  static constexpr int kFloats = 0;
  NAMED_FIELDS(sums, rows, targets, count, columns, dtype)
};

template <typename T>
__global__ __launch_bounds__(32 * kWarps) void add_rows(const __grid_constant__ AddParams p) {
  const int64_t row = int64_t(blockIdx.x) * kWarps + threadIdx.x / 32;
  if (row >= p.count) return;
  const T* source = static_cast<const T*>(p.rows) + row * p.columns;
  float* target = p.sums + p.targets[row] * p.columns;
  for (int first = threadIdx.x % 32, columns = p.columns; first < columns; first += 32 * kAtOnce) {
    float values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      values[i] = first + 32 * i < columns ? float(__ldcs(source + first + 32 * i)) : 0.0f;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (values[i] != 0.0f) atomicAdd(target + first + 32 * i, values[i]);
    }
  }
}

cudaError_t launch(const AddParams& p, cudaStream_t stream) {
  const auto kernel = p.dtype == Dtype::kFloat32    ? add_rows<float>
                      : p.dtype == Dtype::kBfloat16 ? add_rows<__nv_bfloat16>
                                                    : add_rows<__half>;
  return start(kernel, ceil_div(p.count, kWarps), 32 * kWarps, 0, stream, p);
}

const NativeKernel<AddParams, launch> instance("add_rows");

}  // namespace
}  // namespace attention::topk
