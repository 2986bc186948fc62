// From offsets and page tables to tiles and addresses. Nothing that is read from the GPU is trusted.
#pragma once

#include "params.cuh"

namespace attention::mla {

// Where span i's rows start. Span i is request i - 1; the first and the last hold the tokens that no request owns.
__device__ inline int span_start(const Params& p, int span) {
  const int tokens = p.tokens;
  return (span == 0               ? 0
          : span > p.requests + 1 ? tokens
                                  : min(max(__ldg(p.qo_indptr + span - 1), 0), tokens)) *
         int(p.heads.value);
}

// A request's part of the page table.
struct Pages {
  int first;
  int keys;  // -1 if its offsets or its length are bad

  __device__ static Pages of(const Params& p, int request) {
    const auto offset = [&](int index) {
      return p.kv_indptr ? __ldg(p.kv_indptr + index) : index * int(p.table_width);
    };
    const int first = offset(request), last = offset(request + 1);
    const int64_t room = (int64_t(last) - first) * p.page_size.value,
                  keys = p.kv_lens ? __ldg(p.kv_lens + request) : room;
    return first < 0 || last > p.index_count || keys < 0 || keys > room ? Pages{0, -1} : Pages{first, int(keys)};
  }
};

// A slot's whole tile. Span i starts at slot span_start / tile_rows + i, so bisection finds it without a prefix sum.
__device__ inline Work tile_in(const Params& p, int slot) {
  const int heads = p.heads.value, tile_rows = p.tile_rows;
  int request, begin, end, tile;
  if (p.qo_indptr) {
    const int tile_bits = __ffs(tile_rows) - 1;
    int low = 0;
    for (int high = p.requests + 2; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      ((span_start(p, middle) >> tile_bits) + middle <= slot ? low : high) = middle;
    }
    request = low - 1, begin = span_start(p, low), end = span_start(p, low + 1);
    tile = slot - (begin >> tile_bits) - low;
  } else {
    const int rows = heads * int(p.request_tokens), tiles = ceil_div(rows, tile_rows);
    request = slot / tiles, tile = slot % tiles, begin = request * rows, end = begin + rows;
  }
  if (tile >= ceil_div(end - begin, tile_rows) || end <= begin) return {};

  Work work{.first_row = begin + tile * tile_rows, .part = -1};
  work.rows = min(end - work.first_row, tile_rows);
  if (request < 0 || request >= p.requests) return work;
  const auto [first_page, keys] = Pages::of(p, request);
  work.first_page = first_page;
  work.checked_end = keys;
  if (keys < 0) return work;
  work.diagonal = p.causal ? keys - p.heads.quotient(end) + 1 : keys;
  work.key_end = max(min(int(p.heads.quotient(work.first_row + work.rows - 1)) + work.diagonal, keys), 0);
  return work;
}

__device__ inline int work_count(const Params& p) { return p.counts ? p.counts->work_items : p.max_works(); }

// Unscheduled, a request's last tile comes first: it is the longest. So the first slots are those that are split.
__device__ inline Work work_at(const Params& p, int tile_index) {
  if (p.counts) return p.work_items[tile_index];
  const int part = tile_index - int(p.slots - p.split_slots), parts = p.slot_parts;
  const Work tile = tile_in(p, part < 0 ? p.slots - 1 - tile_index : uint32_t(part) / parts);
  return part < 0 ? tile
                  : tile.split(uint32_t(part) % parts, ceil_div<uint32_t>(tile.steps(), parts), part * p.part_rows);
}

__device__ inline Split split_at(const Params& p, int index) {
  if (p.counts) {
    const int4 fields = __ldcg(reinterpret_cast<const int4*>(p.splits + index));
    return {fields.x, fields.y, fields.z, fields.w};
  }
  const Work tile = tile_in(p, index);
  return {tile.first_row, tile.rows, index * int(p.slot_parts), int(p.slot_parts)};
}

__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The offsets are read one after another, so fetch the first of them all at once.
__device__ inline void prefetch_offsets(const Params& p) {
  const int index = threadIdx.x % 32 * 8;
  if (index >= p.requests) return;
  for (const int32_t* offsets : {p.qo_indptr, p.kv_indptr, p.kv_lens}) {
    if (offsets) prefetch(offsets + index);
  }
}

// The start of the page table, 64 bytes for each of some threads, while the work items are not yet known.
__device__ inline void prefetch_pages(const Params& p, int thread) {
  if (16 * thread < p.index_count) prefetch(p.kv_indices + 16 * thread);
}

// A row of Q or of the cache.
struct Source {
  const char *latent, *rope;
  bool present;
};

__device__ inline Source query_row(const Params& p, const Work& work, int row) {
  const int index = work.first_row + min(row, work.rows - 1);
  return {p.by_token(p.q_latent, index), p.by_token(p.q_rope, index), row < work.rows};
}

// Apart from `cache_row`, so that the load can be issued early.
__device__ inline int page_of(const Params& p, const Work& work, int key) {
  const int32_t* entry = p.kv_indices + (work.first_page + p.page_size.quotient(key));
  return key < work.key_end ? __ldg(entry) : 0;
}

__device__ inline Source cache_row(const Params& p, const Work& work, int key, int page, bool& bad) {
  const bool wanted = key < work.key_end, present = wanted && uint32_t(page) < uint32_t(p.pages);
  bad |= wanted && !present;
  const int safe_page = present ? page : 0;
  return {p.by_page(p.latent, safe_page, key), p.by_page(p.rope, safe_page, key), present};
}

// Brings this many bytes into L2, from compute capability 9.0 on.
__device__ inline void prefetch_bytes(const void* address, int bytes) {
  if (bytes > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

// Whether this thread, of kThreads, finds a fault past the keys that the work reads. Any spoils the whole request.
template <int kThreads, int kAtOnce = 8>
__device__ bool finds_later_fault(const Params& p, const Work& work, int thread) {
  const int end = work.checked_end > work.key_end ? p.page_size.quotient(work.checked_end - 1) + 1 : 0;
  uint32_t largest = 0;
  const int first = p.page_size.quotient(work.key_end) + thread;
#pragma unroll kAtOnce
  for (int index = first; index < end; index += kThreads) {
    largest = max(largest, uint32_t(__ldg(p.kv_indices + work.first_page + index)));
  }
  return work.checked_end < 0 || (first < end && largest >= uint32_t(p.pages));
}

}  // namespace attention::mla
