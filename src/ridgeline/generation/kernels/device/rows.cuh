// The way from one product to the next: total = first(x) + residual, and y = second(total).
#pragma once
#include "operands.cuh"

struct Rows {
  Int tokens;
  const void* x;      // T, or several float matrices that add up to it
  const T* residual;  // may be null, and then so is `total`
  T* total;
  Norm first, second;
};

// A team of threads holds one row of WIDTH. The whole block has to run it.
template <int team, int parts = 1> class Row {
  static constexpr int kVectors = ceil_div(WIDTH, 8 * team);
  const Rows& rows;
  Vector first_weights[kVectors], second_weights[kVectors];
  float values[kVectors][8];

  static int column(int v) { return 8 * (v * team + threadIdx.x % team); }

  template <class Function> static void each_vector(Function function) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v)
      if (8 * team * (v + 1) <= WIDTH || column(v) < WIDTH) function(v);
  }

  template <class Function> void each(Function function) {
    each_vector([&](int v) {
#pragma unroll
      for (int i = 0; i < 8; ++i) function(values[v][i], v, i);
    });
  }

  // Each use has a slot of its own, so that one barrier is enough.
  template <int slot> static float mean(float x) {
    x = warp_sum(x);
    if constexpr (team > 32) {
      __shared__ float sums[THREADS / 32];
      if (ptx::lane() == 0) sums[threadIdx.x / 32] = x;
      __syncthreads();
      x = 0;
#pragma unroll
      for (int warp = 0; warp < team / 32; ++warp) x += sums[threadIdx.x / team * team / 32 + warp];
    }
    return x * (1.f / WIDTH);
  }

  template <int kind, int slot> void normalize(const Norm& norm, const Vector* weights) {
    if constexpr (kind & kCenter) {
      float sum = 0;
      each([&](float x, int, int) { sum += x; });
      const float center = mean<slot>(sum);
      each([&](float& x, int, int) { x -= center; });
    }
    if constexpr (kind & kNorm) {
      float squares = 0;
      each([&](float x, int, int) { squares += x * x; });
      const float factor = rsqrtf(mean<slot + 1>(squares) + norm.eps);
      each([&](float& x, int v, int i) {
        x *= kind & kWeight ? factor * (weights[v].at[i] + norm.offset) : factor;
        if (kind & kBias) x += norm.bias[column(v) + i];
      });
    }
  }

  void load(int v, int at) {
    if constexpr (parts > 1) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[v][i] = 0;
#pragma unroll
      for (int i = 0; i < 2 * parts; ++i) {
        const float* matrix = static_cast<const float*>(rows.x) + i / 2 * rows.tokens * WIDTH;
        const float4 part = *reinterpret_cast<const float4*>(matrix + at + i % 2 * 4);
        float* to = values[v] + i % 2 * 4;
        to[0] += part.x, to[1] += part.y, to[2] += part.z, to[3] += part.w;
      }
    } else {
      const Vector x = Vector::load(static_cast<const T*>(rows.x) + at);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[v][i] = x.at[i];
    }
  }

 public:
  // It reads only weights.
  explicit Row(const Rows& rows) : rows(rows) {
    each_vector([&](int v) {
      if (FIRST_NORM & kWeight) first_weights[v] = Vector::load(rows.first.weight + column(v));
      if (SECOND_NORM & kWeight) second_weights[v] = Vector::load(rows.second.weight + column(v));
    });
  }

  // Hands `take` each vector of y, after its column.
  template <class Take> void run(int token, bool writes_total, Take take) {
    const int start = token * WIDTH;
    Vector residual[kVectors] = {};
    if (rows.residual)
      each_vector([&](int v) { residual[v] = Vector::load(rows.residual + start + column(v)); });
    each_vector([&](int v) { load(v, start + column(v)); });

    normalize<FIRST_NORM, 0>(rows.first, first_weights);
    each([&](float& x, int v, int i) { x = T(x + residual[v].at[i]); });
    if (rows.total && writes_total)
      each_vector(
          [&](int v) { Vector::rounding(values[v]).store(rows.total + start + column(v)); });
    normalize<SECOND_NORM, 2>(rows.second, second_weights);
    each_vector([&](int v) { take(column(v), Vector::rounding(values[v])); });
  }
};
