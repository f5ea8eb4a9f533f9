// Hopper's tensor cores (sm_90a). A warpgroup multiplies 64 rows of A by up to 256 of B, over 32
// bytes of K, asynchronously. Both operands are (rows, K).
//
// Sum i of a thread lies in row 16 * (warp % 4) + lane / 4 + i / 2 % 2 * 8, and in column
// i / 4 * 8 + lane % 4 * 2 + i % 2. So a thread has half as many sums as the wgmma is wide.
#pragma once
#include "ridgeline/ptx/shared.cuh"
#include "ridgeline/ptx/wgmma_forms.cuh"

namespace ptx {

template <class Element, bool transposed> struct MatrixDescriptor {
  uint64_t bits;
};

// An operand in shared memory, as slabs of so many swizzled `lines`. A line is part of one row, and
// the next slab goes on along K. If `transposed`, it is one k of several rows, and the next slab
// has the next rows.
template <class Element, int lines, bool transposed = false, int line_bytes = 128>
class SharedOperand {
  static_assert(line_bytes == 32 || line_bytes == 64 || line_bytes == 128);
  static_assert(lines % 8 == 0 && (!transposed || sizeof(Element) == 2));
  static constexpr int kLength = line_bytes / sizeof(Element), kSlabBytes = lines * line_bytes;
  static constexpr uint64_t kSwizzle = line_bytes == 128 ? 1 : line_bytes == 64 ? 2 : 3;
  static constexpr uint64_t kUpperHalf = kSwizzle << 62 | uint64_t(8 * line_bytes / 16) << 32;
  uint32_t lower_half_;

 public:
  explicit SharedOperand(uint32_t address)
      : lower_half_((address & 0x3ffff) >> 4 | (transposed ? kSlabBytes / 16 : 1) << 16) {}

  // The part from there on: in steps of 8 rows, or if transposed of a slab's, and of kMmaK.
  MatrixDescriptor<Element, transposed> at(int row, int k) const {
    const int line = transposed ? k : row, along = transposed ? row : k;
    const int offset =
        along / kLength * kSlabBytes + line * line_bytes + along % kLength * int(sizeof(Element));
    return {kUpperHalf | (lower_half_ + offset / 16)};
  }
};

template <class TypeA, class TypeB, class Sum, int count>
struct CheckedWgmma : WgmmaForms<2 * count> {
  static_assert(can_multiply<TypeA, TypeB, Sum>, "wgmma has no form for these types");
  static_assert(!same<Sum, int> || count <= 16 || count % 8 == 0,
                "past 32, the width of a wgmma of integers is a multiple of 16");
};

// sum = a times b transposed, plus `sum` if it `adds`.
template <class Sum, int count, class TypeA, bool turns_a, class TypeB, bool turns_b>
void wgmma(Sum (&sum)[count], MatrixDescriptor<TypeA, turns_a> a,
           MatrixDescriptor<TypeB, turns_b> b, int adds) {
  CheckedWgmma<TypeA, TypeB, Sum, count>::template from_shared<TypeA, TypeB, turns_a, turns_b>(
      sum, a.bits, b.bits, adds);
}

// With A in registers: each warp has its 16 rows as mma_sync takes them. So eight sums of one
// wgmma, packed in pairs, are 16 of K for the next. They must not change until the wait.
template <class TypeA, class Sum, int count, class TypeB, bool turns>
void wgmma(Sum (&sum)[count], const uint32_t (&a)[4], MatrixDescriptor<TypeB, turns> b, int adds) {
  CheckedWgmma<TypeA, TypeB, Sum, count>::template from_registers<TypeA, TypeB, turns>(
      sum, a, b.bits, adds);
}

// Comes before a run of wgmmas, and after all else that touches their registers.
inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the latest `pending` groups.
template <int pending> void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

// Keeps the compiler from moving a use of these registers past this point: of sums to before their
// wait, or of what a wgmma reads to after its fence.
inline void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
inline void fence_operand(int& value) { asm volatile("" : "+r"(value)::"memory"); }
inline void fence_operand(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class Item, int count> void fence_operand(Item (&items)[count]) {
#pragma unroll
  for (int i = 0; i < count; ++i) fence_operand(items[i]);
}

}  // namespace ptx
