// Encodes the TMA descriptor of a tensor.
#pragma once
#include "ridgeline/backend_cuda.h"

int cuTensorMapEncodeTiled(void* map, int type, unsigned rank, void* address,
                           const uint64_t* extents, const uint64_t* strides, const unsigned* box,
                           const unsigned* steps, int interleave, int swizzle, int l2_promotion,
                           int fill);
int cuTensorMapEncodeIm2col(void* map, int type, unsigned rank, void* address,
                            const uint64_t* extents, const uint64_t* strides, const int* lower,
                            const int* upper, unsigned channels, unsigned pixels,
                            const unsigned* steps, int interleave, int swizzle, int l2_promotion,
                            int fill);

enum { RL_MAP_RANK = 5, RL_LINE_ALIGNMENT = 16, RL_SECTOR_BYTES = 32 };
enum { RL_PROMOTE_128_BYTES = 2, RL_PROMOTE_256_BYTES = 3 };
enum { RL_MAP_TFLOAT32 = 11, RL_MAP_BYTES = 128 };

static inline void rl_copy_map(void* to, const void* from) {
  __builtin_memcpy(to, from, RL_MAP_BYTES);
}

// A broadcast axis gets an extent of 1, so the kernel has to pass 0 for it.
static int rl_encode_in_context(const rl_call* call, const rl_tensor* tensor, int64_t box_lines,
                                int64_t box_length, bool transposed, bool as_tf32,
                                const int* corners, void* map) {
  uint64_t extents[RL_MAP_RANK], strides[RL_MAP_RANK];
  unsigned box[RL_MAP_RANK] = {box_length, box_lines, 1, 1, 1}, steps[] = {1, 1, 1, 1, 1};
  for (int axis = 0; axis < tensor->rank; ++axis) {
    int from = tensor->rank - 1 - (transposed && axis < 2 ? 1 - axis : axis);
    bool moves = tensor->shape[from] > 1 && tensor->strides[from];
    extents[axis] = moves ? tensor->shape[from] : 1;
    strides[axis] = moves ? tensor->strides[from] * tensor->element_bytes : RL_LINE_ALIGNMENT;
    if (axis == 0 && moves)
      RL_TRY(rl_expect(call, "the stride along a TMA line", tensor->strides[from], 1, NULL));
  }
  // Otherwise TMA only moves the elements, so unsigned integers of their size will do.
  int type = as_tf32 ? RL_MAP_TFLOAT32 : __builtin_ctzl(tensor->element_bytes);
  int swizzle = __builtin_ctzl(box_length * tensor->element_bytes / RL_LINE_ALIGNMENT);
  // The wider fetches stream weights 2% faster, but cost 10% where lines straddle sectors.
  int promotion = strides[1] % RL_SECTOR_BYTES ? RL_PROMOTE_128_BYTES : RL_PROMOTE_256_BYTES;
  if (corners) {
    steps[1] = corners[4], steps[2] = corners[5];
    return rl_driver(call, "encode a tensor map of an image",
                     cuTensorMapEncodeIm2col(map, type, tensor->rank, tensor->data, extents,
                                             strides + 1, corners, corners + 2, box_length,
                                             box_lines, steps, 0, swizzle, promotion, 0));
  }
  return rl_driver(call, "encode a tensor map",
                   cuTensorMapEncodeTiled(map, type, tensor->rank, tensor->data, extents,
                                          strides + 1, box, steps, 0, swizzle, promotion, 0));
}

// Of (item, line, inner, along), as ptx/ragged.cuh reads it. A box starts within `inner_extent`.
static inline int rl_encode_ragged_map(const rl_call* call, rl_code* code, const rl_tensor* tensor,
                                       unsigned box_inner, unsigned box_lines, unsigned box_length,
                                       int64_t inner_extent, void* map) {
  const int64_t size = tensor->element_bytes, *given = tensor->strides;
  uint64_t extents[] = {tensor->shape[3], 1 << 30, inner_extent, 1 << 30, 1 << 30};
  uint64_t strides[] = {given[1] * size, inner_extent > 1 ? given[2] * size : RL_LINE_ALIGNMENT,
                        RL_LINE_ALIGNMENT, 1ul << 34};
  unsigned box[] = {box_length, box_lines, box_inner, 1, 1}, steps[] = {1, 1, 1, 1, 1};
  int swizzle = __builtin_ctzl(box_length * size / RL_LINE_ALIGNMENT);
  bool switched;
  RL_TRY(rl_enter(call, code, &switched));
  int status = cuTensorMapEncodeTiled(map, __builtin_ctzl(size), RL_MAP_RANK, tensor->data, extents,
                                      strides, box, steps, 0, swizzle, RL_PROMOTE_128_BYTES, 0);
  return rl_leave(switched, rl_driver(call, "encode a ragged tensor map", status));
}

static int rl_encode_map(const rl_call* call, rl_code* code, const rl_tensor* tensor,
                         int64_t box_lines, int64_t box_length, bool transposed, bool as_tf32,
                         const int* corners, void* map) {
  bool switched;
  RL_TRY(rl_enter(call, code, &switched));
  return rl_leave(switched, rl_encode_in_context(call, tensor, box_lines, box_length, transposed,
                                                 as_tf32, corners, map));
}
