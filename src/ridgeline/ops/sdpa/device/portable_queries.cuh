// The portable main loop over the keys, for a tile of queries: the forward, or the queries'
// gradient.
#pragma once
#include "gradients.cuh"
#include "portable.cuh"
#include "softmax.cuh"

namespace sdpa {

struct Shared {
  Tile<ROWS, WIDTH> q;
#if BACKWARD
  Tile<ROWS, VALUE_WIDTH> dout;
#endif
  Tile<COLUMNS, WIDTH> k[2];
  Tile<COLUMNS, VALUE_WIDTH> v[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

}  // namespace sdpa

__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) KERNEL(const __grid_constant__ Params p) {
  using namespace sdpa;
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  begin();
  const Job job = Schedule(p).of_queries(blockIdx.x);
  if (!job.exists()) return;

  const auto load_queries = [&](auto& tile, const Heads<T>& array) {
    load(tile, array.data, [&](int row) -> const T* {
      const Query query(p, job, row);
      return query.is_real ? array.at(job.item, query.token, query.head) : nullptr;
    });
  };
  constexpr int kRuns = ROWS / (THREADS / 2);  // of 16 rows, for each warp
  const int first_row = 16 * kRuns * warp_index();
  load_queries(shared.q, p.q);
#if BACKWARD
  load_queries(shared.dout, p.dout);
  QueryGradient rows[kRuns];
#else
  Softmax rows[kRuns];
#endif
#pragma unroll
  for (int run = 0; run < kRuns; ++run) rows[run] = {p, job, first_row + 16 * run};
  Sums<BACKWARD ? WIDTH : VALUE_WIDTH> sums[kRuns];
  clear(sums);

  const auto load_keys = [&](int step, int stage) {
    const int column = job.column + step * COLUMNS, count = job.band.columns - column;
    load(shared.k[stage], p.k, job.item, job.first_key + column, job.key_head, count);
    load(shared.v[stage], p.v, job.item, job.first_key + column, job.key_head, count);
  };
  in_two_stages(job.steps, load_keys, [&](int step, int stage) {
    const int column = job.column + step * COLUMNS;
    if (rows[0].mask.hides_all(column)) return;
    Logits logits[kRuns];
    Words words[kRuns];
    multiply(logits, shared.q, first_row, shared.k[stage]);
#if BACKWARD
    Logits dweights[kRuns];
    multiply(dweights, shared.dout, first_row, shared.v[stage]);
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      rows[run].differentiate(p, logits[run], dweights[run], column, words[run]);
    accumulate(sums, words, shared.k[stage]);
#else
#pragma unroll
    for (int run = 0; run < kRuns; ++run) rows[run].weigh(p, logits[run], column, !step, sums[run], words[run]);
    accumulate(sums, words, shared.v[stage]);
#endif
  });
#pragma unroll
  for (int run = 0; run < kRuns; ++run) rows[run].store(p, sums[run]);
}
