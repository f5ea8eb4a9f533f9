// The first product of up to three adapters: scale * x @ a.T. A block takes one row of an `a`, and
// TOKENS tokens.
#include "operands.cuh"
#include "ridgeline/ptx/cp_async.cuh"

struct Adapter {
  Floats a;
  Int rank, first_row;
  Real scale;
  float* reduced;
};

struct Params {
  const T* x;
  Int tokens, width, rows;
  Adapter adapters[3];
};

inline void load(const Floats& a, int64_t at, float (&values)[8]) {
  if (a.is_wide) {
    const float4* from = static_cast<const float4*>(a.address(at));
    reinterpret_cast<float4*>(values)[0] = from[0], reinterpret_cast<float4*>(values)[1] = from[1];
    return;
  }
  const Vector narrow = Vector::load(static_cast<const T*>(a.address(at)));
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = narrow.at[i];
}

__global__ void __launch_bounds__(THREADS) decode_reduce(const __grid_constant__ Params p) {
  rl_release_next_kernel();
  const int place = blockIdx.x % p.rows, first = blockIdx.x / p.rows * TOKENS;
  const Adapter& own =
      p.adapters[(place >= p.adapters[1].first_row) + (place >= p.adapters[2].first_row)];
  const int row = place - own.first_row;
  const int64_t start = int64_t(row) * p.width;
  for (int column = 8 * threadIdx.x; column < p.width; column += 8 * THREADS)
    ptx::prefetch_l2(own.a.address(start + column));
  rl_wait_for_previous_kernel();

  float sums[TOKENS] = {};
#pragma unroll 2
  for (int column = 8 * threadIdx.x; column < p.width; column += 8 * THREADS) {
    alignas(16) float a[8];
    load(own.a, start + column, a);
#pragma unroll
    for (int t = 0; t < TOKENS; ++t) {
      const Vector x = Vector::load(p.x + min(first + t, p.tokens - 1) * p.width + column);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[t] += a[i] * x.at[i];
    }
  }

  __shared__ float of_warps[TOKENS][THREADS / 32];
#pragma unroll
  for (int t = 0; t < TOKENS; ++t) {
    const float sum = warp_sum(sums[t]);
    if (ptx::lane() == 0) of_warps[t][threadIdx.x / 32] = sum;
  }
  __syncthreads();
  const int token = first + threadIdx.x;
  if (threadIdx.x >= TOKENS || token >= p.tokens) return;
  float sum = 0;
  for (const float part : of_warps[threadIdx.x]) sum += part;
  own.reduced[token * own.rank + row] = own.scale * sum;
}
