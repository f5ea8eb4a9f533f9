// The types that tensor cores multiply: rl_float16, rl_bfloat16, float (as TF32), int8_t, and FP8.
#pragma once
#include "ridgeline/prototype.cuh"

namespace ptx {

using rl_prototype::same;

// These are only stored.
struct E4m3 {
  uint8_t bits;
};
struct E5m2 {
  uint8_t bits;
};

template <class Element> constexpr bool is_fp8 = same<Element, E4m3> || same<Element, E5m2>;

// Only the two kinds of FP8 mix. Integers are summed in int, and all others in float.
template <class TypeA, class TypeB, class Sum>
constexpr bool can_multiply =
    same<TypeA, int8_t> ? same<TypeB, int8_t> && same<Sum, int>
    : is_fp8<TypeA>
        ? is_fp8<TypeB> && same<Sum, float>
        : same<TypeA, TypeB> && same<Sum, float> &&
              (same<TypeA, float> || same<TypeA, rl_float16> || same<TypeA, rl_bfloat16>);

// The elements of K that one mma or wgmma takes.
template <class Element> constexpr int kMmaK = 32 / sizeof(Element);

// Rounds two floats to a 16-bit type. The first becomes the lower half.
template <class Element> uint32_t pack(float first, float second) {
  static_assert(sizeof(Element) == 2);
  uint32_t word;
  if constexpr (same<Element, rl_float16>)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  else
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  return word;
}

// Rounds to nearest. A value that is too large becomes the largest finite one. It needs sm_89.
template <class Element> Element cvt_fp8(float value) {
  uint16_t two;
  if constexpr (same<Element, E4m3>)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(two) : "f"(value));
  else
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(two) : "f"(value));
  return {uint8_t(two)};
}

// Rounds to nearest. The tensor cores would just cut off the other bits.
inline uint32_t cvt_tf32(float value) {
  uint32_t word;
#if __CUDA_ARCH__ >= 900  // where this one is a single instruction
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(word) : "f"(value));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(value));
#endif
  return word;
}

}  // namespace ptx
