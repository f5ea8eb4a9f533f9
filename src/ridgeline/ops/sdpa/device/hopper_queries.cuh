// Hopper's main loop over the keys, for a tile of queries: the forward, or the queries' gradient.
//
// A step starts its own logits together with the sums of the step before, even if that belonged to
// the job before. So the tensor cores do not drain between jobs.
#pragma once
#include "gradients.cuh"
#include "hopper.cuh"
#include "softmax.cuh"

// A call among the wgmmas would serialize them.
#define INLINE __attribute__((always_inline))

namespace sdpa {

struct Queries {
  Tile<64, WIDTH> q;
#if BACKWARD
  Tile<64, VALUE_WIDTH> dout;
#endif
};

struct Shared {
  Queries queries[kConsumers][ROW_STAGES];
  Tile<COLUMNS, WIDTH> k[STAGES];
  Tile<COLUMNS, VALUE_WIDTH> v[VALUE_STAGES];
  Ring<ROW_STAGES> of_queries[kConsumers];
  Ring<STAGES> of_k;
  Ring<VALUE_STAGES> of_v;
  Jobs jobs;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

template <class Tile, int depth>
void load_columns(const TensorMap& map, const Heads<T>& array, const Job& job,
                  Writer<depth>& writer, Tile (&tiles)[depth]) {
  const int end = job.column + job.steps * COLUMNS;
  const Source source(map, array, job.item, job.first_key, job.key_head, job.band.columns);
#pragma unroll 1
  for (int column = job.column; column < end; column += COLUMNS) {
    const auto stage = writer.acquire(sizeof(Tile));
    source.load(tiles[stage.number], column, 0, stage.full);
  }
}

// Keeps the memory busy while the kernel before this one ends. L2 sees what that still writes, but
// ranges could not be read yet.
inline void prefetch_columns(const Maps& maps, const Params& p) {
  if (p.offsets.dtype || p.key_start.dtype || p.key_end.dtype || p.query_start.dtype) return;
  const Job job = Schedule(p).of_queries(blockIdx.x);
  const Source k(maps.k, p.k, job.item, job.first_key, job.key_head, job.band.columns);
  const Source v(maps.v, p.v, job.item, job.first_key, job.key_head, job.band.columns);
#pragma unroll 1
  for (int step = 0; step < min(job.steps, PREFETCHED); ++step) {
    const int column = job.column + step * COLUMNS;
    k.prefetch(WIDTH, column, 0), v.prefetch(VALUE_WIDTH, column, 0);
  }
}

inline void load_queries(const Maps& maps, const Params& p, Shared& shared) {
  Ring<ROW_STAGES>::State state;
  shared.jobs.for_each<true>([&](const Job& job) {
    const auto source = [&](const TensorMap& map, const Heads<T>& array) {
      return Source(map, array, job.item, job.first_query, job.head(p) - job.member, job.band.rows);
    };
#pragma unroll 1
    for (int token = job.row; token < job.row + kTokens; token += kTokensOf64) {
      if (ROW_STAGES == 1) source(maps.q, p.q).prefetch(WIDTH, token, job.member);
#if BACKWARD
      source(maps.out, p.out).prefetch(VALUE_WIDTH, token, job.member);
      if (ROW_STAGES == 1) source(maps.dout, p.dout).prefetch(VALUE_WIDTH, token, job.member);
#endif
    }
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      Mbarrier& full = shared.of_queries[consumer].producer_acquire(state);
      Queries& tiles = shared.queries[consumer][state.stage];
      const int token = job.row + consumer * kTokensOf64;
      full.arrive_expect_tx(sizeof tiles);
      source(maps.q, p.q).load(tiles.q, token, job.member, full);
#if BACKWARD
      source(maps.dout, p.dout).load(tiles.dout, token, job.member, full);
#endif
    }
    state.advance();
  });
}

#if BACKWARD
using Rows = QueryGradient;
#else
using Rows = Softmax;
#endif

__forceinline__ void consume(const Params& p, Shared& shared, int consumer, int warp) {
  const Turns turns(consumer);
  Reader<Jobs::kDepth, true> jobs(shared.jobs.ring);
  Reader<ROW_STAGES> queries(shared.of_queries[consumer]);
  Reader<STAGES> k(shared.of_k);
  Reader<VALUE_STAGES> v(shared.of_v);
  Rows rows;
  int column, steps_left;
  Sums<BACKWARD ? WIDTH : VALUE_WIDTH> sums;
  clear(sums);
  Words words;  // what the last step left to be added to the sums

  const auto take_job = [&]() INLINE {
    const Job& job = shared.jobs.jobs[jobs.wait()];
    steps_left = uniform(job.steps), column = uniform(job.column);
    if (steps_left < 0) return false;
    rows = Rows(p, job, 64 * consumer + 16 * warp);
    queries.wait();
    return true;
  };

  // The words weight the values, or in the backward the keys.
#if BACKWARD
  auto& weighted = k;
  const auto last_tile = [&]() INLINE -> auto& { return shared.k[k.oldest()]; };
#else
  auto& weighted = v;
  const auto last_tile = [&]() INLINE -> auto& { return shared.v[v.wait()]; };
#endif

  const auto step = [&](bool starts, bool adds) INLINE {
    const Queries& own = shared.queries[consumer][queries.oldest()];
    const auto& keys = shared.k[k.wait()];
    const auto* earlier = adds ? &last_tile() : nullptr;
    Logits logits;
    turns.wait();
    if (adds) start_sums(sums, words, *earlier);
    start_logits(logits, own.q, 0, keys);
    if (!BACKWARD) turns.pass();
    if (adds) finish<1>(sums, words), weighted.release();
#if BACKWARD
    Logits dweights;
    start_logits(dweights, own.dout, 0, shared.v[v.wait()]);
    turns.pass();
    finish<0>(logits, dweights), v.release();
    if (--steps_left == 0) queries.release();
    rows.differentiate(p, logits, dweights, column, words);
#else
    finish<0>(logits), k.release();
    if (--steps_left == 0) queries.release();
    rows.weigh(p, logits, column, starts, sums, words);
#endif
    column += COLUMNS;
  };

  if (!take_job()) return;
  step(true, false);
  for (;;) {
    while (steps_left) step(false, true);
    const Rows ending = rows;
    if (!take_job()) break;
    step(true, true);
    ending.store(p, sums);
    jobs.release();
    clear(sums);
  }
  start_sums(sums, words, last_tile());
  finish<0>(sums);
  rows.store(p, sums);
}

}  // namespace sdpa

__global__ void __launch_bounds__(THREADS, 1)
    KERNEL(const __grid_constant__ Maps maps, const __grid_constant__ Params p) {
  using namespace sdpa;
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < sizeof(Maps) / sizeof(TensorMap)) prefetch_tensormap((&maps.q)[threadIdx.x]);
  for (auto& ring : shared.of_queries) ring.init(1, 4);
  shared.of_k.init(1, kConsumerWarps), shared.of_v.init(1, kConsumerWarps), shared.jobs.init(2);
  if (PREFETCHED && threadIdx.x == 96) prefetch_columns(maps, p);
  begin();
  const Schedule schedule(p);
  const auto load = [&](int warp) {
    if (!elect_sync()) return;
    if (warp == 0) {
      Writer<STAGES> writer(shared.of_k);
      shared.jobs.deal(
          p, [&](int number) { return schedule.of_queries(number); },
          [&](const Job& job) { load_columns(maps.k, p.k, job, writer, shared.k); });
    } else if (warp == 1) {
      Writer<VALUE_STAGES> writer(shared.of_v);
      shared.jobs.for_each<true>(
          [&](const Job& job) { load_columns(maps.v, p.v, job, writer, shared.v); });
    } else if (warp == 2) {
      load_queries(maps, p, shared);
    }
  };
  specialize(load, [&](int consumer, int warp) { consume(p, shared, consumer, warp); });
}
