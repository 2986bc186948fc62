// What follows from a row's largest score and its sum of weights. A split's part has neither a sink nor a convention.
#pragma once

#include <cmath>

#include "params.cuh"

namespace attention::mla {

constexpr float kLog2E = 1.4426950408889634f;

// Rows are counted within their work.
struct Totals {
  float row_max, row_sum;  // a weight is exp(score - row_max)

  // What normalizes the output.
  __device__ float inverse(const Params& p, const Work& work, int row) const {
    const float sum = p.sinks && work.part < 0 ? row_sum + __expf(sink(p, work.first_row + row) - row_max) : row_sum;
    return row_sum == 0 ? 0.0f : __fdividef(1.0f, sum);
  }

  __device__ void store(const Params& p, const Work& work, int row, bool bad) const {
    if (work.part >= 0) {
      p.part_totals[work.part + row] = {row_max, bad ? NAN : row_sum};
      return;
    }
    float lse = bad ? NAN : row_max + __logf(row_sum);
    const Statistics& target = p.statistics;
    if (target.logarithm == Logarithm::kBase2 && !p.sinks) {
      target.lse[work.first_row + row] = lse * kLog2E;
      return;
    }
    const uint32_t number = work.first_row + row, token = p.heads.quotient(number);
    const uint32_t head = target.tokens.quotient(token) * uint32_t(target.heads) + p.heads.remainder(number);
    const uint32_t index = head * uint32_t(target.tokens.value) + target.tokens.remainder(token);
    if (target.logarithm == Logarithm::kFlashMla) {
      lse = lse == -INFINITY ? INFINITY : lse;
    } else if (p.sinks) {
      const float own = sink(p, number);
      lse = max_or_nan(lse, own) + __logf(1.0f + (lse == own ? 1.0f : __expf(-fabsf(lse - own))));
    }
    target.lse[index] = target.logarithm == Logarithm::kBase2 ? lse * kLog2E : lse;
    if (target.max_scores) target.max_scores[index] = row_max;
  }

 private:
  __device__ static float sink(const Params& p, uint32_t number) { return __ldg(p.sinks + p.heads.remainder(number)); }
};

}  // namespace attention::mla
