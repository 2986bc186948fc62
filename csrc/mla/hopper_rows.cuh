// How the Hopper kernel's producer copies the rows of a tile into its panels.
#pragma once

#include <utility>

#include "common/wgmma.cuh"
#include "fp8_rows.cuh"
#include "hopper_memory.cuh"

namespace attention::mla {

// The 16-bit rows that one warp copies: four in each pass, with eight lanes each. Lane l finds the address of the
// warp's row l % 16: of its latent columns if l < 16, else of its rope. The lanes that copy a row ask it for that.
struct WarpRows {
  static constexpr int kPasses = 4, kRowsAtOnce = kRows / kPasses;
  uint64_t own;
  uint32_t present;  // bit 4 * pass is for the row that this lane copies

  __device__ static int own_row() {
    return threadIdx.x % 16 / 4 * kRowsAtOnce + threadIdx.x / 32 * 4 + threadIdx.x % 4;
  }

  __device__ static WarpRows of(const Source& row) {
    return {reinterpret_cast<uint64_t>(threadIdx.x & 16 ? row.rope : row.latent),
            __ballot_sync(kWholeWarp, row.present) >> threadIdx.x % 32 / 8};
  }

  // Copies kCount panels from kFirst on, of the latent columns or of the rope.
  template <int kFirst, int kCount>
  __device__ void copy(const char* panels, bool rope, int rows, bool wanted) const {
    const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    const uint32_t target = shared_address(panels) + row * 128 + 16 * (chunk ^ row % 8);
    const char* sources[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      sources[pass] =
          reinterpret_cast<const char*>(__shfl_sync(kWholeWarp, own, 16 * rope + 4 * pass + row % 4)) + 16 * chunk;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass * kRowsAtOnce >= rows) break;
      [&]<int... kPanel>(std::integer_sequence<int, kPanel...>) {
        (copy_async<128 * (kFirst + kPanel)>(target + pass * kRowsAtOnce * 128 + kPanel * kPanelBytes, sources[pass],
                                             wanted && present >> 4 * pass & 1),
         ...);
      }(std::make_integer_sequence<int, kCount>());
    }
  }
};

// Four lanes have two FP8 rows, or one in a pair of blocks. Each finds one of them, with its share of the scales, and
// later widens a quarter of all. The bytes of two panels land in the first of them, and a warp copies the rows that it
// widens, so it waits for no other.
template <typename I>
struct ThreadRows {
  static constexpr int kPasses = I::kPaired ? 1 : 2, kRowsAtOnce = kRows / 2, kFp8Panels = fp8_columns(I::kFormat) / 64;
  Fp8Row own;
  int page;  // of the step after its own
  uint32_t scales[kPasses];

  __device__ static int lane() { return threadIdx.x % 4; }
  __device__ static int own_row(int pass) { return threadIdx.x / 4 + (pass + I::rank()) * kRowsAtOnce; }

  __device__ static uint32_t row_at(const char* part, int panel, int row) {
    return shared_address(part) + panel * kPanelBytes + row * 128;
  }

  __device__ void read_page(const Params& p, const Work& work, int key) {
    page = page_of(p, work, key + own_row(lane() % kPasses));
  }

  __device__ void find(const Params& p, const Work& work, int key, bool& bad) {
    own = Fp8Row::of(p, I::kFormat, work, key + own_row(lane() % kPasses), page, bad);
    for (int i = 0; i < kPasses; ++i) scales[i] = own.scale_word(p, I::kFormat, (lane() & -kPasses) + i);
    if (own.present) own.prefetch<4 / kPasses>(p, I::kFormat, lane() / kPasses);
    read_page(p, work, key + kStepKeys);
  }

  // Copies the latent's panels from `first` up to `end`, and into the next the rope's if that is asked for.
  __device__ void copy(const char* part, int first, int end, bool wanted, bool with_rope, int rope_columns) const {
    const int chunk = threadIdx.x % 8;
    const uint32_t found = __ballot_sync(kWholeWarp, wanted && own.present);
#pragma unroll
    for (int turn = 0; turn < 2 * kPasses; ++turn) {
      // cp.async is slow unless eight lanes move 128 bytes that lie together on both sides.
      const int row = threadIdx.x / 32 * 8 + threadIdx.x % 32 / 8 + turn % 2 * 4 + (turn / 2 + I::rank()) * kRowsAtOnce,
                finder = row % 8 * 4 + turn / 2;
      const auto ask = [&](const char* address) {
        return reinterpret_cast<const char*>(__shfl_sync(kWholeWarp, reinterpret_cast<uint64_t>(address), finder)) +
               16 * chunk;
      };
      const bool present = found >> finder & 1;
      const char* source = ask(own.latent);
      const uint32_t raw = row_at(part, 0, row) + 16 * (chunk ^ row % 2 * 4),
                     wide = row_at(part, 0, row) + 16 * (chunk ^ row % 8);
#pragma unroll
      for (int panel = first; panel < end; panel += 2) {
        if (panel + 1 < kFp8Panels || chunk < 4)
          copy_async(raw + (panel - first) * kPanelBytes, source + 64 * panel, present);
      }
      if (end > kFp8Panels) copy_async(wide + (kFp8Panels - first) * kPanelBytes, source + 64 * kFp8Panels, present);
      if (with_rope && I::kFormat == Format::kRecords576)
        copy_async(wide + (end - first) * kPanelBytes, source + kLatent + 16, present);
      if (with_rope && I::kFormat == Format::kE4m3) {
        source = ask(own.tail);
        if (chunk < 4) copy_async(raw + (end - first) * kPanelBytes, source, present && 16 * chunk < rope_columns);
      }
    }
  }
};

// Widens what a warp's `ThreadRows` have copied. It goes from the last panel to the first, so no byte is overwritten
// unread.
template <typename I>
struct Widening {
  using Rows = ThreadRows<I>;
  static constexpr int kPasses = Rows::kPasses;
  uint32_t scales[2];

  __device__ explicit Widening(const uint32_t (&words)[kPasses]) : scales{words[0], words[kPasses - 1]} {}

  // The latent's panels from kFirst up to kEnd. A turn is one panel of one row.
  template <int kFirst, int kEnd>
  __device__ void run(const char* part) const {
    constexpr int kTurns = kPasses * ((kEnd < Rows::kFp8Panels ? kEnd : Rows::kFp8Panels) - kFirst);
    const auto word = [&](int turn) {
      const int group = (kFirst + turn / kPasses) / 2;
      const uint32_t own = group % 2 ? scales[1] : scales[0];
      return I::kFormat == Format::kE4m3 ? own : __shfl_sync(kWholeWarp, own, (group & -kPasses) + turn % kPasses, 4);
    };
    __syncwarp();
    if (!has_small_scales()) {
#pragma unroll 1
      for (int turn = kTurns - 1; turn >= 0; --turn)
        run_exactly(part, turn, scale_in(I::kFormat, word(turn), turn / kPasses % 2));
      return;
    }
    uint4 next = load(part, kTurns - 1);
    uint32_t next_word = word(kTurns - 1);
#pragma unroll
    for (int turn = kTurns - 1; turn >= 0; --turn) {
      const uint4 stored = next;
      const float scale = scale_in(I::kFormat, next_word, turn / kPasses % 2);
      if (turn > 0) next = load(part, turn - 1), next_word = word(turn - 1);
      __syncwarp();
      widen_quickly<I::kDtype, I::kFormat>(stored, target(part, turn, 0), target(part, turn, 1), scale);
    }
  }

  __device__ static void run_on_rope(const Params& p, const char* part) {
    for (int pass = 0; pass < kPasses; ++pass) run_exactly(part, kPasses * kLeftPanels + pass, descale(p.rope_descale));
  }

 private:
  __device__ static uint4 load(const char* part, int turn) {
    const int chunk = (turn / kPasses % 2 ^ Rows::own_row(0) % 2) * 4 + Rows::lane();
    return load_chunk(Rows::row_at(part, turn / kPasses / 2 * 2, Rows::own_row(turn % kPasses)) + 16 * chunk);
  }

  __device__ static uint32_t target(const char* part, int turn, int half) {
    return Rows::row_at(part, turn / kPasses, Rows::own_row(turn % kPasses)) +
           16 * ((2 * Rows::lane() + half) ^ Rows::own_row(0) % 8);
  }

  __device__ static void run_exactly(const char* part, int turn, float scale) {
    const uint4 stored = load(part, turn);
    __syncwarp();
    widen_exactly<I::kDtype>(stored, target(part, turn, 0), target(part, turn, 1), scale);
  }

  __device__ bool has_small_scales() const {
    bool small = true;
    for (int i = 0; i < 2 * kPasses && I::kDtype == Dtype::kBfloat16; ++i) {
      // The last byte of a record's scales is spare.
      const bool spare = I::kFormat == Format::kRecords512 && i == 2 * kPasses - 1 && Rows::lane() >= 4 - kPasses;
      small &= spare || fabsf(scale_in(I::kFormat, scales[i / 2], i % 2)) < kMaxQuickScale;
    }
    return __all_sync(kWholeWarp, small);
  }
};

}  // namespace attention::mla
