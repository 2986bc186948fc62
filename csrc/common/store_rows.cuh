// Storing a matrix instruction's accumulator as 16-bit rows.
#pragma once

#include "numbers.cuh"

namespace attention {

// Stores the first `columns` of this lane's upper or lower row. Called by a whole warp: neighbouring lanes trade halves
// of two 8-column blocks, so that each store fills whole 32-byte sectors.
template <Dtype kDtype, int kCount>
__device__ void store_row(char* row, int columns, const float (&output)[kCount], int half) {
  const bool odd = threadIdx.x % 2;
  const int column = 8 * odd + 2 * (threadIdx.x & 2);
  uint2* target = reinterpret_cast<uint2*>(row) + column / 4;
#pragma unroll
  for (int i = 0; i < kCount / 8; ++i) {
    const float* values = output + 8 * i + 2 * half;
    const uint32_t left = pack(values[0], values[1], kDtype), right = pack(values[4], values[5], kDtype);
    const uint32_t traded = __shfl_xor_sync(kWholeWarp, odd ? left : right, 1);
    if (16 * i < columns - column) target[4 * i] = odd ? uint2{traded, right} : uint2{left, traded};
  }
}

}  // namespace attention
