// The portable main loop over the queries, for a tile of keys: the gradients of the keys and the
// values. With ROLES, a head is too wide for a warp to hold both, and half the warps make each.
// If FUSED, it also adds each step's share of the queries' gradient to sums in global memory.
#pragma once
#include "gradients.cuh"
#include "portable.cuh"
#include "ridgeline/ptx/red.cuh"

namespace sdpa {

struct Shared {
  Tile<ROWS, WIDTH> k;
  Tile<ROWS, VALUE_WIDTH> v;
  Tile<COLUMNS, WIDTH> q[2];
  Tile<COLUMNS, VALUE_WIDTH> dout[2];
#if FUSED
  Tile<ROWS, COLUMNS> dlogits;
#endif
  ColumnStatistics statistics[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

constexpr int kWarps = THREADS / 32 / (1 + ROLES), kRuns = ROWS / 16 / kWarps;

#if FUSED
// It takes every warp's gradients of the logits. A warp then makes some columns for 32 queries.
inline void add_share(const Params& p, const Job& job, Shared& shared,
                      const Words (&dlogits)[kRuns], int column, int head) {
  constexpr int kAcross = kWarps / (COLUMNS / 32), kPieces = WIDTH / 8 / kAcross;
  static_assert(kPieces % 2 == 0);
  const int warp = warp_index(), first = warp / kAcross * 32,
            first_piece = warp % kAcross * kPieces;
#pragma unroll
  for (int i = 0; i < kRuns * COLUMNS / 4; ++i) {
    const int run = i / (COLUMNS / 4), piece = i % (COLUMNS / 4) / 2, half = i % 2;
    const int row = 16 * (kRuns * warp + run) + 8 * half + lane() / 4;
    uint32_t* words = reinterpret_cast<uint32_t*>(&shared.dlogits);
    words[swizzled(row, piece) / 4 + lane() % 4] = dlogits[run][piece / 2][piece % 2 * 2 + half];
  }
  __syncthreads();
  float sums[2][4 * kPieces];
  clear(sums);
#pragma unroll
  for (int key = 0; key < ROWS; key += 16) {
    uint32_t a[2][4], b[4];
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const int piece = first / 8 + 2 * run + lane() / 8 % 2;
      ldmatrix<true>(shared.dlogits.address(lane() / 16 * 8 + lane() % 8, piece) + 128 * key,
                     a[run]);
    }
#pragma unroll
    for (int piece = 0; piece < kPieces; piece += 2) {
      ldmatrix<true>(shared.k.address(lane() % 16, first_piece + piece + lane() / 16) + 128 * key,
                     b);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        mma_sync<T>(&sums[i / 2][4 * (piece + i % 2)], a[i / 2], b + i % 2 * 2);
    }
  }
  const int query = column + first + lane() / 4, token = job.first_query + query;
  float* target = p.dq_sums_at(job.item, token, head, first_piece / 8) + lane() % 4 * 2;
#pragma unroll
  for (int row = 0; row < 32; row += 8) {
    if (query + row >= job.band.columns) break;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const float* pair = &sums[row / 16][4 * piece + row / 8 % 2 * 2];
      red_add(target + 64 * row + ((first_piece + piece) % 8 ^ token % 4) * 8, pair[0], pair[1]);
    }
  }
}
#endif

template <bool of_v, bool of_k> void run(const Params& p, const Job& job, Shared& shared) {
  const int first_row = 16 * kRuns * (warp_index() % kWarps);
  KeyGradient<16 * kRuns> rows[kRuns];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) rows[run] = {job, first_row + 16 * run};
  Sums<WIDTH> dk[kRuns];
  Sums<VALUE_WIDTH> dv[kRuns];
  clear(dk), clear(dv);

  const unsigned heads = unsigned(p.group) / unsigned(p.parts);
  const auto load_queries = [&](int step, int stage) {
    const int column = column_of(job.column, job.steps, step / heads),
              head = job.head(p) + step % heads;
    const int token = job.first_query + column, count = job.band.columns - column;
    load(shared.q[stage], p.q, job.item, token, head, count);
    load(shared.dout[stage], p.dout, job.item, token, head, count);
    shared.statistics[stage].load<THREADS>(p, job, column, head, threadIdx.x);
  };
  in_two_stages(job.steps * heads, load_queries, [&](int step, int stage) {
    const int column = column_of(job.column, job.steps, step / heads);
    if (!FUSED && rows[0].mask.hides_all(column)) return;
    Logits weights[kRuns], dweights[kRuns];
    Words words[kRuns];
    const auto of = shared.statistics[stage].reader(lane() % 4);
    multiply(weights, shared.k, first_row, shared.q[stage]);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) to_logits(p, rows[run].mask, column, weights[run]);
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      backward<true, false>(p, of, weights[run], dweights[run], words[run], words[run]);
    if (of_v) accumulate(dv, words, shared.dout[stage]);
    if (!of_k) return;
    multiply(dweights, shared.v, first_row, shared.dout[stage]);
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      backward<false, true>(p, of, weights[run], dweights[run], words[run], words[run]);
    accumulate(dk, words, shared.q[stage]);
#if FUSED
    add_share(p, job, shared, words, column, job.head(p) + step % heads);
#endif
  });
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    if (of_v) rows[run].store<VALUE_WIDTH>(p, p.dv_parts, dv[run], 1);
    if (of_k) rows[run].store<WIDTH>(p, p.dk_parts, dk[run], p.scale);
  }
}

}  // namespace sdpa

__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) KERNEL(const __grid_constant__ Params p) {
  using namespace sdpa;
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  begin();
  const Job job = Schedule(p).of_keys(blockIdx.x);
  if (!job.exists()) return;
  if (job.steps) {
    load(shared.k, p.k, job.item, job.first_key + job.row, job.key_head, job.band.rows - job.row);
    load(shared.v, p.v, job.item, job.first_key + job.row, job.key_head, job.band.rows - job.row);
  }
  if (ROLES && warp_index() >= kWarps)
    run<!ROLES, true>(p, job, shared);
  else
    run<true, !ROLES>(p, job, shared);
}
