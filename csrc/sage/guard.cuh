// The guard's two tests of a warp's 16 rows. `sage/guard.py` explains them, and has the same arithmetic.
#pragma once

#include "query.cuh"
#include "softmax.cuh"

namespace attention::sage {

// Whether the rows' mean is at most 0, and no NaN. `share` gives this lane's part of a row's value.
template <typename Share>
__device__ bool stays_below_zero(const Rows& rows, Share share) {
  const auto own = [&](int half) { return rows.row(half) < rows.sequence.length ? share(half) : 0.0f; };
  return across_lanes<1, 32>(own(0) + own(1), Sum()) <= 0.0f;
}

template <int kHeadDim>
__device__ bool scores_are_precise(const KeyLimits& keys, const Rows& rows, const Query<kHeadDim>& q) {
  return stays_below_zero(rows, [&](int half) {
    int squares = 0;
#pragma unroll
    for (int i = half; i < kHeadDim / 8; i += 2) squares = add_squares(q.words[i], squares);
    const float from_q = q.scale[half] * keys.norm, from_k = q.scale[half] * keys.step;
    return 0.25f * (from_q * from_q - 1.0f) + from_k * from_k * squares;
  });
}

// Made before Q is loaded, so that the two loads overlap.
struct QueryWatch {
  KeyLimits keys{};

  __device__ QueryWatch(const AttentionParams& p, const Rows& rows) {
    if (p.guard.verdicts.words) keys = p.guard.limits[rows.verdict(p)].keys;
  }

  template <int kHeadDim>
  __device__ void judge(const AttentionParams& p, const Rows& rows, const Query<kHeadDim>& q) const {
    if (p.guard.verdicts.words && !scores_are_precise(keys, rows, q) && threadIdx.x % 32 == 0) {
      p.guard.verdicts.make_exact(rows.verdict(p));
    }
  }
};

// Made before the output is scaled, likewise.
struct OutputWatch {
  OutputFloors floors{};

  __device__ OutputWatch(const AttentionParams& p, const Rows& rows) {
    if (p.guard.verdicts.words) floors = p.guard.limits[rows.verdict(p)].floors;
  }

  // `inverse` is that of the rows' sums of weights, or 0 for a row that sees no key.
  template <bool kFp8, bool kMasked, int kCount>
  __device__ void judge(const AttentionParams& p, const Rows& rows, const Softmax<kFp8, kMasked>& softmax,
                        const float (&inverse)[2], const float (&output)[kCount]) const {
    if (!p.guard.verdicts.words) return;
    const bool large = stays_below_zero(rows, [&](int half) {
      if (kMasked && inverse[half] == 0.0f) return 0.0f;
      float squares[2] = {};
#pragma unroll
      for (int i = 2 * half; i < kCount; i += 4) {
        squares[0] = fmaf(output[i], output[i], squares[0]);
        squares[1] = fmaf(output[i + 1], output[i + 1], squares[1]);
      }
      const float top_share = softmax.top_weight(p, half) * inverse[half];
      return 0.25f * fmaf(top_share, floors.weights, floors.values) - (squares[0] + squares[1]);
    });
    if (!large && threadIdx.x % 32 == 0) p.guard.verdicts.make_exact(rows.verdict(p));
  }
};

}  // namespace attention::sage
