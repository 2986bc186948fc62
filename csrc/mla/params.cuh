#pragma once

#include "common/numbers.cuh"
#include "common/tensors.cuh"
#include "launcher/native_kernel.h"

namespace attention::mla {

constexpr int kLatent = 512, kRope = 64;
// The keys of a split, and of a step of the Hopper kernel, come in multiples of this.
constexpr int kStepKeys = 64;

// Some rows of one request against some of its keys. Row r is head r % heads of token r / heads.
struct alignas(16) Work {
  int first_row, rows;  // no rows: an empty slot
  int diagonal;         // a token sees the keys below its own number plus this
  int key_begin, key_end;
  int checked_end;  // the pages up to this key are checked too; -1 if the request's offsets are bad
  int first_page;   // in kv_indices
  int part;         // where a split's result goes, or -1 for the output itself

  __device__ int steps() const { return max(ceil_div(key_end - key_begin, kStepKeys), 1); }
};

// A tile whose keys were split.
struct alignas(16) Split {
  int first_row, rows, first_part, parts;
};

struct Counts {
  int works, splits;
  int taken;  // works drawn after each block's first
};

// What all kernels take; `mla/kernels.py` fills it in.
struct Params {
  View q_latent, q_rope, out;  // a row is a token
  View latent, rope;           // a sequence is a page
  float* lse;                  // contiguous
  const int32_t* qo_indptr;    // null if each request has one token
  const int32_t *kv_indptr, *kv_indices, *kv_lens;
  int64_t requests, tokens, heads, index_count, pages, page_size;
  int64_t causal;
  Dtype dtype;
  int64_t tile_rows, slots;
  int64_t blocks;  // that run at once
  // The schedule, or all null if tiles are taken straight from their slots, unsplit.
  Counts* counts;
  Work* works;  // slots + max_parts
  Split* splits;
  float *part_out, *part_lse;  // (max_parts, part_rows, kLatent) and (max_parts, part_rows)
  int64_t max_parts, part_rows;

  static constexpr int kFloats = 1;
  float scale;
};

// Each is a launch: before and after the attention kernel.
cudaError_t schedule(const Params& p, cudaStream_t stream);
cudaError_t combine(const Params& p, Queue queue);

template <cudaError_t (*kAttend)(const Params&, cudaStream_t), bool kStartsEarly>
cudaError_t launch_all(const Params& p, cudaStream_t stream) {
  cudaError_t status = p.counts ? schedule(p, stream) : cudaSuccess;
  if (status == cudaSuccess) status = kAttend(p, stream);
  return status == cudaSuccess && p.counts ? combine(p, {stream, kStartsEarly}) : status;
}

}  // namespace attention::mla
