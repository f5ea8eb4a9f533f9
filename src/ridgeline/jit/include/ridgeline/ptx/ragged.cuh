// TMA loads from a run of lines whose place and length only the kernel knows. Lines past its end
// are not read, and arrive as zeros. It needs sm_90.
//
// The map has five axes. Its lines number 2 ** 30, so a run is placed to end with the last of them.
// Two more axes then move that place to any address, in steps of 16 and of 2 ** 34 bytes.
#pragma once
#include "ridgeline/ptx/tma.cuh"

namespace ptx {

class RaggedView {
  const TensorMap& map_;
  int first_line_, low_, high_;

 public:
  // The run starts `offset` bytes into the map's tensor, and its lines are `stride` bytes apart.
  RaggedView(const TensorMap& map, int64_t offset, int64_t stride, int lines)
      : map_(map), first_line_((1 << 30) - lines) {
    const uint64_t shift = offset - first_line_ * stride;
    low_ = shift >> 4 & ((1 << 30) - 1), high_ = shift >> 34;
  }

#define RL_RAGGED_BOX \
  "l"(&map_), "r"(along), "r"(first_line_ + line), "r"(inner), "r"(low_), "r"(high_)

  // `line` must not be negative.
  void load(int along, int line, int inner, uint32_t target, Mbarrier& barrier) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%6], [%0, {%1, %2, %3, %4, %5}], [%7];" ::RL_RAGGED_BOX,
        "r"(target), "r"(shared_address(&barrier))
        : "memory");
  }

  // Only as far as L2.
  void prefetch(int along, int line, int inner) const {
    asm volatile(
        "cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::RL_RAGGED_BOX);
  }
};

}  // namespace ptx
