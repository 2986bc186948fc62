// Which heads are left to the exact kernel, which reads this too: see `TileList` in cute_kernels/ragged/tile_list.py.
#pragma once

#include <cstdint>

#include "launcher/named_fields.h"

namespace attention::sage {

struct Verdicts {
  // The summary is 0 while the exact kernel has nothing to do. Each flag that the screen raises adds kScreened.
  // The screen alone sets kSuspect, if some head has a row of V near zero and so may well fail by its output.
  static constexpr uint32_t kSomething = 1, kSuspect = 2, kScreened = 4, kEverything = 1u << 31;

  uint32_t* words;  // the summary, then the flags; null without a guard
  int64_t count;    // of flags
  NAMED_FIELDS(words, count)

  // These two are settled once the screen has run, so a cached summary will do.
  __device__ bool has_suspect() const { return words && words[0] & kSuspect; }
  __device__ bool all_exact() const { return words && words[0] >= kScreened * uint32_t(count); }

  __device__ bool is_exact(int index) const { return words && static_cast<volatile uint32_t*>(words)[1 + index]; }

  __device__ void make_exact(int index) const {
    words[1 + index] = 1;
    atomicOr(words, kSomething);
  }
};

}  // namespace attention::sage
