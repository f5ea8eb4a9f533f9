// The small kernels before and after the main loops. PASS names the one to compile.
#pragma once
#include "statistics.cuh"

namespace sdpa {

// Which row of which array of `heads` a thread has, and its place among the row's `threads`.
struct Row {
  int item, token, head, place;
  bool is_real;

  Row(const Params& p, unsigned tokens, unsigned heads, int threads) {
    const int64_t thread = int64_t(blockIdx.x) * THREADS + threadIdx.x;
    is_real = thread / threads < p.items * tokens * heads;
    const unsigned row = is_real ? thread / threads : 0;
    item = row / heads / tokens, token = row / heads % tokens, head = row % heads;
    place = thread % threads;
  }
};

inline void store_piece(T* target, const float (&x)[8], float factor) {
  const auto word = [&](int i) { return pack<T>(x[i] * factor, x[i + 1] * factor); };
  *reinterpret_cast<uint4*>(target) = {word(0), word(2), word(4), word(6)};
}

inline void load_floats(float (&x)[8], const float* source) {
  const float4 low = reinterpret_cast<const float4*>(source)[0];
  const float4 high = reinterpret_cast<const float4*>(source)[1];
  x[0] = low.x, x[1] = low.y, x[2] = low.z, x[3] = low.w;
  x[4] = high.x, x[5] = high.y, x[6] = high.z, x[7] = high.w;
}

// Joins the results for the parts of the keys, each by its share of the softmax's denominator.
inline void merge_parts(const Params& p) {
  const Row row(p, p.tokens, p.heads, VALUE_WIDTH / 8);
  if (!row.is_real) return;
  const int first = row.head * p.parts;
  float top = -1e38f, total = 0, sums[8] = {};
#pragma unroll 16
  for (int head = first; head < first + int(p.parts); ++head) {
    float part[8];
    load_floats(part, p.out_parts.at(row.item, row.token, head) + 8 * row.place);
    const float lse = *p.lse_parts.at(row.item, row.token, head) * kLog2e, higher = fmaxf(top, lse);
    const float shrink = ex2(top - higher), share = ex2(lse - higher);
    top = higher, total = total * shrink + share;
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] = sums[i] * shrink + share * part[i];
  }
  store_piece(p.out.at(row.item, row.token, row.head) + 8 * row.place, sums,
              total == 0 ? 0 : 1 / total);
  if (row.place == 0) *p.lse.at(row.item, row.token, row.head) = (top + __log2f(total)) / kLog2e;
}

// For a fused backward. Otherwise the gradient of the queries leaves them.
inline void take_statistics(const Params& p) {
  const Row row(p, p.tokens, p.heads, 4);
  const Statistics statistics = statistics_of(p, row.item, row.token, row.head);
  if (row.is_real) *p.statistics_at(row.item, row.token, row.head) = statistics;
}

// A bad range added nothing to the sums, but its results, and so its deltas, are NaN.
inline void round_dq(const Params& p) {
  const Row row(p, p.tokens, p.heads, WIDTH / 8);
  if (!row.is_real) return;
  float sums[8];
  load_floats(sums, p.dq_sums_at(row.item, row.token, row.head, row.place / 8) +
                        (row.place % 8 ^ row.token % 4) * 8);
  const float poison = 0 * p.statistics_at(row.item, row.token, row.head)->delta;
  store_piece(p.dq.at(row.item, row.token, row.head) + 8 * row.place, sums, p.scale + poison);
}

// Adds up the gradients of the keys and the values over the parts of each group.
inline void add_parts(const Params& p) {
  const Row row(p, p.keys, p.key_heads, (WIDTH + VALUE_WIDTH) / 8);
  if (!row.is_real) return;
  const bool of_k = row.place < WIDTH / 8;
  const Heads<T>&parts = of_k ? p.dk_parts : p.dv_parts, &whole = of_k ? p.dk : p.dv;
  const int column = 8 * row.place - (of_k ? 0 : WIDTH), first = row.head * p.parts;
  float sums[8] = {};
#pragma unroll 4
  for (int head = first; head < first + int(p.parts); ++head) {
    const Piece piece =
        *reinterpret_cast<const Piece*>(parts.at(row.item, row.token, head) + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += piece.elements[i];
  }
  store_piece(whole.at(row.item, row.token, row.head) + column, sums, 1);
}

// A block for each head. A sink is a key whose weight has a gradient of 0.
inline void sum_dsinks(const Params& p) {
  __shared__ float of_warps[THREADS / 32];
  const float sink = p.sinks.real(blockIdx.x) * kLog2e;
  const unsigned tokens = p.tokens, rows = p.items * tokens;
  float sum = 0;
#pragma unroll 4
  for (unsigned row = threadIdx.x; row < rows; row += THREADS) {
    const Statistics statistics = *p.statistics_at(row / tokens, row % tokens, blockIdx.x);
    sum -= ex2(sink - statistics.lse) * statistics.delta;
  }
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) sum += __shfl_xor_sync(~0u, sum, bit);
  if (lane() == 0) of_warps[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x) return;
  for (int warp = 1; warp < THREADS / 32; ++warp) sum += of_warps[warp];
  p.dsinks[blockIdx.x] = sum;
}

}  // namespace sdpa

__global__ void __launch_bounds__(THREADS) KERNEL(const __grid_constant__ Params p) {
  sdpa::begin();
  sdpa::PASS(p);
}
