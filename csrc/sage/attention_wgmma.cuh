// Quantized attention on Hopper, on a persistent grid of one block an SM. Packed sequences and masks need e4m3 V
// and the guard.
//
// Warps
//   Warp 0 is the producer: it picks tiles, brings their Q into L2, and loads K and V by TMA, with K's scales.
//   Warpgroups 1 and up are consumers of 64 query rows each. A step is S = Q·Kᵀ, the softmax, and O += P·V, in turn,
//   so that P can reuse S's registers. One consumer's softmax runs under the others' products. Where there are only
//   two, with e4m3 V, each also issues P·V one step late, under the start of its own softmax.
// Guard
//   Every head's first tile comes before all others, so that a head which fails is flagged before most of its work is
//   dealt. That reads K and V once more, so a dense call does it only if the screen has found a suspect head.
//   The producer passes over flagged heads, and cuts a tile short if its head is flagged on the way.
// Shared memory
//   the bias tile | work slots | barriers | stages of K's scales | stages of the tile's step count |
//   stages of the entry in a mask's list |
//   stages of K then V | Q | the flushed output, if registers cannot hold it
// Barriers: a Pipeline for the work slots, released once read, and one for the stages, released after P·V or unread.
#pragma once

#include <algorithm>

#include "common/hopper_pipeline.cuh"
#include "common/warp_matrix.cuh"
#include "common/wgmma.cuh"
#include "epilogue.cuh"
#include "flushed.cuh"
#include "launcher/native_kernel.h"
#include "query.cuh"

namespace attention::sage {

template <int kHeadDim_, bool kFp8_, int kConsumers_, bool kMasked_>
struct WgmmaAttention {
  static constexpr int kHeadDim = kHeadDim_, kConsumers = kConsumers_, kKeys = 128;
  static constexpr bool kFp8 = kFp8_, kMasked = kMasked_;
  static constexpr int kThreads = 128 * (kConsumers + 1), kRows = 64 * kConsumers;
  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32, kConsumerRegisters = kConsumers == 2 ? 232 : 160;
  // Whether each softmax runs under the last step's P·V. Two consumers alone would leave the tensor cores idle.
  static constexpr bool kOverlaps = kFp8 && kConsumers == 2;
  // O twice, S, P if it overlaps, and some 32 others.
  static constexpr bool kFlushesInRegisters = kHeadDim + kKeys / 2 + kKeys / 8 * kOverlaps + 32 <= kConsumerRegisters;
  // Whether P has registers of its own, so that the next Q·Kᵀ can be issued before P·V ends.
  static constexpr bool kIssuesEarly = !kFp8 && kConsumers == 2;
  // Steps left when the next tile is picked: late balances best, but its Q needs time to reach L2.
  static constexpr int kLookahead = 2;

  static constexpr int kTileBytes = kKeys * kHeadDim, kStageBytes = (kFp8 ? 2 : 3) * kTileBytes;
  static constexpr int kPanelBytes = kKeys * 128;  // 64 channels of float16 V
  static constexpr int kQueryBytes = kRows * kHeadDim;
  static constexpr int kFlushedBytes = kFp8 && !kFlushesInRegisters ? kRows * kHeadDim * 4 : 0;
  static constexpr int kStages = std::min((226 * 1024 - kQueryBytes - kFlushedBytes) / kStageBytes, 8);
  // The bias tile is first because compute-sanitizer ignores its strides of zero, and expects memory after it.
  static constexpr int kBiasAt = 0, kWorkAt = 128, kWorkPipelineAt = kWorkAt + 2 * 32,
                       kPipelineAt = kWorkPipelineAt + Pipeline<2>::kBytes;
  // A stage has a scale for each of the four lanes that share a row.
  static constexpr int kScalesAt = 512, kScaleLanes = 4, kScalesBytes = 4 * kScaleLanes;
  static constexpr int kStepCountsAt = kScalesAt + kStages * kScalesBytes, kEntriesAt = kStepCountsAt + 4 * kStages;
  static constexpr int kStagesAt = 1024, kQueryAt = kStagesAt + kStages * kStageBytes,
                       kFlushedAt = kQueryAt + kQueryBytes;
  static constexpr int kSharedBytes = kFlushedAt + kFlushedBytes;
  static_assert(kSharedBytes <= 227 * 1024);

  using Position = typename Pipeline<kStages>::Position;
  using WorkPosition = Pipeline<2>::Position;

  // No steps ends the kernel.
  struct alignas(16) Work {
    int sequence, head, row, end, steps;
    int first_query, keys, first_step;  // where a packed sequence lies

    __device__ Work agreed() const {
      return {uniform(sequence), uniform(head),        uniform(row),  uniform(end),
              uniform(steps),    uniform(first_query), uniform(keys), uniform(first_step)};
    }
  };

  const AttentionParams& p;
  char* memory;
  uint32_t base;

  __device__ Pipeline<2> work_pipeline() const { return {base + kWorkPipelineAt}; }
  __device__ Pipeline<kStages> pipeline() const { return {base + kPipelineAt}; }
  __device__ uint32_t stage(Position at) const { return base + kStagesAt + at.stage * kStageBytes; }
  __device__ uint32_t tiles(Position at) const {
    return wgmma::locate(base) + kStagesAt / 16 + at.stage * (kStageBytes / 16);
  }
  __device__ Work& slot(WorkPosition at) const { return reinterpret_cast<Work*>(memory + kWorkAt)[at.stage]; }
  __device__ volatile int& step_count(Position at) const {
    return reinterpret_cast<int*>(memory + kStepCountsAt)[at.stage];
  }
  __device__ volatile int& entry(Position at) const { return reinterpret_cast<int*>(memory + kEntriesAt)[at.stage]; }
  __device__ TileList list_of(const Work& work) const {
    return p.mask.lists.of(work.sequence, work.head, work.row / kRows);
  }
  __device__ bool is_guarded() const { return kFp8 && p.guard.verdicts.words; }
  __device__ int kv_head(int head) const { return uint32_t(head) / (uint32_t(p.heads) / uint32_t(p.kv_heads)); }

  // For the rows from `row` up to `end`.
  __device__ int steps(int row, int end, int keys) const {
    return row < end ? ceil_div<uint32_t>(key_limit(p, end - 1, keys), kKeys) : 0;
  }

  __device__ void initialize() const {
    if (threadIdx.x == 0) {
      work_pipeline().initialize(4 * kConsumers);
      pipeline().initialize(4 * kConsumers, 1 + kScaleLanes);
    }
    // 640 in e5m2. The tensor cores square this tile to start each accumulator at kScoreBias, which spares the other
    // units an instruction for each score.
    if (threadIdx.x < 32) reinterpret_cast<uint32_t*>(memory + kBiasAt)[threadIdx.x] = 0x61616161;
    wgmma::see_stores();
    __syncthreads();
  }

  __device__ Work dense_work(int tile_index) const {
    const bool probes = kFp8 && p.guard.verdicts.has_suspect();
    const auto [tile, piece] = p.order.cut(tile_index);
    const auto [batch_head, row_tile] = probes ? p.order.locate_first_rows_first(tile) : p.order.locate(tile);
    const int rows = piece < 0 ? kRows : p.order.pieces < kConsumers ? 128 : 64;
    const int first = row_tile * kRows + max(piece, 0) * rows;
    const int end = min(min(first + rows, (row_tile + 1) * kRows), int(p.queries.length));
    const uint32_t heads = p.heads;
    return {int(batch_head / heads), int(batch_head % heads), first, end, steps(first, end, p.keys.length), 0,
            int(p.keys.length)};
  }

  // Each sequence has a tile index for each head's first tile. Then each slot has one for each head: a sequence's other
  // tiles take them in the dense order, and a few are left over.
  __device__ Work packed_work(int tile_index) const {
    const uint32_t heads = p.heads, kv_heads = p.kv_heads;
    const int slot = tile_index / heads - int(p.queries.count);
    const Sequence queries = slot < 0 ? p.queries[tile_index / heads] : p.queries.locate(slot, kRows).sequence;
    const Sequence keys = p.keys[queries.index];
    const uint32_t row_tiles = ceil_div(queries.length, kRows);
    const uint32_t own = tile_index % heads + (slot < 0 ? 0 : 1 + slot - p.queries.first_slot(queries, kRows)) * heads;
    if (own >= row_tiles * heads) return {};
    const uint32_t cached_heads = min(max(uint32_t(p.cached_keys) / max(keys.length, 1), 1u), kv_heads);
    const TileOrder order{nullptr, row_tiles, row_tiles * heads, cached_heads * (heads / kv_heads)};
    const auto [head, row_tile] = order.locate_first_rows_first(own);
    const int first = row_tile * kRows, end = min(first + kRows, queries.length);
    return {queries.index,
            head,
            first,
            end,
            steps(first, end, keys.length),
            queries.first,
            keys.length,
            p.keys.stored_slot(keys, kKeys)};
  }

  __device__ int draw(uint32_t done) const { return uniform(threadIdx.x == 0 ? p.order.next_tile_index(done) : 0); }

  // The first work from `tile_index` on that is not left to the exact kernel. With a guard, tiles come from a counter.
  __device__ Work find(int tile_index, uint32_t done) const {
#pragma unroll 1
    for (; tile_index < p.order.tile_count(); tile_index = draw(done)) {
      Work work = !kFp8 || kMasked || !p.queries.offsets ? dense_work(tile_index) : packed_work(tile_index).agreed();
      if (kMasked) work.steps = uniform(list_of(work).count());
      if (!is_guarded()) {
        // No steps would end the kernel.
        work.steps = max(work.steps, 1);
        return work;
      }
      if (work.steps > 0 && !uniform(p.guard.verdicts.is_exact(verdict_of(p, work.sequence, work.head)))) return work;
    }
    return {};
  }

  __device__ Work announce(int tile_index, uint32_t done) const {
    const Work work = find(tile_index, done);
    if (work.steps > 0) {
      const int bytes = p.q_columns * (p.q_dtype == Dtype::kInt8 ? 1 : 2);
#pragma unroll 1
      for (int row = work.row + threadIdx.x; row < work.end; row += 32) {
        const char* q = p.q.at(work.sequence, work.first_query + row, work.head);
        asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%1];" ::"l"(q), "l"(q + bytes - 1));
      }
      __syncwarp();
    }
    const WorkPosition place{done % 2, done / 2 % 2};
    work_pipeline().wait_empty(place);
    if (elected()) {
      slot(place) = work;
      work_pipeline().publish(place);
    }
    return work;
  }

  __device__ void produce(const CUtensorMap& k_map, const CUtensorMap& v_map) const {
    uint32_t done = 0;
    Position use;
    for (Work next = announce(uniform(p.guard.verdicts.all_exact()) ? p.order.tile_count() : blockIdx.x, 0);
         next.steps > 0;) {
      const int sequence = p.keys.offsets ? 0 : next.sequence, head = kv_head(next.head);
      const int first = next.first_step, verdict = is_guarded() ? verdict_of(p, next.sequence, next.head) : 0;
      const TileList list = list_of(next);
      int end = first + next.steps, announce_at = max(end - kLookahead, first);
#pragma unroll 1
      for (int step = first; step < end; ++step, use = use.following()) {
        // Consumers read the step count only after a flush, so only the step that follows one can become the last.
        const bool follows_flush = step > first && ((step - first) * kKeys & (int(p.flush_keys) - 1)) == 0;
        const bool flagged =
            is_guarded() && follows_flush && step < announce_at && uniform(p.guard.verdicts.is_exact(verdict));
        if (flagged) announce_at = step, end = step + 1;
        const int listed = kMasked ? list.entry(step) : 0, tile = kMasked ? listed >> 1 : step;
        pipeline().wait_empty(use);
        if (threadIdx.x < kScaleLanes) {
          const char* source = p.k_scale.at(sequence, p.per_thread ? kScaleLanes * tile + threadIdx.x : tile, head);
          copy_word_async(base + kScalesAt + use.stage * kScalesBytes + 4 * threadIdx.x, source);
          pipeline().publish_copies(use);
        }
        if (elected()) {
          if (kFp8) step_count(use) = end - first;
          if (kMasked) entry(use) = listed;
          pipeline().expect(use, kStageBytes);
          load_box(stage(use), k_map, sequence, tile * kKeys, head, 0, pipeline().full(use));
          const uint32_t v = stage(use) + kTileBytes;
          if (kFp8) load_box(v, v_map, sequence, 0, head, tile * kKeys, pipeline().full(use));
#pragma unroll
          for (int panel = 0; !kFp8 && panel < kHeadDim / 64; ++panel) {
            load_box(v + panel * kPanelBytes, v_map, sequence, tile * kKeys, head, 128 * panel, pipeline().full(use));
          }
        }
        if (step == announce_at) {
          ++done;
          next = announce(draw(done), done);
        }
      }
    }
  }

  __device__ void share(const Query<kHeadDim>& q, int warp) const {
#pragma unroll
    for (int word = 0; word < kHeadDim / 8; ++word) {
      const int row = threadIdx.x % 32 / 4 + word % 2 * 8, chunk = word / 2 ^ (kHeadDim == 128 ? row % 8 : row / 2 % 4);
      reinterpret_cast<uint32_t*>(memory + kQueryAt + (16 * warp + row) * kHeadDim + 16 * chunk)[Rows::quad_lane()] =
          q.words[word];
    }
    wgmma::see_stores();
    asm volatile("bar.sync %0, 128;" ::"r"(1 + warp / 4) : "memory");
  }

  __device__ void gemm_qk(uint32_t (&scores)[kKeys / 2], int warp, uint32_t tiles) const {
    const uint32_t q = wgmma::locate(base) + warp / 4 * (64 * kHeadDim / 16);
    wgmma::fence();
    wgmma::square_e5m2(scores, wgmma::describe_repeated(base + kBiasAt));
#pragma unroll
    for (int i = 0; i < kHeadDim / 32; ++i) {
      wgmma::add_int8(scores, wgmma::describe(q, kQueryAt + 32 * i, kHeadDim),
                      wgmma::describe(tiles, 32 * i, kHeadDim));
    }
    wgmma::commit();
  }

  __device__ void gemm_pv(float (&output)[kHeadDim / 2], const uint32_t* weights, uint32_t tiles, bool add) const {
    wgmma::fence();
#pragma unroll
    for (int i = 0; i < kKeys / (kFp8 ? 32 : 16); ++i) {
      if constexpr (kFp8) {
        wgmma::e4m3(output, weights + 4 * i, wgmma::describe(tiles, kTileBytes + 32 * i, kKeys), add || i > 0);
      } else {
        const uint64_t v = wgmma::describe(tiles, kTileBytes + 16 * 128 * i, 128, kPanelBytes);
        wgmma::transposed<Dtype::kFloat16>(output, weights + 4 * i, v, add || i > 0);
      }
    }
    wgmma::commit();
  }

  __device__ auto new_flushed(int warp) const {
    if constexpr (kFlushesInRegisters) {
      return FlushedInRegisters<kHeadDim / 2>{};
    } else {
      uint32_t own = base + kFlushedAt + 16 * (warp * 4 * kHeadDim + threadIdx.x % 32);
      // Or it would be worked out again in each step.
      asm volatile("" : "+r"(own));
      return FlushedInShared<kHeadDim / 2>{static_cast<float4*>(__cvta_shared_to_generic(own))};
    }
  }

  // Stages that only other consumers' rows see.
  __device__ void skip(int step, int steps, Position& position) const {
#pragma unroll 1
    for (; step < steps; ++step, position = position.following()) {
      pipeline().wait_full(position);
      if (kFp8) steps = uniform(step_count(position));
      pipeline().release(position);
    }
  }

  // A warp's state while it takes the steps of a tile.
  struct Band {
    const Rows rows;
    const int warp, keys, unmasked_steps;
    uint32_t own_scales;
    int steps, own_steps;  // the block's, and this warpgroup's
    float (&output)[kHeadDim / 2];
    Query<kHeadDim>& q;
    Softmax<kFp8, kMasked> softmax;
  };
  using Weights = uint32_t[kKeys / (kFp8 ? 8 : 4)];

  // Q·Kᵀ has been issued, and `wait` waits for it. `scaled` is scaled wherever a row gets a new reference.
  template <int kEarly = 0, typename Wait, int kCount, typename WaitForPv = NoWait>
  __device__ void softmax_step(Band& band, int step, Position position, float k_scale, uint32_t (&bits)[kKeys / 2],
                               Wait wait, float (&scaled)[kCount], Weights& weights, WaitForPv wait_for_pv = {}) const {
    const int listed = kMasked ? uniform(entry(position)) : 0, tile = kMasked ? listed >> 1 : step;
    auto line = band.softmax.line(band.q.scale, k_scale);
    wait();
    wgmma::pin(bits);

    float scores[kKeys / 2];
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores[i] = __uint_as_float(bits[i]);
    const auto limit = [&](int half) { return key_limit(p, band.rows.row(half), band.keys) - tile * kKeys; };
    const auto mask_bits = bits_of<kMasked, kKeys>(p, band.rows, listed & 1, tile * kKeys);
    band.softmax.settle(p, scores, line, listed & 1 || tile >= band.unmasked_steps, limit, mask_bits, scaled);
    band.softmax.template softmax_step<kEarly>(scores, line, weights, wait_for_pv);
    wgmma::pin(weights);
    wgmma::pin(band.softmax.row_sum);
  }

  __device__ float k_scale(const Band& band, Position at) const {
    return load_shared(band.own_scales + at.stage * kScalesBytes);
  }

  // Before the step at `position`, which follows `key` keys.
  template <typename Flushed>
  __device__ void flush(Band& band, Flushed& flushed, int key, Position position) const {
    flushed.take(band.output, band.softmax.shift, key == int(p.flush_keys));
    band.steps = uniform(step_count(position)), band.own_steps = min(band.own_steps, band.steps);
  }

  template <typename Flushed>
  __device__ void take_steps_in_turn(Band& band, Flushed& flushed, Position& position) const {
    const int flush_keys = p.flush_keys;
    Position used;
    const auto end_step = [&](bool exists) {
      wgmma::wait<0>();
      wgmma::pin(band.output);
      if (exists) pipeline().release(used);
    };
    __builtin_assume(band.own_steps > 0);
#pragma unroll 1
    for (int step = 0; step < band.own_steps; ++step) {
      const int key = step * kKeys;
      uint32_t bits[kKeys / 2];
      Weights weights;
      const float scale = k_scale(band, position);
      gemm_qk(bits, band.warp, tiles(position));
      const auto wait = [&] { kIssuesEarly ? end_step(step > 0) : wgmma::wait<0>(); };
      softmax_step(band, step, position, scale, bits, wait, band.output, weights);
      wgmma::pin(band.output);

      gemm_pv(band.output, weights, tiles(position), (kFp8 ? key & (flush_keys - 1) : key) != 0);
      used = position;
      position = used.following();
      if (step + 1 < band.own_steps) pipeline().wait_full(position);
      if (!kIssuesEarly) end_step(true);
      // Here the scores' registers are free, and no branch parts the row sums from the exponentials that hide them.
      if (kFp8 && ((key + kKeys) & (flush_keys - 1)) == 0 && step + 1 < band.own_steps) {
        flush(band, flushed, key + kKeys, position);
      }
    }
    if (kIssuesEarly) end_step(true);
  }

  template <typename Flushed>
  __device__ void take_steps_overlapped(Band& band, Flushed& flushed, Position& position) const {
    const int flush_keys = p.flush_keys;
    uint32_t bits[kKeys / 2];
    Weights weights;
    Position used = position;
    const auto adds = [&](int step) { return (step * kKeys & (flush_keys - 1)) != 0; };
    const auto end_pv = [&] {
      wgmma::wait<0>();
      wgmma::pin(band.output);
      pipeline().release(used);
    };
    float unused[4] = {};
    const float first_scale = k_scale(band, used);
    gemm_qk(bits, band.warp, tiles(used));
    softmax_step(band, 0, used, first_scale, bits, [] { wgmma::wait<0>(); }, unused, weights);
    position = used.following();
#pragma unroll 1
    for (int step = 1; step < band.own_steps; ++step) {
      pipeline().wait_full(position);
      const float scale = k_scale(band, position);
      gemm_qk(bits, band.warp, tiles(position));
      gemm_pv(band.output, weights, tiles(used), adds(step - 1));
      // The output is in use, so this takes its rows' factors for now.
      float decay[] = {1.0f, 1.0f, 1.0f, 1.0f};
      softmax_step<kKeys / 4>(band, step, position, scale, bits, [] { wgmma::wait<1>(); }, decay, weights, end_pv);
      if (__builtin_expect(__any_sync(kWholeWarp, decay[0] != 1.0f || decay[2] != 1.0f), 0)) {
#pragma unroll
        for (int i = 0; i < kHeadDim / 2; ++i) band.output[i] *= decay[i & 2];
      }
      if (!adds(step)) flush(band, flushed, step * kKeys, position);
      wgmma::pin(band.output);
      used = position;
      position = used.following();
    }
    gemm_pv(band.output, weights, tiles(used), adds(band.own_steps - 1));
    end_pv();
  }

  __device__ void attend(const Work& work, int warp, int own_steps, Position& position) const {
    const Rows rows{{work.sequence, work.first_query, work.end}, work.head, kv_head(work.head), work.row + 16 * warp};
    const int unmasked_steps = uint32_t(key_limit(p, rows.first, work.keys)) / kKeys;
    uint32_t own_scales = base + kScalesAt + 4 * Rows::quad_lane();
    // Or it would be worked out again in each step.
    asm volatile("" : "+r"(own_scales));
    Query<kHeadDim> q;
    float output[kHeadDim / 2];
    Band band{rows, warp, work.keys, unmasked_steps, own_scales, work.steps, own_steps, output, q};
    const QueryWatch watch(p, rows);
    q.load(p, rows);
    watch.judge(p, rows, q);
    share(q, warp);
    prefetch_channels<kHeadDim>(p, rows);

    auto flushed = new_flushed(warp);
    pipeline().wait_full(position);
    if constexpr (kOverlaps) {
      take_steps_overlapped(band, flushed, position);
    } else {
      take_steps_in_turn(band, flushed, position);
    }
    skip(band.own_steps, band.steps, position);
    if (kFp8 && band.own_steps * kKeys > int(p.flush_keys)) flushed.add_to(band.output, band.softmax.shift);
    finish(p, rows, band.softmax, band.output);
  }

  __device__ void consume(int warp) const {
    Position position;
    for (WorkPosition place;; place = place.following()) {
      work_pipeline().wait_full(place);
      const Work work = Work(slot(place)).agreed();
      work_pipeline().release(place);
      if (work.steps == 0) return;
      const int row = work.row + warp / 4 * 64, own_steps = steps(row, min(row + 64, work.end), work.keys);
      own_steps > 0 ? attend(work, warp, kMasked ? work.steps : own_steps, position) : skip(0, work.steps, position);
    }
  }
};

struct WgmmaParams {
  CUtensorMap k_map, v_map;
  AttentionParams attention;
};

template <typename Kernel>
__global__ __launch_bounds__(Kernel::kThreads, 1) void sage_attention_wgmma(const __grid_constant__ WgmmaParams p) {
  extern __shared__ __align__(1024) char aligned_memory[];
  const uint32_t base = uniform(shared_address(aligned_memory));
  const Kernel kernel{p.attention, static_cast<char*>(__cvta_shared_to_generic(base)), base};
  kernel.initialize();
  pdl_wait_and_trigger();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Kernel::kProducerRegisters));
    if (warp == 0) kernel.produce(p.k_map, p.v_map);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Kernel::kConsumerRegisters));
    kernel.consume(warp - 4);
  }
}

template <typename Kernel>
cudaError_t launch_wgmma(const AttentionParams& p, cudaStream_t stream) {
  constexpr int kHeadDim = Kernel::kHeadDim, kKeys = Kernel::kKeys;
  WgmmaParams params{.attention = p};
  static_assert(kKeys == kQuantizedRows);
  const int64_t sequences = p.keys.offsets ? 1 : p.keys.count;
  const int64_t keys = p.keys.offsets ? int64_t(p.keys.slots(kKeys)) * kKeys : p.keys.length;
  if (map_bytes(&params.k_map, p.k, sequences, keys, p.kv_heads, kHeadDim, kKeys, kHeadDim) ||
      (Kernel::kFp8
           ? map_bytes(&params.v_map, p.v, sequences, kHeadDim, p.kv_heads, ceil_div(keys, 16) * 16, kHeadDim, kKeys)
           : map_bytes(&params.v_map, p.v, sequences, keys, p.kv_heads, 2 * kHeadDim, kKeys, 128))) {
    return cudaErrorInvalidValue;
  }
  return start(sage_attention_wgmma<Kernel>, p.order.blocks, Kernel::kThreads, Kernel::kSharedBytes, early(stream),
               params);
}

template <int kHeadDim, bool kFp8, int kConsumers, bool kMasked = false>
using WgmmaInstance = NativeKernel<AttentionParams, launch_wgmma<WgmmaAttention<kHeadDim, kFp8, kConsumers, kMasked>>>;

}  // namespace attention::sage
