// The Tensor Memory Accelerator: one thread starts the copy of a whole box. It needs sm_90.
// A load counts its bytes on an mbarrier, and a store belongs to a group of its thread.
#pragma once
#include "ridgeline/ptx/mbarrier.cuh"

namespace ptx {

// A CUtensorMap of four axes. As a kernel's parameter it has to be a __grid_constant__.
struct alignas(64) TensorMap {
  uint64_t words[16];
};

// The corner of a box, in the order of the map's axes: the contiguous one first.
struct TmaCoord {
  int along, line, inner, outer;
};

inline void prefetch_tensormap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Loads a run of bytes, with no map. Both addresses and the count are multiples of 16.
inline void cp_async_bulk(uint32_t target, const void* source, int bytes, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(__cvta_generic_to_global(source)), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

#define RL_TMA_BOX "l"(&map), "r"(at.along), "r"(at.line), "r"(at.inner), "r"(at.outer)
#define RL_TMA_LOAD(mode, multicast, rest, ...)                             \
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global" mode        \
               ".mbarrier::complete_tx::bytes" multicast                    \
               " [%5], [%0, {%1, %2, %3, %4}], [%6]" rest ";" ::RL_TMA_BOX, \
               "r"(target), "r"(shared_address(&barrier)), __VA_ARGS__      \
               : "memory")

// A multicast writes the same place, and counts on the same barrier, in each of the cluster's
// `blocks` whose bit is set.
template <bool multicast = false>
void tma_load(const TensorMap& map, TmaCoord at, uint32_t target, Mbarrier& barrier,
              uint16_t blocks = 0) {
  if constexpr (multicast)
    RL_TMA_LOAD("", ".multicast::cluster", ", %7", "h"(blocks));
  else
    RL_TMA_LOAD("", "", "", "n"(0));
}

// A box of pixels from `at` on, each moved by a tap. They run on across rows and images.
template <bool multicast = false>
void tma_load_im2col(const TensorMap& map, TmaCoord at, uint16_t across, uint16_t down,
                     uint32_t target, Mbarrier& barrier, uint16_t blocks = 0) {
  if constexpr (multicast)
    RL_TMA_LOAD(".im2col", ".multicast::cluster", ", {%7, %8}, %9", "h"(across), "h"(down),
                "h"(blocks));
  else
    RL_TMA_LOAD(".im2col", "", ", {%7, %8}", "h"(across), "h"(down));
}

inline void tma_store(const TensorMap& map, TmaCoord at, uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::
          RL_TMA_BOX,
      "r"(source)
      : "memory");
}

// Adds a run of floats in shared memory to `target`, each atomically. It counts as a store.
inline void cp_reduce_async_bulk(float* target, uint32_t source, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                   __cvta_generic_to_global(target)),
               "r"(source), "r"(bytes)
               : "memory");
}

inline void tma_store_commit_group() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the latest `pending` groups are done.
template <int pending> void tma_store_wait_group() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(pending) : "memory");
}

// Waits only until they have read their shared memory.
template <int pending> void tma_store_wait_group_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(pending) : "memory");
}

}  // namespace ptx
