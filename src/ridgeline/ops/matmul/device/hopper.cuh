// Hopper's main loop. Blocks are persistent. One warp produces stages by TMA, and one or two
// warpgroups consume them by wgmma: together on one tile, or with PINGPONG each on a tile of its
// own, so that one's epilogue runs under the other's math. To gather an operand's rows, a whole
// warpgroup produces, by cp.async.
#pragma once
#include "gather_loader.cuh"
#include "groups.cuh"
#include "scales.cuh"
#include "split.cuh"
#include "tma_loader.cuh"
#include "trim.cuh"

#define DROPS (DROPOUT_SEED >= 0)  // the last pair's product meets dropout
#if DROPS
#include "low_rank/patch_mask.cuh"
#endif

#define RL_WGMMA_WIDTHS(EACH) EACH(WGMMA_N)
#include "ridgeline/ptx/pipeline.cuh"
#include "ridgeline/ptx/wgmma.cuh"

constexpr int kCluster = CLUSTER_M * CLUSTER_N;
constexpr int kTeams = PINGPONG ? 2 : 1, kMathWarps = kTeams * kTileWarps;
constexpr int kOperands = A_SOURCES + B_SOURCES;
constexpr bool kGathers = A_GATHERED || B_GATHERED;
// Without gathers, a whole warpgroup of producers is there only to hand over its registers.
constexpr bool kMovesRegisters = THREADS == 384;

constexpr int kLastBoxes = CLIPS * (!A_TRANSPOSED * A_SOURCES + !B_TRANSPOSED * B_SOURCES);
// Further pairs of operands continue K, each from a new step. Their maps come last.
constexpr int kMaps = (1 + FURTHER_PAIRS) * kOperands + STORED_BY_TMA + kLastBoxes;

struct Maps {
  TensorMap each[PROBLEMS][kMaps];
};

struct Buffers {
  char stages[STAGES][STAGE_BYTES];
  char buffers[kMathWarps][BUFFERS * BUFFER_BYTES];
};
using Shared = Pipeline<Buffers, STAGES>;
static_assert(sizeof(Shared) == SHARED_BYTES);

using Ring = Shared::State;

// A stage has one line of each row. Transposed, it has slabs of 64 rows, with a line for each k.
using OperandA = SharedOperand<ElementOf<0>, A_TRANSPOSED ? kTileK : TILE_M, A_TRANSPOSED>;
using OperandB = SharedOperand<ElementOf<1>, B_TRANSPOSED ? kTileK : TILE_N, B_TRANSPOSED>;

inline unsigned rank_in_tiles() { return kCluster > 1 ? cluster_ctarank() : 0; }

#if !UNFOLDING  // a convolution brings its own
template <int rows, int sources, int sharers, bool transposed, int side>
using AnyTmaLoader = OneOf<CLIPS, TmaLoader<rows, sources, sharers, transposed>,
                           ClippingTmaLoader<rows, sources, sharers, transposed, side>>;
#endif

template <int side> class Loader {
  static constexpr int kRows = side ? TILE_N : TILE_M, kSources = side ? B_SOURCES : A_SOURCES;
  static constexpr bool kIsGathered = side ? B_GATHERED : A_GATHERED;
  using ByTma = AnyTmaLoader<kRows, kSources, side ? CLUSTER_M : CLUSTER_N,
                             side ? B_TRANSPOSED : A_TRANSPOSED, side>;
  OneOf<kIsGathered, ByTma, GatherLoader<kRows, kSources, 128, side>> loader_;

  // Ranks count down a cluster first.
  static auto make(const TensorMap* maps, const Params& params, const Tile& tile, unsigned rank) {
    if constexpr (kIsGathered)
      return decltype(loader_)(params, tile);
    else if constexpr (side == 0)
      return ByTma(params, tile,
                   {maps, params.operands, tile.row(), int(rank / CLUSTER_M),
                    uint16_t(((1 << kCluster) - 1) / ((1 << CLUSTER_M) - 1) << rank % CLUSTER_M)});
    else
      return ByTma(
          params, tile,
          {maps + A_SOURCES, params.operands + A_SOURCES, tile.column(), int(rank % CLUSTER_M),
           uint16_t(((1 << CLUSTER_M) - 1) << rank / CLUSTER_M * CLUSTER_M)});
  }

 public:
  Loader(const Maps& maps, const Problems& problems, const Tile& tile, unsigned rank, int pair = 0)
      : loader_(make(maps.each[tile.problem] + (pair ? STORED_BY_TMA + pair * kOperands : 0),
                     problems.each[tile.problem], tile, rank)) {}

  int bytes_by_tma() const {
    if constexpr (CLIPS) return loader_.bytes();
    return kIsGathered ? 0 : side ? STAGE_BYTES - TILE_M * kLineBytes : TILE_M * kLineBytes;
  }

  void load_by_tma(int k, uint32_t target, Mbarrier& full) {
    if constexpr (!kIsGathered) loader_.load(k, target, full);
  }

  void gather(uint32_t target) {
    if constexpr (kIsGathered) loader_.template load<true>(target, 0, 1), loader_.advance();
  }
};

#if FURTHER_PAIRS
// The consumers see only more steps.
inline void produce_pairs(const Maps& maps, const Problems& problems, Shared& shared, Ring& ring,
                          const Tile& tile, unsigned rank) {
  const int64_t* first_steps = problems.each[0].first_steps;
  const int last = tile.first_step + tile.steps;
  UNROLL for (int turn = 0; turn <= FURTHER_PAIRS; ++turn) {
    const int pair = DROPS ? FURTHER_PAIRS - turn : turn;
    Loader<0> a(maps, problems, tile, rank, pair);
    Loader<1> b(maps, problems, tile, rank, pair);
    const int first = pair ? int(first_steps[pair - 1]) : 0;
    const int end = pair < FURTHER_PAIRS ? min(last, int(first_steps[pair])) : last;
#pragma unroll 1
    for (int step = max(first, tile.first_step); step < end; ++step, ring.advance()) {
      const uint32_t of_a = shared_address(shared.stages[ring.stage]);
      Mbarrier& full = shared.producer_acquire(ring);
      full.arrive_expect_tx(a.bytes_by_tma() + b.bytes_by_tma());
      a.load_by_tma(tile.k(step - first), of_a, full);
      b.load_by_tma(tile.k(step - first), of_a + TILE_M * kLineBytes, full);
    }
  }
}
#endif

// By one thread, or with gathers by a warpgroup, of whose warps the first `leads`.
inline void produce(const Maps& maps, const Problems& problems, Shared& shared, bool leads) {
  AnyScheduler scheduler(problems.each[0]);
  if (kIsLimited && !scheduler.jobs()) return;
  const unsigned rank = rank_in_tiles();
  unsigned job = blockIdx.x / kCluster;
  auto find = [&](unsigned job) { return scheduler.seek(job), scheduler.tile(job, rank); };
  Tile tile = find(job);
  rl_wait_for_previous_kernel();

  Ring ring;
  for (; job < scheduler.jobs(); tile = find(job += gridDim.x / kCluster)) {
#if FURTHER_PAIRS
    produce_pairs(maps, problems, shared, ring, tile, rank);
#else
    Loader<0> a(maps, problems, tile, rank);
    Loader<1> b(maps, problems, tile, rank);
#pragma unroll 1
    for (int step = tile.first_step; step < tile.first_step + tile.steps; ++step, ring.advance()) {
      const uint32_t of_a = shared_address(shared.stages[ring.stage]);
      const uint32_t of_b = of_a + TILE_M * kLineBytes;
      Mbarrier& full = shared.producer_acquire(ring);
      if (!kGathers || (leads && elect_sync())) {
        full.arrive_expect_tx(a.bytes_by_tma() + b.bytes_by_tma());
        a.load_by_tma(tile.k(step), of_a, full), b.load_by_tma(tile.k(step), of_b, full);
      }
      if constexpr (kGathers) a.gather(of_a), b.gather(of_b), full.cp_async_arrive_noinc();
    }
#endif
  }
  rl_release_next_kernel();
  if constexpr (kGathers) cp_async_commit_group(), cp_async_wait_group<0>();
  if constexpr (kCluster > 1) shared.producer_tail(ring);
}

// A load of scales can take longer than a step. Those of columns leave no registers for a second.
constexpr int kScalesAhead = (A_SCALES || B_SCALES) && kColumnsAgree && !kGathers ? 2 : 1;

class Consumer {
  Shared& shared_;
  const int warp_;  // among those of its tile

  // One thread of each warpgroup tells each block that may write the stage.
  void release(unsigned stage) {
    if (lane() != 0 || warp_ % 4 >= kCluster) return;
    if constexpr (kCluster > 1)
      shared_.consumer_release(stage, warp_ % 4);
    else
      shared_.consumer_release(stage);
  }

  struct Operands {
    OperandA a;
    OperandB b;
  };

  Operands next_stage() {
    const uint32_t stage = shared_address(shared_.stages[ring.stage]);
    const OperandA a(stage + warp_ / 4 * 64 * kLineBytes);
    const OperandB b(stage + TILE_M * kLineBytes);
    shared_.consumer_wait(ring);
    // cp.async writes through the generic proxy, and wgmma reads through the async one. The
    // producers never wait for their copies, so the fence between the two has to be here.
    if constexpr (kGathers) fence_proxy_async();
    return {a, b};
  }

 public:
  Ring ring;
  unsigned in_use = 0;  // the stage that the latest wgmmas read

  Consumer(Shared& shared, int warp) : shared_(shared), warp_(warp) {}

  // Comes before each step.
  void keep_to_group(const Tile& tile, int step) {
    if (kGroups != Groups::kOfK || (tile.k(step) >= tile.begin && tile.k(step + 1) <= tile.end))
      return;
    shared_.consumer_wait(ring);
    trim(shared_.stages[ring.stage], tile, step);
    fence_proxy_async();
    named_barrier_sync(3 + threadIdx.x / (32 * kTileWarps), 32 * kTileWarps);
  }

  void step(Accumulators& sums, bool is_first) {
    const auto [a, b] = next_stage();
    wgmma_fence();
    UNROLL for (int k = 0; k < kTileK; k += kMmaK<ElementOf<0>>) {
      // Of a block diagonal B, a stage has only the blocks. A zero would spread a NaN.
      const int block = WGMMA_N < TILE_N ? k / WGMMA_N * WGMMA_N : 0;
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        auto& reached = reinterpret_cast<Accumulator(&)[WGMMA_N / 2]>(sums.values[slab][block / 2]);
        wgmma(reached, a.at(slab * kSlabPitch, k), b.at(block, k - block), !is_first || k > block);
      }
    }
    wgmma_commit_group();
    if (!is_first) {
      wgmma_wait_group<1>();
      release(in_use);
    }
    in_use = ring.stage;
    ring.advance();
  }

  // While one warpgroup promotes its sums, the other one has the tensor cores. A later step's
  // scales take the place of this one's, and are sent for while its first wgmmas run.
  void promoted_step(Accumulators& sums, ScaleLoader& loader, StepScales& loaded) {
    const auto [a, b] = next_stage();
    StepScales scales;
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      Accumulator part[WGMMA_N / 2];
      wgmma_fence();
      UNROLL for (int k = 0; k < kTileK; k += kMmaK<ElementOf<0>>) {
        wgmma(part, a.at(slab * kSlabPitch, k), b.at(0, k), k > 0);
      }
      wgmma_commit_group();
      if (slab == 0) scales = loaded.multiplied_out(), loaded = loader.next();
      wgmma_wait_group<0>();
      if (slab == kSlabs - 1) release(ring.stage);
      fence_operand(part);
      UNROLL for (int i = 0; i < WGMMA_N / 2; i += 4) {
        scales.promote(&sums.values[slab][i], &part[i], slab, i / 4);
      }
      fence_operand(sums.values[slab]);
    }
    ring.advance();
  }

  void run_promoted(const Params& params, const Tile& tile, const Patch& patch,
                    Accumulators& sums) {
    sums = {};
    ScaleLoader loader(params, patch, tile.first_step);
    StepScales loaded[kScalesAhead];
    UNROLL for (StepScales& scales : loaded) scales = loader.next();
#pragma unroll 1
    for (int first = 0; first < tile.steps; first += kScalesAhead) {
      UNROLL for (int i = 0; i < kScalesAhead; ++i) {
        if (i > 0 && first + i >= tile.steps) break;
        keep_to_group(tile, first + i);
        promoted_step(sums, loader, loaded[i]);
      }
    }
  }

  void finish(Accumulators& sums) {
    if constexpr (kIsFp8) return;
    wgmma_wait_group<0>();
    release(in_use);
    fence_operand(sums.values);
  }
};

// With K split over a cluster, each block has one job. It leaves its sums where its stages were,
// and adds up those of some of the warps, in the order of the blocks.
inline bool gather_cluster(const Params& params, Shared& shared, int warp, Accumulators& sums) {
  struct alignas(16) Quad {
    Accumulator at[4];
  };
  constexpr int kQuads = sizeof(Accumulators) / sizeof(Quad);
  static_assert(kSplit != Split::kCluster || TILE_M * TILE_N * 4 <= sizeof shared.stages);
  Quad* mine = reinterpret_cast<Quad*>(shared.stages) + warp * kQuads * 32 + lane();
  Quad* quads = reinterpret_cast<Quad*>(sums.values);
  named_barrier_sync(1, 32 * kMathWarps);
  UNROLL for (int quad = 0; quad < kQuads; ++quad) mine[32 * quad] = quads[quad];
  cluster_sync();
  const bool adds = warp % int(params.splits) == cluster_ctarank();
  sums = {};
  for (unsigned rank = 0; adds && rank < params.splits; ++rank) {
    const uint32_t theirs = mapa(mine, rank);
    UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      const Quad part = bit_cast<Quad>(ld_shared_cluster(theirs + 32 * quad * sizeof(Quad)));
      UNROLL for (int i = 0; i < 4; ++i) quads[quad].at[i] = plus(quads[quad].at[i], part.at[i]);
    }
  }
  cluster_sync();
  return adds;
}

// A template, since a list's scheduler cannot look back as a second team needs it to.
template <class Schedule>
void wait_for_turn(const Schedule& scheduler, Ring& ring, unsigned before, int team) {
  if constexpr (PINGPONG) {
    ring.skip(scheduler.steps(before));
    named_barrier_sync(1 + team, 32 * kMathWarps);
  }
}

inline void consume(const Maps& maps, const Problems& problems, Shared& shared, int math_warp,
                    bool bad_offsets) {
  AnyScheduler scheduler(problems.each[0]);
  const int team = math_warp / kTileWarps, warp = math_warp % kTileWarps;
  const unsigned clusters = gridDim.x / kCluster;
  Staging staging(shared.buffers[math_warp], maps.each[0] + kOperands);
  Consumer consumer(shared, warp);
  rl_wait_for_previous_kernel();

  unsigned job = blockIdx.x / kCluster + team * clusters;
  for (scheduler.seek(job); job < scheduler.jobs(); job += kTeams * clusters) {
#if DROPS
    const PatchMask mask(problems.each[0], scheduler.tile(job, rank_in_tiles()), warp);
#endif
    if (job >= clusters) wait_for_turn(scheduler, consumer.ring, job - clusters, team);
    Accumulators sums;
    if constexpr (!kIsFp8) {
      if constexpr (kGroups == Groups::kOfK) consumer.keep_to_group(scheduler.tile(job), 0);
      consumer.step(sums, true);
    }
    // Here the tensor cores are busy, so the scheduler's divisions cost nothing.
    Tile tile = scheduler.tile(job, rank_in_tiles());
    scheduler.seek(job + kTeams * clusters);
    asm volatile("" : "+r"(tile.outer), "+r"(tile.inner), "+r"(tile.down), "+r"(tile.across));
#if DROPS
    wgmma_wait_group<0>(), fence_operand(sums.values);
    mask.apply(sums), fence_operand(sums.values);
#endif
    const Params& params = problems.each[tile.problem];
    const Patch patch(params, tile, warp);
    Epilogue epilogue(params, patch);
    const Doubts doubts = {bad_offsets, sees_bad_gather(params, patch)};
    if constexpr (kIsFp8) {
      consumer.run_promoted(params, tile, patch, sums);
    } else {
#pragma unroll 1
      for (int step = 1; step < tile.steps; ++step) {
        consumer.keep_to_group(tile, step);
        consumer.step(sums, false);
      }
    }
    if (PINGPONG && job + clusters < scheduler.jobs())
      named_barrier_arrive(2 - team, 32 * kMathWarps);
    consumer.finish(sums);

    const bool is_past_the_rows = !kHasPhases && tile.row() >= patch.m;
    if (kCluster > 1 && (is_past_the_rows || tile.column() >= patch.n)) continue;
    staging.maps = maps.each[tile.problem] + kOperands;
    if (kSplit == Split::kCluster ? gather_cluster(params, shared, warp, sums)
                                  : gather_splits(params, patch, tile, warp, sums))
      epilogue.run(staging, sums, doubts);
  }
  staging.drain();
}

__global__ void __launch_bounds__(THREADS, 1)
    gemm(const __grid_constant__ Maps maps, const __grid_constant__ Problems problems) {
  extern __shared__ __align__(1024) char memory[];
  // After a shuffle the address stays in a register; the compiler would work it out on each step.
  const uint32_t base = __shfl_sync(~0u, shared_address(memory), 0);
  Shared& shared = *static_cast<Shared*>(__cvta_shared_to_generic(base));
  const int warp = warp_index();
  if (warp == kMathWarps && lane() < kMaps) prefetch_tensormap(maps.each[0][lane()]);
  shared.init(1 + 128 * kGathers, kCluster * kTileWarps / 4);
  if constexpr (kCluster > 1) fence_mbarrier_init(), cluster_arrive_relaxed(), cluster_wait();
  if constexpr (kIsLimited || kHasOffsets) rl_wait_for_previous_kernel();  // for the scheduler
  const bool bad_offsets = has_bad_offsets(problems.each[0]);

  if (warp >= kMathWarps) {
    if constexpr (kMovesRegisters) setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (kGathers || (warp == kMathWarps && elect_sync()))
      produce(maps, problems, shared, warp == kMathWarps);
    if constexpr (kSplit == Split::kCluster) __syncwarp(), cluster_sync(), cluster_sync();
  } else {
    if constexpr (kMovesRegisters) setmaxnreg_inc<(504 - PRODUCER_REGISTERS) / 2>();
    consume(maps, problems, shared, warp, bad_offsets);
  }
}
