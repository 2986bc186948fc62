// How a block of the few-token kernel finds its work, without a schedule: each thread reads one request.
#pragma once

#include "requests.cuh"

namespace attention::mla {

constexpr int kTokenThreads = 512, kTokenWarps = kTokenThreads / 32;
// The keys of a split come in multiples of this.
constexpr int kShareKeys = 32;

struct Request {
  int first_token, tokens, first_page;
  int keys;  // -1 if its offsets are bad

  __device__ static Request read(const Params& p, int index) {
    if (index >= p.requests) return {};
    const int begin = p.qo_indptr ? __ldg(p.qo_indptr + index) : index * int(p.request_tokens);
    const int end = p.qo_indptr ? __ldg(p.qo_indptr + index + 1) : begin + int(p.request_tokens);
    const Pages pages = Pages::of(p, index);
    const int tokens = p.tokens, first = min(max(begin, 0), tokens);
    return {first, min(max(end, first), tokens) - first, pages.first, pages.keys};
  }

  __device__ bool owns(int token) const { return uint32_t(token - first_token) < uint32_t(tokens); }

  // All the keys of a token, for the heads from `head` on.
  __device__ Work work(const Params& p, int token, int head) const {
    const int heads = p.heads.value, unseen = p.causal ? first_token + tokens - 1 - token : 0;
    return {.first_row = token * heads + head,
            .rows = min(heads - head, kTokenRows),
            .key_end = tokens > 0 ? max(keys - unseen, 0) : 0,
            .checked_end = keys,
            .first_page = first_page,
            .part = -1};
  }
};

struct TokenFinder {
  Work work_items[kTokenThreads];
  uint32_t sums[2][kTokenWarps];
  int finder;  // Bad offsets may make several threads find a work, and theirs must not mix.

  // A block for each token and 16 heads, the last and longest first.
  __device__ Work whole(const Params& p, const Request& own) {
    const int token = gridDim.x - 1 - blockIdx.x, head = blockIdx.y * kTokenRows;
    const Work* found = elect(own.owns(token), [&] { return own.work(p, token, head); });
    return found ? *found : Request{}.work(p, token, head);
  }

  // A block for each split of a token's keys. There are at most 16 heads, and twice as many blocks as tokens.
  __device__ Work split(const Params& p, const Request& own) {
    const uint32_t blocks = gridDim.x, units = ceil_div<uint32_t>(max(own.keys, 0), kShareKeys);
    const uint32_t share = max(ceil_div(running_sum(units * own.tokens, sums[0]).total, blocks - p.tokens), 2);
    const uint32_t parts = max(ceil_div(units, share), 1), first = running_sum(parts * own.tokens, sums[1]).before;
    list_for_combining(p, own, first, parts);

    const uint32_t place = blockIdx.x - first;
    const Work* found = elect(blockIdx.x >= first && place < uint64_t(parts) * own.tokens, [&] {
      const int token = place / parts, part = place - token * parts, keys = ceil_div(units, parts) * kShareKeys;
      Work work = own.work(p, own.first_token + token, 0);
      work.part = blockIdx.x * p.part_rows;
      work.key_begin = part * keys;
      if (part + 1 < parts) work.checked_end = work.key_end = min(work.key_end, work.key_begin + keys);
      return work;
    });
    return found ? *found : Work{};
  }

 private:
  struct Sums {
    uint32_t before, total;
  };

  __device__ static Sums running_sum(uint32_t own, uint32_t (&of_warps)[kTokenWarps]) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const uint32_t sum = warp_running_sum(own);
    if (lane == 31) of_warps[warp] = sum;
    __syncthreads();
    const uint32_t other = lane < kTokenWarps ? of_warps[lane] : 0;
    return {sum - own + __reduce_add_sync(kWholeWarp, lane < warp ? other : 0), __reduce_add_sync(kWholeWarp, other)};
  }

  // Block b lists token b. One that no request owns has no parts.
  __device__ static void list_for_combining(const Params& p, const Request& own, uint32_t first, uint32_t parts) {
    const int token = blockIdx.x, heads = p.heads.value;
    if (token >= p.tokens) return;
    if (token == 0 && threadIdx.x == 0) p.counts->splits = p.tokens;
    if (threadIdx.x == 0) p.splits[token] = {token * heads, heads, 0, 0};
    __syncthreads();
    first += (token - own.first_token) * parts;
    // Bad offsets may make more parts than there are blocks, or give a token several owners.
    const bool fits = first < gridDim.x && parts <= gridDim.x - first;
    auto* fields = reinterpret_cast<unsigned long long*>(&p.splits[token].first_part);
    if (own.owns(token) && fits) atomicExch(fields, first | uint64_t(parts) << 32);
  }

  // Null if no thread has found it.
  template <typename Make>
  __device__ const Work* elect(bool found, Make make) {
    if (found) work_items[threadIdx.x] = make(), finder = threadIdx.x;
    return __syncthreads_or(found) ? work_items + finder : nullptr;
  }
};

}  // namespace attention::mla
