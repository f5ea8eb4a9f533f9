// The arithmetic of sampling, for CUDA and the CPU alike.
#pragma once

#ifdef __CUDA_ARCH__
#define INLINE inline
#define bits_of __float_as_uint
#define float_of __uint_as_float
#define power_of_two ptx::ex2
#else
#define INLINE static inline
#define bits_of rl_bits_of
#define float_of rl_float_of
#define power_of_two __builtin_exp2f
#endif

typedef struct {
  const T* logits;
  const U* uniform;
  I* tokens;
  int64_t rows, width, stride, top_k;
  double temperature, top_p, min_p;  // a temperature of 0 takes the first of the largest logits
} Job;

// A key keeps only the bits that T has, so that fewer passes find it.
enum { DROPPED_BITS = IS_BFLOAT ? 16 : sizeof(T) == 2 ? 13 : 0 };

// Keys rise with their logits. Both zeros have the same one, and NaN has the largest.
INLINE uint32_t key_of(float x) {
  const uint32_t bits = x == x ? bits_of(x + 0.f) : 0x7fffffff;
  return (bits >> 31 ? ~bits : bits | 0x80000000) >> DROPPED_BITS;
}

INLINE float logit_of(uint32_t key) {
  const uint32_t bits = key << DROPPED_BITS;
  return float_of((bits >> 31 ? bits & 0x7fffffff : ~bits) >> DROPPED_BITS << DROPPED_BITS);
}

INLINE bool can_draw(uint32_t highest, double uniform) {
  const float top = logit_of(highest);
  return top - top == 0 && uniform >= 0 && uniform < 1;
}

// It keeps the logits above a key, and those with that key but for the first few.
typedef struct {
  float top, factor, min_p;
  uint32_t key, skipped_ties;
  uint64_t tie_weight;
} Filter;

INLINE Filter unfiltered(const Job* job, uint32_t highest) {
  const double factor = 1.4426950408889634 / job->temperature;
  const float bounded = (float)(factor > 1e38 ? 1e38 : factor < 1e-30 ? 1e-30 : factor);
  const Filter all = {logit_of(highest), bounded, (float)job->min_p, key_of(float_of(0xff800000))};
  return all;
}

// Against the likeliest token.
INLINE float odds_of(const Filter* filter, float x) {
  return power_of_two((x - filter->top) * filter->factor);
}

// 2 ** 24 of them fit in a sum.
INLINE uint64_t fixed(float odds) { return (uint64_t)(odds * 0x1p39f); }

INLINE uint64_t weight_of(const Filter* filter, float x) {
  const float odds = odds_of(filter, x);
  return odds >= filter->min_p ? fixed(odds) : 0;
}

INLINE uint64_t share_of(uint64_t total, double uniform) {
  const uint64_t share = (uint64_t)((double)total * uniform);
  return share < total ? share : total - 1;
}

// For top-p, whose histograms add in 32 bits: it turns odds into shares of 2 ** 31.
INLINE float share_factor(uint64_t total) { return 0x1p70f / (float)total; }
INLINE uint32_t rounded(float share) { return (uint32_t)(share + 0.5f); }

INLINE uint32_t nucleus_of(uint64_t total, double top_p) {
  const uint32_t share = (uint32_t)((double)total * top_p);
  return share ? share : 1;
}
