// The summary behind softmax and cross entropy.
#pragma once
#include "ridgeline/ptx/math.cuh"
#include "skeleton.cuh"

namespace rows {

// For x <= 0. Its relative error grows with |x|, as the result stops mattering beside exp(0).
inline float exponential(float x) { return ptx::ex2(x * 1.44269504f); }

template <int n> Floats<n> exponential(const Floats<n>& x) {
  return map(x, [](float x) { return exponential(x); });
}

// The sum of exp(x - row_max). The row max starts finite, so that a run of -inf makes no NaN.
struct Exponentials {
  float row_max = -0x1.fffffep127f, total = 0;

  float total_below(float higher) const { return total * exponential(row_max - higher); }

  friend Exponentials operator+(const Exponentials& left, const Exponentials& right) {
    const float row_max = fmaxf(left.row_max, right.row_max);
    return {row_max, left.total_below(row_max) + right.total_below(row_max)};
  }

  template <int n> void add(const Floats<n>& x) {
    const float higher = fmaxf(row_max, largest(x));
    *this = {higher, total_below(higher) + sum(exponential(x - higher))};
  }
};

template <int lanes> Exponentials over_lanes(const Exponentials& own) {
  const float row_max =
      fold_lanes<lanes>(own.row_max, [](float a, float b) { return fmaxf(a, b); });
  return {row_max, sum_over_lanes<lanes>(own.total_below(row_max))};
}

}  // namespace rows
