#pragma once

#include "common/divisor.cuh"
#include "common/numbers.cuh"
#include "common/tensors.cuh"
#include "launcher/native_kernel.h"

namespace attention::mla {

// The largest sizes. Smaller ones are padded with zeros on chip.
constexpr int kLatent = 512, kRope = 64;
// The keys of a scheduled split, and of a step of the wgmma kernel, come in multiples of this.
constexpr int kStepKeys = 64;
// Of a tile of the few-token kernel.
constexpr int kTokenRows = 16;
// Of a block of the wgmma kernel. A tile with twice as many goes to a pair of blocks.
constexpr int kRows = 64;

// Some rows of one request against some of its keys. Row r is head r % heads of token r / heads.
struct alignas(16) Work {
  int first_row, rows;  // no rows: an empty slot
  int diagonal;         // a token sees the keys below its own number plus this
  int key_begin, key_end;
  int checked_end;  // the pages up to this key are checked too; -1 if the request's offsets are bad
  int first_page;   // in kv_indices
  int part;         // the first row of a split's result, or -1 for the output itself

  __device__ int steps() const { return max(ceil_div(key_end - key_begin, kStepKeys), 1); }

  // The `index`-th part of a tile whose parts have `steps` each. Its result goes to `part_row`.
  __device__ Work split(int index, int steps, int part_row) const {
    Work own = *this;
    own.part = part_row;
    own.key_begin = index * steps * kStepKeys;
    if (own.key_begin + steps * kStepKeys < key_end) own.checked_end = own.key_end = own.key_begin + steps * kStepKeys;
    return own;
  }

  // The rows that one of a pair of blocks takes.
  __device__ Work half(int rank) const {
    Work own = *this;
    own.rows /= 2;
    own.first_row += rank * own.rows;
    if (part >= 0) own.part += rank * own.rows;
    return own;
  }
};

// A tile whose keys were split.
struct alignas(16) Split {
  int first_row, rows, first_part, parts;
};

struct Counts {
  int work_items, splits;
};

// How a cache holds its rows. The last two are the records of docs/topk.md, with so many channels.
enum class Format : int64_t { k16Bit, kE4m3, kRecords576, kRecords512 };
constexpr int kRecordBytes576 = 656, kRecordBytes512 = 576, kScaleBytes512 = 8;

// A cache of records. Its rows are numbered through all pages.
struct Records {
  char* data;
  int64_t page_stride, rows;
  Divisor page_size;
  NAMED_FIELDS(data, page_stride, rows, page_size)

  struct Place {
    char *values, *scales;
  };

  __device__ Place locate(Format format, uint32_t number) const {
    char* page = data + page_size.quotient(number) * uint64_t(page_stride);
    const uint64_t row = page_size.remainder(number);
    if (format == Format::kRecords576) return {page + row * kRecordBytes576, page + row * kRecordBytes576 + kLatent};
    return {page + row * kRecordBytes512, page + page_size.value * kRecordBytes512 + row * kScaleBytes512};
  }
};

// FlashMLA's is natural too, but leaves the sink out, and is +inf for a row without keys.
enum class Logarithm : int64_t { kBase2, kNatural, kFlashMla };

// What a row has besides its output. Both arrays are (sequences, heads, tokens), and the second may be null. In base 2
// it is, and `tokens` is 1.
struct Statistics {
  float *lse, *max_scores;
  int64_t heads;
  Divisor tokens;
  Logarithm logarithm;
  NAMED_FIELDS(lse, max_scores, heads, tokens, logarithm)
};

// What all kernels take; `mla/launch.py` fills it in.
struct Params {
  // A short call waits for each cache line of these that it reads, so those that it does not need lie together.
  int64_t latent_columns, rope_columns;
  Format format;
  const float *latent_descale, *rope_descale;  // null for 1
  Records records, extra_records;              // the second's rows follow the first's, as pages of one key

  View q_latent, q_rope, out;  // a row is a token
  View latent, rope;           // a sequence is a page
  const float* sinks;
  Statistics statistics;
  const int32_t* qo_indptr;  // null if each request has `request_tokens`
  const int32_t* kv_indptr;  // null if each request has `table_width` entries
  const int32_t *kv_indices, *kv_lens;
  int64_t requests, tokens, index_count, pages, request_tokens, table_width;
  Divisor heads, page_size;
  int64_t listed;  // whether the launch just before wrote kv_indices and kv_lens
  int64_t causal;
  Dtype dtype;
  int64_t tile_rows, slots;
  int64_t blocks;  // that run at once; a pair counts as one
  int* taken;      // work items drawn after each block's first; null to deal them out in a fixed order
  // Without a schedule, tiles are taken straight from their slots, and the first `split_slots` have equal parts.
  int64_t split_slots, slot_parts;
  // The schedule, or all null.
  Counts* counts;
  Work* work_items;  // slots + max_parts
  Split* splits;
  float* part_out;      // (max_parts, part_rows, kLatent)
  float2* part_totals;  // (max_parts, part_rows): the largest score, and the sum of weights
  int64_t max_parts, part_rows;

  static constexpr int kFloats = 1;
  float scale;
  NAMED_FIELDS(latent_columns, rope_columns, format, latent_descale, rope_descale, records, extra_records, q_latent,
               q_rope, out, latent, rope, sinks, statistics, qo_indptr, kv_indptr, kv_indices, kv_lens, requests,
               tokens, index_count, pages, request_tokens, table_width, heads, page_size, listed, causal, dtype,
               tile_rows, slots, blocks, taken, split_slots, slot_parts, counts, work_items, splits, part_out,
               part_totals, max_parts, part_rows, scale)

  __host__ __device__ int64_t max_works() const { return slots - split_slots + max_parts; }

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
  return status == cudaSuccess && p.max_parts > 0 ? combine(p, {stream, kStartsEarly}) : status;
}

}  // namespace attention::mla
