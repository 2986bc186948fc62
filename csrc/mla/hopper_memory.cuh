// The Hopper kernel's shared memory and barriers; attention_wgmma.cu has the map.
#pragma once

#include "common/hopper_pipeline.cuh"
#include "common/warp_matrix.cuh"
#include "params.cuh"

namespace attention::mla {

// A tile of Q or of the cache is 9 panels of 64 rows by 64 columns, swizzled over 128 bytes. Its left part has the
// first two and the rope's; its right part has the other six.
constexpr int kPanelBytes = 64 * 128, kLeftPanels = 2, kRightPanels = kLatent / 64 - kLeftPanels;
constexpr int kLeftBytes = (kLeftPanels + 1) * kPanelBytes, kRightBytes = kRightPanels * kPanelBytes;

// The sizes for which a kernel is compiled. A latent of 256 fills only two panels of the right part.
template <Dtype kDtypeOf, Format kFormatOf, int kLatentOf, bool kHasRopeOf, bool kPairedOf>
struct Instance {
  static constexpr Dtype kDtype = kDtypeOf;
  static constexpr Format kFormat = kFormatOf;
  static constexpr bool kHasRope = kHasRopeOf, kPaired = kPairedOf;
  static constexpr int kRight = kLatentOf / 64 - kLeftPanels;

  __device__ static int rank() { return kPaired ? blockIdx.x % 2 : 0; }
  __device__ static bool has_right(const Params& p) { return kLatentOf == kLatent || p.latent_columns == kLatentOf; }
};

using Single = Pipeline<1>;
using Double = Pipeline<2>;
using Triple = Pipeline<3>;

// For TMA, which loads a step of a 16-bit cache if it lies in one page.
struct PageMaps {
  CUtensorMap latent, rope;
  bool usable;
};

struct Announcement {
  Work work;         // no rows: the kernel ends
  int previous_bad;  // known only once all of the previous work's pages are read
};

// One step, from a thread of the first consumer to its twin in the second.
struct Mail {
  uint4 weights[kStepKeys / 16][128];
  float4 factors[128];  // two rows' decays and, after the last step, their inverse totals
};

template <bool kPaired>
struct Shared {
  struct alignas(1024) {
    Announcement announcements[2];
    uint32_t drawn[2], from_twin[2];
    uint64_t work[4], query[2], left[4], right[6], mail[2], turn[2], twin[4];
  } control;
  char query[kLeftBytes], left[2][kLeftBytes], right[3][kRightBytes];
  Mail mail;

  __device__ Double work_pipeline() { return {shared_address(control.work)}; }
  __device__ Pipeline<1, kPaired> query_pipeline() { return {shared_address(control.query)}; }
  __device__ Pipeline<2, kPaired> left_pipeline() { return {shared_address(control.left)}; }
  __device__ Pipeline<3, kPaired> right_pipeline() { return {shared_address(control.right)}; }
  __device__ Single mail_pipeline() { return {shared_address(control.mail)}; }
  __device__ Single turn_pipeline() { return {shared_address(control.turn)}; }
  __device__ Double twin_pipeline() { return {shared_address(control.twin)}; }

  __device__ void initialize() {
    work_pipeline().initialize(8);
    query_pipeline().initialize(4, 128);
    left_pipeline().initialize(4, 128);
    right_pipeline().initialize(4, 128);
    mail_pipeline().initialize(4, 4);
    turn_pipeline().initialize(4, 4);
    if (kPaired) twin_pipeline().initialize(1);
  }
};
static_assert(sizeof(Shared<true>) <= 227 * 1024);

}  // namespace attention::mla
