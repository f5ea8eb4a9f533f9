// The gate, or with BACKWARD its derivative, where its argument has the two halves interleaved. A
// block takes a row. The source that includes this defines `Function` from a graph of gate.py.
//
// The backward finds its sums in `gated`, and leaves the weighted result there.
#include "vector.cuh"

__global__ void __launch_bounds__(BLOCK)
    gate_pairs(const Vector<T>* halves, Vector<T>* gated, const float* shares, Vector<T>* dhalves,
               float* dshares, int64_t vectors) {
  constexpr int kResults = BACKWARD ? 3 : 2;  // where they start, after the inputs
  const int64_t row = blockIdx.x;
  rl_wait_for_previous_kernel();
  rl_release_next_kernel();
  const float share = BACKWARD ? shares[row] : 0;
  float dshare = 0;
  for (int64_t at = row * vectors + threadIdx.x; at < (row + 1) * vectors; at += BLOCK) {
    Vector<T> pairs[] = {halves[2 * at], halves[2 * at + 1]}, own = {};
    if (BACKWARD) own = gated[at];
#pragma unroll
    for (int i = 0; i < LENGTH; ++i) {
      T& gate = pairs[2 * i / LENGTH].at[2 * i % LENGTH];
      T& up = pairs[(2 * i + 1) / LENGTH].at[(2 * i + 1) % LENGTH];
      float sum = own.at[i], values[kResults + 4] = {gate, up, share};
      Function::apply(&sum, nullptr, [&](int array) -> float& { return values[array]; }, 0);
      const float* results = values + kResults;
      gate = results[0], up = results[1], own.at[i] = results[BACKWARD ? 2 : 0];
      dshare += results[3];
    }
    gated[at] = own;
    if (BACKWARD) dhalves[2 * at] = pairs[0], dhalves[2 * at + 1] = pairs[1];
  }
  if (!BACKWARD) return;

  __shared__ float of_warps[BLOCK / 32];
#pragma unroll
  for (int bit = 16; bit > 0; bit /= 2) dshare += __shfl_xor_sync(~0u, dshare, bit);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = dshare;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < BLOCK / 32; ++warp) dshare += of_warps[warp];
  dshares[row] = dshare;
}
