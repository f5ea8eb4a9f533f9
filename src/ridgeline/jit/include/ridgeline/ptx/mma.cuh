// The tensor cores of every GPU from sm_80 on, and the moves between them and shared memory.
// Each function is for a whole warp.
#pragma once
#include "ridgeline/ptx/elements.cuh"

namespace ptx {

#define RL_MMA(form, kind)                                                        \
  asm volatile("mma.sync.aligned.m16n8" form                                      \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : kind(sum[0]), kind(sum[1]), kind(sum[2]), kind(sum[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// Adds a product of 16 x 8, over 32 bytes of K, to a thread's four sums: floats, or for int8_t ints
// that saturate. A thread has four words of A and two of B. FP8 needs sm_89.
template <class TypeA, class TypeB = TypeA, class Sum>
void mma_sync(Sum* sum, const uint32_t* a, const uint32_t* b) {
  static_assert(can_multiply<TypeA, TypeB, Sum>, "mma has no form for these types");
  if constexpr (same<TypeA, int8_t>)
    RL_MMA("k32.row.col.satfinite.s32.s8.s8.s32", "+r");
  else if constexpr (same<TypeA, float>)
    RL_MMA("k8.row.col.f32.tf32.tf32.f32", "+f");
  else if constexpr (same<TypeA, rl_float16>)
    RL_MMA("k16.row.col.f32.f16.f16.f32", "+f");
  else if constexpr (same<TypeA, rl_bfloat16>)
    RL_MMA("k16.row.col.f32.bf16.bf16.f32", "+f");
  else if constexpr (same<TypeA, E4m3> && same<TypeB, E4m3>)
    RL_MMA("k32.row.col.f32.e4m3.e4m3.f32", "+f");
  else if constexpr (same<TypeA, E4m3>)
    RL_MMA("k32.row.col.f32.e4m3.e5m2.f32", "+f");
  else if constexpr (same<TypeB, E4m3>)
    RL_MMA("k32.row.col.f32.e5m2.e4m3.f32", "+f");
  else
    RL_MMA("k32.row.col.f32.e5m2.e5m2.f32", "+f");
}

// Of doubles, 16 x 8 over four of K. A thread has one of K, in two rows of A and a column of B.
inline void mma_sync(double* sum, const double* a, double b) {
#if __CUDA_ARCH__ >= 900  // where the smaller shape runs at half the rate
  asm volatile(
      "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64"
      " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(sum[0]), "+d"(sum[1]), "+d"(sum[2]), "+d"(sum[3])
      : "d"(a[0]), "d"(a[1]), "d"(b));
#else
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+d"(sum[2 * j]), "+d"(sum[2 * j + 1])
                 : "d"(a[j]), "d"(b));
  }
#endif
}

// The same over eight of K, which a thread holds as it would floats.
inline void mma_sync(double* sum, const double (&a)[4], const double (&b)[2]) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(sum[0]), "+d"(sum[1]), "+d"(sum[2]), "+d"(sum[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
#else
  mma_sync(sum, a, b[0]), mma_sync(sum, a + 2, b[1]);
#endif
}

#define RL_LDMATRIX(form)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])           \
               : "r"(line)                                                                \
               : "memory")
#define RL_STMATRIX(form)                                             \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" form                   \
               ".shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(words[0]), \
               "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(line) \
               : "memory")

// Four matrices of 8 lines by 16 bytes, a word of each for a thread. Lane i gives the shared
// address of line i % 8 of matrix i / 8. Only 16-bit elements can be transposed.
template <bool transposed = false> void ldmatrix(uint32_t line, uint32_t (&words)[4]) {
  if constexpr (transposed)
    RL_LDMATRIX(".trans");
  else
    RL_LDMATRIX("");
}

// The reverse. It needs sm_90.
template <bool transposed = false> void stmatrix(uint32_t line, const uint32_t (&words)[4]) {
  if constexpr (transposed)
    RL_STMATRIX(".trans");
  else
    RL_STMATRIX("");
}

}  // namespace ptx
