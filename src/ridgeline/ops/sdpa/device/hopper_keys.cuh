// Hopper's main loop over the queries, for a tile of keys: the gradients of the keys and the
// values.
//
// With ROLES, a head is too wide for one warpgroup to hold both. Two then share 64 keys: one makes
// the weights and the values' gradient, and hands the weights to the other.
// If FUSED, it also adds each step's share of the queries' gradient to sums in global memory.
#pragma once
#include "gradients.cuh"
#include "hopper.cuh"
#if FUSED
#include "hopper_fused.cuh"
#endif

namespace sdpa {

struct Shared {
  struct Keys {
    Tile<ROWS, WIDTH> k;
    Tile<ROWS, VALUE_WIDTH> v;
  } keys[ROW_STAGES];
  struct Queries {
    Tile<COLUMNS, WIDTH> q;
    Tile<COLUMNS, VALUE_WIDTH> dout;
  } queries[STAGES];
#if FUSED
  QueryShares::Tiles shares;
  Ring<2> of_shares;
#elif ROLES
  float4 weights[2][kLogits / 4][128];
  Ring<2> of_weights;
#endif
  ColumnStatistics statistics[STAGES];
  Ring<ROW_STAGES> of_keys;
  Ring<STAGES> of_queries;
  Jobs jobs;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Named barriers from `first` on, one for each stage that threads themselves write and read. On an
// mbarrier a warp arrives as one, which racecheck cannot follow.
template <int first, int depth, int threads> class Gates {
  typename Ring<depth>::State next_;

 public:
  unsigned wait() {
    const unsigned stage = next_.stage;
    named_barrier_sync(first + stage, threads), next_.advance();
    return stage;
  }
  void open() { named_barrier_arrive(first + next_.stage, threads), next_.advance(); }
  void open_all() {
    for (int stage = 0; stage < depth; ++stage) open();
  }
};
using StatisticsRead = Gates<1 + kConsumers, STAGES, 128 * kConsumers + 32>;

// Calls `work` with each step's first query, and with the head's number in the job.
template <class Work> void walk(const Params& p, int first, int steps, Work work) {
  const int heads = unsigned(p.group) / unsigned(p.parts);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
#pragma unroll 1
    for (int head = 0; head < heads; ++head) work(column_of(first, steps, step), head);
  }
}

inline void load_queries(const Maps& maps, const Params& p, const Schedule& schedule,
                         Shared& shared) {
  Writer<STAGES> writer(shared.of_queries);
  const auto load = [&](const Job& job) {
    const Source q(maps.q, p.q, job.item, job.first_query, job.head(p), job.band.columns);
    const Source dout(maps.dout, p.dout, job.item, job.first_query, job.head(p), job.band.columns);
    walk(p, job.column, job.steps, [&](int column, int head) {
      const auto stage = writer.acquire(sizeof(Shared::Queries));
      q.load(shared.queries[stage.number].q, column, head, stage.full);
      dout.load(shared.queries[stage.number].dout, column, head, stage.full);
    });
  };
  shared.jobs.deal(p, [&](int number) { return schedule.of_keys(number); }, load);
}

inline void load_statistics(const Params& p, Shared& shared) {
  StatisticsRead read;
  shared.jobs.for_each<false>([&](const Job& job) {
    walk(p, job.column, job.steps, [&](int column, int head) {
      const unsigned stage = read.wait();
      shared.statistics[stage].load<32>(p, job, column, job.head(p) + head, lane());
      shared.of_queries.full[stage].cp_async_arrive_noinc();
    });
  });
}

inline void load_keys(const Maps& maps, const Params& p, Shared& shared) {
  Writer<ROW_STAGES> writer(shared.of_keys);
  shared.jobs.for_each<true>([&](const Job& job) {
    if (!job.steps) return;
    const Source k(maps.k, p.k, job.item, job.first_key, job.key_head, job.band.rows);
    const Source v(maps.v, p.v, job.item, job.first_key, job.key_head, job.band.rows);
    if (ROW_STAGES == 1) k.prefetch(WIDTH, job.row, 0), v.prefetch(VALUE_WIDTH, job.row, 0);
    const auto stage = writer.acquire(sizeof(Shared::Keys));
    k.load(shared.keys[stage.number].k, job.row, 0, stage.full);
    v.load(shared.keys[stage.number].v, job.row, 0, stage.full);
  });
}

#if ROLES
// Thread i of one warpgroup has the same places in the tile as thread i of the other.
class Handover {
  Shared& shared_;
  Writer<2> writer_;
  Reader<2, true> reader_;

 public:
  explicit Handover(Shared& shared)
      : shared_(shared), writer_(shared.of_weights), reader_(shared.of_weights) {}

  void give(const Logits& x) {
    const auto stage = writer_.acquire();
    auto& places = shared_.weights[stage.number];
#pragma unroll
    for (int i = 0; i < kLogits; i += 4)
      places[i / 4][threadIdx.x % 128] = {x[i], x[i + 1], x[i + 2], x[i + 3]};
    stage.full.arrive();
  }

  void take(Logits& x) {
    const auto& places = shared_.weights[reader_.wait()];
#pragma unroll
    for (int i = 0; i < kLogits; i += 4) {
      const float4 four = places[i / 4][threadIdx.x % 128];
      x[i] = four.x, x[i + 1] = four.y, x[i + 2] = four.z, x[i + 3] = four.w;
    }
    reader_.release();
  }
};
#endif

template <bool of_v, bool of_k>
void consume(const Params& p, Shared& shared, int consumer, int warp) {
  const int first_row = ROLES ? 0 : 64 * consumer;
  const int place = kept(lane() % 4);
  const Turns turns(consumer);
  Reader<ROW_STAGES> keys(shared.of_keys);
  Reader<STAGES> queries(shared.of_queries);
  StatisticsRead read;
  read.open_all();
#if FUSED
  QueryShares shares(shared.shares, shared.of_shares, consumer, warp);
#elif ROLES
  Handover handover(shared);
#endif
  shared.jobs.for_each<false>([&](const Job& job) {
    const KeyGradient<64> rows(job, first_row + 16 * warp);
    const int steps = uniform(job.steps);
    const Shared::Keys& own = shared.keys[steps ? keys.wait() : 0];
#if FUSED
    shares.begin_job(p, job);
#endif
    Sums<WIDTH> dk;
    Sums<VALUE_WIDTH> dv;
    clear(dk), clear(dv);
    walk(p, uniform(job.column), steps, [&](int column, int head) {
      const unsigned stage = queries.wait();
      if (!FUSED && !ROLES && rows.mask.hides_all(column)) {
        turns.wait(), turns.pass(), read.open(), queries.release();
        return;
      }
      const Shared::Queries& tiles = shared.queries[stage];
      Logits weights, dweights;
      Words words, dwords;
      if (of_v) start_logits(weights, own.k, first_row, tiles.q);
      if (of_k) start_logits(dweights, own.v, first_row, tiles.dout);
      turns.wait();
#if FUSED
      shares.make_room();
#elif ROLES
      if (of_k) handover.take(weights);
#endif
      if constexpr (of_k) finish<0>(dweights);
      if constexpr (of_v) finish<0>(weights), to_logits(p, rows.mask, column, weights);
      const auto of = shared.statistics[stage].reader(place);
#if FUSED
      // A slab at a time, or ptxas would read all the statistics at once, and spill them.
      backward<true, true, 0, 32>(p, of, weights, dweights, words, dwords), shares.give(dwords, 0);
      if (COLUMNS > 64)
        backward<true, true, 32>(p, of, weights, dweights, words, dwords), shares.give(dwords, 1);
#else
      backward<of_v, of_k>(p, of, weights, dweights, words, dwords);
#endif
      turns.pass();
      if (of_v) start_sums<VALUE_WIDTH>(dv, words, tiles.dout);
#if FUSED
      Sums<64> dq;
      shares.start(dq, own.k);
#endif
      if (of_k) start_sums<WIDTH>(dk, dwords, tiles.q);
#if FUSED
      shares.end_step(p, dq, column, head);
#elif ROLES
      if (of_v) handover.give(weights);
#endif
      if constexpr (of_v) finish<0>(dv, words);
      if constexpr (of_k) finish<0>(dk, dwords);
      read.open(), queries.release();
    });
#if FUSED
    if (steps) shares.end_job(p, own.k);
#endif
    if (steps) keys.release();
    if (of_v) rows.store<VALUE_WIDTH>(p, p.dv_parts, dv, 1);
    if (of_k) rows.store<WIDTH>(p, p.dk_parts, dk, p.scale);
  });
  if (FUSED) tma_store_wait_group<0>();
}

}  // namespace sdpa

__global__ void __launch_bounds__(THREADS, 1)
    KERNEL(const __grid_constant__ Maps maps, const __grid_constant__ Params p) {
  using namespace sdpa;
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < sizeof(Maps) / sizeof(TensorMap)) prefetch_tensormap((&maps.q)[threadIdx.x]);
  shared.of_keys.init(1, kConsumerWarps), shared.of_queries.init(1 + 32, kConsumerWarps);
  shared.jobs.init(32 + 1);
#if FUSED
  shared.of_shares.init(kConsumerWarps, kConsumerWarps);
#elif ROLES
  shared.of_weights.init(128, 128);
#endif
  begin();
  const Schedule schedule(p);
  const auto load = [&](int warp) {
    if (warp == 1) return load_statistics(p, shared);
    if (!elect_sync()) return;
    if (warp == 0) load_queries(maps, p, schedule, shared);
    if (warp == 2) load_keys(maps, p, shared);
  };
  specialize(load, [&](int consumer, int warp) {
    if (ROLES && consumer == 1)
      consume<!ROLES, true>(p, shared, consumer, warp);
    else
      consume<true, !ROLES>(p, shared, consumer, warp);
  });
}
