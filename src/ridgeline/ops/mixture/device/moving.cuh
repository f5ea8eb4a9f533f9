// Moves rows between the tokens' order and the experts'. A thread has LENGTH columns of one token.
// With SUMS, the token's row is the sum of those at its places, in order. Otherwise it is copied to
// each of them, so that it is read only once.
#include "vector.cuh"

constexpr int kTogether = 4;  // rows whose loads overlap

__global__ void __launch_bounds__(BLOCK)
    move_pairs(const Vector<T>* source, const int* places, const float* shares, Vector<R>* target,
               int64_t tokens, int64_t chosen, int64_t vectors) {
  const int64_t index = int64_t(blockIdx.x) * BLOCK + threadIdx.x;
  const int64_t token = index / vectors, column = index - token * vectors;
  rl_wait_for_previous_kernel();
  rl_release_next_kernel();
  if (token >= tokens) return;
  places += token * chosen;
#if SUMS
  float sums[LENGTH] = {};
  for (int first = 0; first < chosen; first += kTogether) {
    int own[kTogether];
    float factors[kTogether];
    Vector<T> rows[kTogether] = {};
#pragma unroll
    for (int j = 0; j < kTogether; ++j) own[j] = first + j < chosen ? places[first + j] : ELSEWHERE;
#pragma unroll
    for (int j = 0; j < kTogether; ++j) {
      factors[j] = own[j] == INVALID ? __int_as_float(0x7fc00000) : 1;
      if (own[j] >= 0) rows[j] = source[own[j] * vectors + column];
      if (IS_WEIGHTED && own[j] >= 0) factors[j] = shares[own[j]];
    }
#pragma unroll
    for (int j = 0; j < kTogether; ++j) {
#pragma unroll
      for (int i = 0; i < LENGTH; ++i) sums[i] += factors[j] * float(rows[j].at[i]);
    }
  }
  Vector<R> total;
#pragma unroll
  for (int i = 0; i < LENGTH; ++i) total.at[i] = R(sums[i]);
  target[index] = total;
#else
  const Vector<T> row = source[index];
#pragma unroll 4
  for (int j = 0; j < chosen; ++j) {
    if (const int place = places[j]; place >= 0) target[place * vectors + column] = row;
  }
#endif
}
