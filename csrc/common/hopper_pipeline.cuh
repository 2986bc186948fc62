// TMA loads, and the barriers with which a producer hands buffers to consumer warps.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "launcher/driver.h"
#include "tensors.cuh"

namespace attention {

// Where the other block of a cluster of two has this place in its shared memory.
__device__ inline uint32_t in_twin(uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(~blockIdx.x % 2));
  return address;
}

__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

template <int kStages>
struct StagePosition {
  uint32_t stage = 0, parity = 0;

  __device__ StagePosition following() const {
    return stage + 1 == kStages ? StagePosition{0, parity ^ 1} : StagePosition{stage + 1, parity};
  }
};

// A `full` and an `empty` barrier for each stage. Each side keeps its own position. A paired stage is filled by two
// blocks together, so it is empty only once both have read theirs.
template <int kStages, bool kPaired = false>
struct Pipeline {
  static constexpr int kBytes = 16 * kStages;
  uint32_t address;

  using Position = StagePosition<kStages>;

  __device__ void initialize(int reading_warps, int filling_threads = 1) const {
    for (uint32_t stage = 0; stage < kStages; ++stage) {
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(full({stage})), "r"(filling_threads));
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(empty({stage})), "r"(reading_warps << kPaired));
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ uint32_t full(Position use) const { return address + use.stage * 8; }
  __device__ uint32_t empty(Position use) const { return full(use) + kStages * 8; }

  // A new barrier counts as having passed a phase of parity 1, so the first round does not wait.
  __device__ void wait_empty(Position use) const { wait(empty(use), use.parity ^ 1); }
  __device__ void wait_full(Position use) const { wait(full(use), use.parity); }

  // The stage counts as full once TMA has brought this many bytes.
  __device__ void expect(Position use, int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full(use)), "r"(bytes) : "memory");
  }

  // The same, but it does not count as this thread's arrival.
  __device__ void expect_also(Position use, int bytes) const {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(full(use)), "r"(bytes) : "memory");
  }

  // The stage was filled by this thread's own stores.
  __device__ void publish(Position use) const {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(full(use)) : "memory");
  }

  // The same once its cp.async copies so far have landed.
  __device__ void publish_copies(Position use) const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(full(use)) : "memory");
  }

  // These two are called by a whole warp, and count once.
  __device__ void publish_for_warp(Position use) const {
    __syncwarp();
    arrive_once(full(use));
  }

  __device__ void release(Position use) const {
    arrive_once(empty(use));
    if (kPaired)
      asm volatile("{.reg .pred leader; elect.sync _|leader, -1; @leader mbarrier.arrive.shared::cluster.b64 _, [%0];}"
                   :
                   : "r"(in_twin(empty(use)))
                   : "memory");
  }

 private:
  __device__ static void arrive_once(uint32_t barrier) {
    asm volatile("{.reg .pred leader; elect.sync _|leader, -1; @leader mbarrier.arrive.shared.b64 _, [%0];}"
                 :
                 : "r"(barrier)
                 : "memory");
  }

  __device__ static void wait(uint32_t barrier, uint32_t parity) {
    asm volatile(
        "{.reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1, 10000000;\n"
        "@!done bra.uni again;}" ::"r"(barrier),
        "r"(parity)
        : "memory");
  }
};

__device__ inline bool elected() {
  uint32_t leader;
  asm volatile("{.reg .pred leader; elect.sync _|leader, -1; selp.b32 %0, 1, 0, leader;}" : "=r"(leader));
  return leader;
}

// Maps rows of bytes, in boxes as wide as their swizzle: 64 or 128 bytes.
inline CUresult map_bytes(CUtensorMap* map, const View& view, int64_t sequences, int64_t rows, int64_t heads,
                          int64_t columns, int box_rows, int box_columns) {
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(rows), cuuint64_t(heads), cuuint64_t(sequences)};
  const cuuint64_t strides[] = {cuuint64_t(view.row_stride), cuuint64_t(view.head_stride),
                                cuuint64_t(view.sequence_stride)};
  const cuuint32_t box[] = {cuuint32_t(box_columns), cuuint32_t(box_rows), 1, 1}, steps[] = {1, 1, 1, 1};
  return CALL_DRIVER(cuTensorMapEncodeTiled, map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 4, view.data, sizes, strides, box,
                     steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                     box_columns == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
                     CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

// Fills in zeros past the tensor's end.
__device__ inline void load_box(uint32_t target, const CUtensorMap& map, int sequence, int row, int head, int column,
                                uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
      :
      : "r"(target), "l"(&map), "r"(column), "r"(row), "r"(head), "r"(sequence), "r"(barrier)
      : "memory");
}

// Both copy to the same place in the other block of a pair, whose barrier counts the bytes.
__device__ inline void copy_to_twin(uint32_t address, int bytes, uint32_t barrier) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(in_twin(address)), "r"(address), "r"(bytes), "r"(in_twin(barrier))
               : "memory");
}

__device__ inline void store_in_twin(uint32_t address, uint32_t word, uint32_t barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
               :
               : "r"(in_twin(address)), "r"(word), "r"(in_twin(barrier))
               : "memory");
}

}  // namespace attention
