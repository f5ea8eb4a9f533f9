// What the kernels of a decoding step share. Each field of their arguments takes 8 bytes.
//
// A kernel lets the next one start at once. Before it waits for the previous one, it loads what no
// kernel of the step writes: weights, and the keys and values of earlier tokens.
#pragma once
#include "ridgeline/ptx/elements.cuh"
#include "ridgeline/ptx/warp.cuh"

template <class Value> struct alignas(8) Word {
  Value value;
  operator Value() const { return value; }
};
using Int = Word<int>;
using Real = Word<float>;

// Eight elements in 16 bytes.
struct alignas(16) Vector {
  T at[8];

  static Vector load(const T* from) {
    const uint4 words = *reinterpret_cast<const uint4*>(from);
    return reinterpret_cast<const Vector&>(words);
  }
  static Vector rounding(const float (&values)[8]) {
    Vector rounded;
#pragma unroll
    for (int i = 0; i < 8; ++i) rounded.at[i] = values[i];
    return rounded;
  }
  void store(void* to) const { *static_cast<uint4*>(to) = reinterpret_cast<const uint4&>(*this); }
};

// An array of T or of float.
struct Floats {
  const void* data;
  Int is_wide;

  float operator[](int64_t at) const {
    return is_wide ? static_cast<const float*>(data)[at] : float(static_cast<const T*>(data)[at]);
  }
  const void* address(int64_t at) const {
    return static_cast<const char*>(data) + at * (is_wide ? sizeof(float) : sizeof(T));
  }
};

// A kernel is compiled for what its norms have, which is a sum of these.
enum { kNorm = 1, kCenter = 2, kWeight = 4, kBias = 8 };

struct Norm {
  const T *weight, *bias;
  Real eps, offset;
};

inline float warp_sum(float x) {
#pragma unroll
  for (int apart = 16; apart; apart /= 2) x += __shfl_xor_sync(~0u, x, apart);
  return x;
}

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
