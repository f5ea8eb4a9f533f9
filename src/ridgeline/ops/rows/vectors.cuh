// VEC adjacent elements: as they lie in memory (Pack), and as floats to compute with (Floats).
#pragma once
#include "ridgeline/types.cuh"

namespace rows {

struct Floats {
  float lane[VEC];

  Floats() = default;
  Floats(float value) {
#pragma unroll
    for (int i = 0; i < VEC; ++i) lane[i] = value;
  }
};

template <class Function> Floats map(Floats x, Function function) {
#pragma unroll
  for (int i = 0; i < VEC; ++i) x.lane[i] = function(x.lane[i]);
  return x;
}

#define ROWS_LANEWISE(op)                                                                         \
  inline Floats operator op(Floats left, const Floats& right) {                                   \
    _Pragma("unroll") for (int i = 0; i < VEC; ++i) left.lane[i] = left.lane[i] op right.lane[i]; \
    return left;                                                                                  \
  }
ROWS_LANEWISE(+)
ROWS_LANEWISE(-)
ROWS_LANEWISE(*)

inline float dot(const Floats& left, const Floats& right) {
  float sum = left.lane[0] * right.lane[0];
#pragma unroll
  for (int i = 1; i < VEC; ++i) sum += left.lane[i] * right.lane[i];
  return sum;
}

// Conversions of the elements in one 32-bit word. The pointer only selects the type.
inline void widen(uint32_t word, float* lanes, const float*) { lanes[0] = __uint_as_float(word); }
inline void widen(uint32_t word, float* lanes, const rl_bfloat16*) {
  lanes[0] = __uint_as_float(word << 16);
  lanes[1] = __uint_as_float(word & 0xffff0000u);
}
inline void widen(uint32_t word, float* lanes, const rl_float16*) {
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(lanes[0]), "=f"(lanes[1])
      : "r"(word));
}

inline uint32_t narrow(const float* lanes, const float*) { return __float_as_uint(lanes[0]); }
inline uint32_t narrow(const float* lanes, const rl_bfloat16*) {
  uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(lanes[1]), "f"(lanes[0]));
  return word;
}
inline uint32_t narrow(const float* lanes, const rl_float16*) {
  uint32_t word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(lanes[1]), "f"(lanes[0]));
  return word;
}

// Whole words, so that the compiler moves a pack with the widest loads and never splits it.
template <class Element, bool = (VEC > 1)>
struct alignas(VEC * sizeof(Element) < 16 ? 8 : 16) Pack {
  static constexpr int kPerWord = 4 / sizeof(Element), kWords = VEC / kPerWord;
  uint32_t word[kWords];

  Floats floats() const {
    Floats values;
#pragma unroll
    for (int i = 0; i < kWords; ++i) widen(word[i], values.lane + i * kPerWord, (Element*)nullptr);
    return values;
  }

  static Pack of(const Floats& values) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      pack.word[i] = narrow(values.lane + i * kPerWord, (Element*)nullptr);
    return pack;
  }
};

template <class Element> struct Pack<Element, false> {
  Element element;

  Floats floats() const { return float(element); }
  static Pack of(const Floats& values) { return {Element(values.lane[0])}; }
};

template <class Element> Pack<Element> load(const Element* address) {
  return *reinterpret_cast<const Pack<Element>*>(address);
}

template <class Element> void store(Element* address, const Floats& values) {
  *reinterpret_cast<Pack<Element>*>(address) = Pack<Element>::of(values);
}

}  // namespace rows
