// Elements as they travel: packed into words.
#pragma once
#include "ridgeline/prototype.cuh"

template <class Element> constexpr bool is_float16 = rl_prototype::same<Element, rl_float16>;

// An integer type of this many bytes.
template <int bytes> struct WordOf;
template <> struct WordOf<1> {
  using type = uint8_t;
};
template <> struct WordOf<2> {
  using type = uint16_t;
};
template <> struct WordOf<4> {
  using type = uint32_t;
};
template <> struct WordOf<8> {
  using type = uint64_t;
};
template <> struct WordOf<16> {
  using type = uint4;
};

template <class Element> uint32_t pack(float first, float second) {
  uint32_t word;
  if constexpr (is_float16<Element>)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  else
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  return word;
}

template <class Element, class Word> float unpack(Word word, int position) {
  if constexpr (rl_prototype::same<Element, rl_bfloat16>) {
    return __uint_as_float(position ? word & 0xffff0000 : uint32_t(word) << 16);
  } else {
    Element elements[sizeof(Word) / sizeof(Element)];
    memcpy(elements, &word, sizeof word);
    return float(elements[position]);
  }
}

// Four matrices of 8 x 8 16-bit elements, between shared memory and the layout of the tensor cores.
#define RL_LOAD_MATRICES(form)                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])           \
               : "r"(line)                                                                \
               : "memory")
#define RL_STORE_MATRICES(form)                                       \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" form                   \
               ".shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(words[0]), \
               "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(line) \
               : "memory")

template <bool transposed> void load_matrices(uint32_t line, uint32_t (&words)[4]) {
  if constexpr (transposed)
    RL_LOAD_MATRICES(".trans");
  else
    RL_LOAD_MATRICES("");
}

template <bool transposed> void store_matrices(uint32_t line, const uint32_t (&words)[4]) {
  if constexpr (transposed)
    RL_STORE_MATRICES(".trans");
  else
    RL_STORE_MATRICES("");
}
