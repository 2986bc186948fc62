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

// The two FP8 rows of which a thread has a quarter of each panel. Its 16 bytes land where the first half of their
// values belongs, so it widens them in place and waits for no other thread.
template <typename I>
struct ThreadRows {
  static constexpr int kPasses = 2, kRowsAtOnce = kRows / kPasses, kFp8Panels = fp8_columns(I::kFormat) / 64;
  Fp8Row rows[kPasses];
  uint32_t scales[kPasses];  // of this lane's group of channels

  __device__ static int lane() { return threadIdx.x % 4; }
  __device__ static int own_row(int pass) { return threadIdx.x / 4 + pass * kRowsAtOnce; }

  __device__ static uint32_t locate(const char* part, int panel, int pass, int chunk) {
    return shared_address(part) + own_row(0) * 128 + 16 * (chunk ^ own_row(0) % 8) + pass * kRowsAtOnce * 128 +
           panel * kPanelBytes;
  }

  __device__ void find(const Params& p, const Work& work, int key, const int (&pages)[kPasses], bool& bad) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const Fp8Row& row = rows[pass] = Fp8Row::of(p, I::kFormat, work, key + own_row(pass), pages[pass], bad);
      scales[pass] = row.scale_word(p, I::kFormat, lane());
    }
    // The conversion leaves no time to wait for memory.
    const Fp8Row row = lane() ? rows[1] : rows[0];
    if (lane() < kPasses && row.present) row.prefetch(p, I::kFormat);
  }

  // Copies the latent's panels from `first` up to `end`.
  __device__ void copy(const char* part, int first, int end, bool wanted) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const char* source = rows[pass].latent + 16 * lane();
#pragma unroll
      for (int panel = first; panel < min(end, kFp8Panels); ++panel)
        copy_async(locate(part, panel - first, pass, 2 * lane()), source + 64 * panel, wanted && rows[pass].present);
    }
    if (end > kFp8Panels) copy_tail(part, kFp8Panels - first, 64);
  }

  __device__ void copy_tail(const char* part, int panel, int columns) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const Fp8Row& row = rows[pass];
      if constexpr (I::kFormat == Format::kE4m3) {
        copy_async(locate(part, panel, pass, 2 * lane()), row.tail + 16 * lane(), row.present && 16 * lane() < columns);
      } else {
        // Neighbouring rows take different halves, and so meet different banks.
        for (int chunk : {int(threadIdx.x % 8), int(threadIdx.x % 8 ^ 4)})
          copy_async(locate(part, panel, pass, chunk), row.tail + 16 * chunk, row.present);
      }
    }
  }

  __device__ void widen(const char* part, int first, int end) const {
#pragma unroll
    for (int panel = first; panel < min(end, kFp8Panels); ++panel) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const uint32_t word =
            I::kFormat == Format::kE4m3 ? scales[pass] : __shfl_sync(kWholeWarp, scales[pass], panel / 2, 4);
        widen_panel(part, panel - first, pass, scale_in(I::kFormat, word, panel % 2));
      }
    }
  }

  __device__ static void widen_panel(const char* part, int panel, int pass, float scale) {
    widen_in_place<I::kDtype>(locate(part, panel, pass, 2 * lane()), locate(part, panel, pass, 2 * lane() + 1), scale);
  }
};

}  // namespace attention::mla
