// What every CPU kernel sees: the C types of Ridgeline's dtypes, and their conversions.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

static inline uint32_t rl_bits_of(float value) {
  return (union {
           float value;
           uint32_t bits;
         }){.value = value}
      .bits;
}

static inline float rl_float_of(uint32_t bits) {
  return (union {
           uint32_t bits;
           float value;
         }){.bits = bits}
      .value;
}

static inline float rl_widen_bfloat16(uint16_t bits) { return rl_float_of((uint32_t)bits << 16); }

static inline uint16_t rl_narrow_bfloat16(float value) {
  uint32_t bits = rl_bits_of(value);
  if (value != value) return 0x7fc0;
  return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float rl_widen_float16(uint16_t bits) {
  uint32_t sign = (uint32_t)(bits & 0x8000) << 16, rest = bits & 0x7fffu;
  if (rest >= 0x7c00) return rl_float_of(sign | 0x7f800000 | rest << 13);
  if (rest < 0x0400) return rl_float_of(sign | rl_bits_of((float)rest * 0x1p-24f));
  return rl_float_of(sign | ((rest << 13) + ((127 - 15) << 23)));
}

static inline uint16_t rl_narrow_float16(float value) {
  uint32_t sign = rl_bits_of(value) >> 16 & 0x8000, rest = rl_bits_of(value) & 0x7fffffff;
  if (rest > 0x7f800000) return 0x7e00;
  if (rest >= rl_bits_of(65520.0f)) return (uint16_t)(sign | 0x7c00);
  // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
  if (rest < rl_bits_of(0x1p-14f))
    return (uint16_t)(sign | (rl_bits_of(rl_float_of(rest) + 0.5f) - rl_bits_of(0.5f)));
  return (uint16_t)(sign | (rest - ((127 - 15) << 23) + 0xfff + (rest >> 13 & 1)) >> 13);
}

// The compiler's own 16-bit floats where it has them. Otherwise a struct, on which a cast is a
// compile error instead of a wrong number.
#ifdef __FLT16_MAX__
typedef _Float16 rl_float16;
#else
typedef struct {
  uint16_t bits;
} rl_float16;
#endif
#ifdef __BFLT16_MAX__
typedef __bf16 rl_bfloat16;
#else
typedef struct {
  uint16_t bits;
} rl_bfloat16;
#endif

typedef union {
  uint16_t bits;
  rl_float16 float16;
  rl_bfloat16 bfloat16;
} rl_16_bits;

static inline float rl_from_float16(rl_float16 value) {
  return rl_widen_float16((rl_16_bits){.float16 = value}.bits);
}
static inline float rl_from_bfloat16(rl_bfloat16 value) {
  return rl_widen_bfloat16((rl_16_bits){.bfloat16 = value}.bits);
}
static inline rl_float16 rl_to_float16(float value) {
  return (rl_16_bits){.bits = rl_narrow_float16(value)}.float16;
}
static inline rl_bfloat16 rl_to_bfloat16(float value) {
  return (rl_16_bits){.bits = rl_narrow_bfloat16(value)}.bfloat16;
}
static inline float rl_same_float(float value) { return value; }

#define rl_to_float(value)           \
  _Generic((value),                  \
      rl_float16: rl_from_float16,   \
      rl_bfloat16: rl_from_bfloat16, \
      default: rl_same_float)(value)

#define rl_from_float(type, value)  \
  _Generic((type*)0,                \
      rl_float16*: rl_to_float16,   \
      rl_bfloat16*: rl_to_bfloat16, \
      default: rl_same_float)(value)
