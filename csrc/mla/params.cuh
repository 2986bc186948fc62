#pragma once

#include "common/numbers.cuh"
#include "common/tensors.cuh"
#include "launcher/native_kernel.h"

namespace attention::mla {

constexpr int kLatent = 512, kRope = 64;
// The keys of a scheduled split, and of a step of the wgmma kernel, come in multiples of this.
constexpr int kStepKeys = 64;
// Of a tile of the few-token kernel.
constexpr int kTokenRows = 16;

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
  int work_items, splits;
  int taken;  // work items drawn after each block's first
};

// Divides numbers below 2^31 by a multiplication.
struct Divisor {
  int64_t value, multiplier, shift;
  NAMED_FIELDS(value, multiplier, shift)

  __device__ uint32_t quotient(uint32_t number) const { return __umulhi(2 * number, multiplier) >> uint32_t(shift); }
  __device__ uint32_t remainder(uint32_t number) const { return number - quotient(number) * uint32_t(value); }
};

// What all kernels take; `mla/plan.py` fills it in.
struct Params {
  View q_latent, q_rope, out;  // a row is a token
  View latent, rope;           // a sequence is a page
  float* lse;                  // contiguous
  const int32_t* qo_indptr;    // null if each request has one token
  const int32_t *kv_indptr, *kv_indices, *kv_lens;
  int64_t requests, tokens, index_count, pages;
  Divisor heads, page_size;
  int64_t causal;
  Dtype dtype;
  int64_t tile_rows, slots;
  int64_t blocks;  // that run at once
  // The schedule, or all null if tiles are taken straight from their slots, unsplit.
  Counts* counts;
  Work* work_items;  // slots + max_parts
  Split* splits;
  float *part_out, *part_lse;  // (max_parts, part_rows, kLatent) and (max_parts, part_rows)
  int64_t max_parts, part_rows;

  static constexpr int kFloats = 1;
  float scale;
  NAMED_FIELDS(q_latent, q_rope, out, latent, rope, lse, qo_indptr, kv_indptr, kv_indices, kv_lens, requests, tokens,
               index_count, pages, heads, page_size, causal, dtype, tile_rows, slots, blocks, counts, work_items,
               splits, part_out, part_lse, max_parts, part_rows, scale)

  // A row of Q or of the output.
  __device__ char* by_token(const View& view, uint32_t row) const {
    return view.data + heads.quotient(row) * uint64_t(view.row_stride) +
           heads.remainder(row) * uint64_t(view.head_stride);
  }

  __device__ char* by_page(const View& view, uint32_t page, uint32_t key) const {
    return view.data + page * uint64_t(view.sequence_stride) + page_size.remainder(key) * uint64_t(view.row_stride);
  }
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
