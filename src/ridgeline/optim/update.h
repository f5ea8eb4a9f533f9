// AdamW's arithmetic for one element, for CUDA and the CPU alike. W is the weights' type, G the
// gradients' and M the moments'.
#pragma once

#if DOUBLES
typedef double real;
#define widen(value) (value)
#define real_sqrt sqrt
#define real_expm1 expm1
#else
typedef float real;
#define widen(value) rl_to_float(value)
#define real_sqrt sqrtf
#define real_expm1 expm1f
#endif

// Exact ones would take a GPU longer than the memory does. These are off by two last bits at most.
#if defined(__CUDA_ARCH__) && !DOUBLES
#define quick_sqrt ptx::sqrt_approx
#define quick_divide __fdividef
#else
#define quick_sqrt real_sqrt
#define quick_divide(a, b) ((a) / (b))
#endif

// A row of the table that launches.py writes. A tensor is cut into chunks, which are numbered
// through the table. All its arrays are dense in one order.
typedef struct {
  int64_t first_chunk, count, number;
  W* weight;
  const G* gradient;
  M *first, *second, *highest;
  const float* step;
} tensor;

// What both passes are given.
typedef struct {
  const tensor* table;
  // The first pass leaves each chunk's sum of squares here. The second finds a factor of the
  // learning rate, one of the gradients, and whether to skip the step.
  double* numbers;
  int64_t tensors, chunks;
  double lr, sign, beta1, beta2, log_beta1, log_beta2, eps, weight_decay;
  int64_t threads;  // of a CPU
  void* pool;
} job;

INLINE tensor tensor_of(const job* of, int64_t chunk) {
  int low = 0;
  for (int high = (int)of->tensors; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (of->table[middle].first_chunk <= chunk)
      low = middle;
    else
      high = middle;
  }
  return of->table[low];
}

INLINE uint32_t mixed(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x7feb352d;
  bits = (bits ^ bits >> 15) * 0x846ca68b;
  return bits ^ bits >> 16;
}

// Rounds away from zero with the chance that the dropped bits say, so that the mean is exact. It
// takes the lower 16 bits of `noise`, and gives a value that a type with so many `digits` holds.
INLINE real rounded(real value, int digits, uint32_t noise) {
#if !DOUBLES
  if (digits == 24 || value != value) return value;
  const uint32_t dropped = (1u << (24 - digits)) - 1;
  if (digits == 11 && fabsf(value) < 0x1p-14f) {  // float16's subnormals are 2 ** -24 apart
    const float steps = floorf(fabsf(value) * 0x1p24f + (float)(noise & dropped) * 0x1p-13f);
    return copysignf(steps * 0x1p-24f, value);
  }
  value = rl_float_of((rl_bits_of(value) + (noise & dropped)) & ~dropped);
#endif
  return value;
}

// What all of a chunk's elements share.
typedef struct {
  real gradient_factor, decay, first_rate, second_rate, step_size, root_correction, eps;
  uint32_t key;
} factors;

// The noise follows from the step, the tensor's number and the element's, and from nothing else.
INLINE factors factors_of(const job* of, tensor own, int64_t first) {
  const real step = *own.step;
  const double lr = of->lr * of->numbers[0];
  const factors found = {
      (real)(of->sign * of->numbers[1]),
      (real)(lr * of->weight_decay),
      (real)(1 - of->beta1),
      (real)(1 - of->beta2),
      (real)lr / -real_expm1(step * (real)of->log_beta1),
      1 / real_sqrt(-real_expm1(step * (real)of->log_beta2)),
      (real)of->eps,
      mixed(mixed(mixed((uint32_t)step) + (uint32_t)own.number) + (uint32_t)(first / CHUNK))};
  return found;
}

typedef struct {
  real weight, first, second, highest;
} element;

// `place` is the element's within its chunk.
INLINE element updated(element x, real gradient, factors by, uint32_t place) {
  gradient *= by.gradient_factor;
  x.first += by.first_rate * (gradient - x.first);
  const real kept = x.second - by.second_rate * x.second;  // NaN for one that overflowed
  x.second = (kept == kept ? kept : x.second) + by.second_rate * gradient * gradient;
  x.highest = AMSGRAD && x.highest > x.second ? x.highest : x.second;
  const real root = quick_sqrt(x.highest) * by.root_correction + by.eps;
  x.weight -= by.decay * x.weight + by.step_size * quick_divide(x.first, root);
  const uint32_t noise = mixed(by.key ^ place), more = noise * 0x9e3779b1 >> 16;
  const element stored = {
      rounded(x.weight, WEIGHT_DIGITS, noise), rounded(x.first, MOMENT_DIGITS, noise >> 16),
      rounded(x.second, MOMENT_DIGITS, more), rounded(x.highest, MOMENT_DIGITS, more)};
  return stored;
}

#if DOUBLES
#define narrow(type, value) (value)
#else
#define narrow(type, value) rl_from_float(type, value)
#endif

INLINE void update_one(tensor own, int64_t first, uint32_t place, factors by) {
  const int64_t i = first + place;
  const element old = {widen(own.weight[i]), widen(own.first[i]), widen(own.second[i]),
                       AMSGRAD ? widen(own.highest[i]) : 0};
  const element x = updated(old, widen(own.gradient[i]), by, place);
  own.weight[i] = narrow(W, x.weight);
  own.first[i] = narrow(M, x.first), own.second[i] = narrow(M, x.second);
  if (AMSGRAD) own.highest[i] = narrow(M, x.highest);
}
