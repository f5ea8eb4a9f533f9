// Hopper's main loop. Blocks are persistent. One warp produces stages by TMA, and one or two
// warpgroups consume them by wgmma: together on one tile, or with PINGPONG each on a tile of its
// own, so that one's epilogue runs under the other's math.
#pragma once
#include "scheduler.cuh"
#include "split.cuh"
#include "tma_loader.cuh"
#include "wgmma.cuh"

constexpr int kCluster = CLUSTER_M * CLUSTER_N;
constexpr int kTeams = PINGPONG ? 2 : 1, kMathWarps = kTeams * kTileWarps;
constexpr int kFactors = A_SOURCES + B_SOURCES;
// A whole warpgroup of producers is there only to hand its registers to the consumers.
constexpr bool kMovesRegisters = THREADS == 32 * kMathWarps + 128;

struct Maps {
  TensorMap maps[kFactors + STORED_BY_TMA];
};

struct Shared {
  char stages[STAGES][STAGE_BYTES];
  char buffers[kMathWarps][BUFFERS * BUFFER_BYTES];
  Barrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// A place in the ring of stages. The barriers' parity flips on each lap.
struct Ring {
  unsigned stage = 0, parity = 0;

  void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }

  void skip(unsigned steps) {
    parity ^= (stage + steps) / STAGES % 2;
    stage = (stage + steps) % STAGES;
  }
};

inline unsigned rank_in_tiles() { return kCluster > 1 ? cluster_rank() : 0; }

struct Loaders {
  TmaLoader<TILE_M, A_SOURCES, CLUSTER_N, A_TRANSPOSED> a;
  TmaLoader<TILE_N, B_SOURCES, CLUSTER_M, B_TRANSPOSED> b;

  // Ranks count down a cluster first.
  Loaders(const Maps& maps, const Params& params, const Tile& tile, unsigned rank)
      : a(maps.maps, params.factors, tile, tile.row(), rank / CLUSTER_M,
          ((1 << kCluster) - 1) / ((1 << CLUSTER_M) - 1) << rank % CLUSTER_M),
        b(maps.maps + A_SOURCES, params.factors + A_SOURCES, tile, tile.column(), rank % CLUSTER_M,
          ((1 << CLUSTER_M) - 1) << rank / CLUSTER_M * CLUSTER_M) {}
};

inline void produce(const Maps& maps, const Params& params, Shared& shared) {
  const Scheduler scheduler(params);
  if (kIsLimited && !scheduler.jobs()) return;
  const unsigned rank = rank_in_tiles();
  unsigned job = blockIdx.x / kCluster;
  Tile tile = scheduler.tile(job, rank);
  rl_wait_for_previous_kernel();

  Ring ring;
  for (; job < scheduler.jobs(); tile = scheduler.tile(job += gridDim.x / kCluster, rank)) {
    const Loaders loaders(maps, params, tile, rank);
#pragma unroll 1
    for (int step = tile.first_step; step < tile.first_step + tile.steps; ++step, ring.advance()) {
      const uint32_t stage = shared_address(shared.stages[ring.stage]);
      Barrier& full = shared.full[ring.stage];
      shared.empty[ring.stage].wait(ring.parity ^ 1);
      full.arrive_and_expect(STAGE_BYTES);
      loaders.a.load(step, stage, full);
      loaders.b.load(step, stage + TILE_M * kLineBytes, full);
    }
  }
  rl_release_next_kernel();
  // A block has to stay until the others have signalled its barriers for the last time.
  for (int stage = 0; kCluster > 1 && stage < STAGES; ++stage, ring.advance())
    shared.empty[ring.stage].wait(ring.parity ^ 1);
}

class Consumer {
  Shared& shared_;
  const int warp_;  // among those of its tile

  // One thread of each warpgroup tells each block that may write the stage.
  void release(unsigned stage) {
    if (lane() != 0 || warp_ % 4 >= kCluster) return;
    if constexpr (kCluster > 1)
      shared_.empty[stage].arrive_in_block(warp_ % 4);
    else
      shared_.empty[stage].arrive();
  }

 public:
  Ring ring;
  unsigned in_use = 0;  // the stage that the latest wgmmas read

  Consumer(Shared& shared, int warp) : shared_(shared), warp_(warp) {}

  void step(Accumulators& sums, bool is_first) {
    const uint32_t stage = shared_address(shared_.stages[ring.stage]);
    const Descriptor<A_TRANSPOSED> a(stage + warp_ / 4 * 64 * kLineBytes);
    const Descriptor<B_TRANSPOSED> b(stage + TILE_M * kLineBytes);
    shared_.full[ring.stage].wait(ring.parity);
    wgmma_fence();
    UNROLL for (int k = 0; k < kTileK; k += 16) {
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        wgmma(sums.values[slab], a.at(slab * kSlabPitch, k), b.at(0, k), !is_first || k > 0);
      }
    }
    wgmma_commit();
    if (!is_first) {
      wgmma_wait<1>();
      release(in_use);
    }
    in_use = ring.stage;
    ring.advance();
  }

  void finish(Accumulators& sums) {
    wgmma_wait<0>();
    release(in_use);
    settle(sums);
  }
};

// With K split over a cluster, each block has one job. It leaves its sums where its stages were,
// and adds up those of some of the warps, in the order of the blocks.
inline bool gather_cluster(const Params& params, Shared& shared, int warp, Accumulators& sums) {
  constexpr int kQuads = sizeof(Accumulators) / sizeof(float4);
  static_assert(kSplit != Split::kCluster || TILE_M * TILE_N * 4 <= sizeof shared.stages);
  float4* mine = reinterpret_cast<float4*>(shared.stages) + warp * kQuads * 32 + lane();
  float4* quads = reinterpret_cast<float4*>(sums.values);
  wait_at(1, 32 * kMathWarps);
  UNROLL for (int quad = 0; quad < kQuads; ++quad) mine[32 * quad] = quads[quad];
  sync_cluster();
  const bool adds = warp % int(params.splits) == cluster_rank();
  sums = {};
  for (unsigned rank = 0; adds && rank < params.splits; ++rank) {
    const uint32_t theirs = address_in_block(mine, rank);
    UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      const float4 part = load_from_cluster(theirs + 32 * quad * sizeof(float4));
      float4& total = quads[quad];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
  }
  sync_cluster();
  return adds;
}

inline void consume(const Maps& maps, const Params& params, Shared& shared, int math_warp) {
  const Scheduler scheduler(params);
  const int team = math_warp / kTileWarps, warp = math_warp % kTileWarps;
  const unsigned clusters = gridDim.x / kCluster;
  Staging staging(shared.buffers[math_warp], maps.maps + kFactors);
  Consumer consumer(shared, warp);
  rl_wait_for_previous_kernel();

  for (unsigned job = blockIdx.x / kCluster + team * clusters; job < scheduler.jobs();
       job += kTeams * clusters) {
    if (PINGPONG && job >= clusters) {
      consumer.ring.skip(scheduler.steps(job - clusters));
      wait_at(1 + team, 32 * kMathWarps);
    }
    Accumulators sums;
    consumer.step(sums, true);
    // Here the tensor cores are busy, so the scheduler's divisions cost nothing.
    Tile tile = scheduler.tile(job, rank_in_tiles());
    asm volatile("" : "+r"(tile.outer), "+r"(tile.inner), "+r"(tile.down), "+r"(tile.across));
    const Patch patch(params, tile, warp);
    Epilogue epilogue(params, patch);
#pragma unroll 1
    for (int step = 1; step < tile.steps; ++step) consumer.step(sums, false);
    if (PINGPONG && job + clusters < scheduler.jobs()) pass(2 - team, 32 * kMathWarps);
    consumer.finish(sums);

    if (kCluster > 1 && (tile.row() >= patch.m || tile.column() >= patch.n)) continue;
    if (kSplit == Split::kCluster ? gather_cluster(params, shared, warp, sums)
                                  : gather_splits(params, patch, tile, warp, sums))
      epilogue.run(staging, sums);
  }
  staging.drain();
}

__global__ void __launch_bounds__(THREADS, 1)
    gemm(const __grid_constant__ Maps maps, const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) char memory[];
  // After a shuffle the address stays in a register; the compiler would work it out on each step.
  const uint32_t base = __shfl_sync(~0u, shared_address(memory), 0);
  Shared& shared = *static_cast<Shared*>(__cvta_shared_to_generic(base));
  const int warp = warp_index();
  if (warp == kMathWarps && lane() < kFactors + STORED_BY_TMA) prefetch_map(maps.maps[lane()]);
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].initialize(1);
    shared.empty[threadIdx.x].initialize(kCluster * kTileWarps / 4);
    fence_for_bulk_copies();
  }
  __syncthreads();
  if constexpr (kCluster > 1) publish_barriers_to_cluster();
  if constexpr (kIsLimited) rl_wait_for_previous_kernel();  // the scheduler reads the limit

  if (warp >= kMathWarps) {
    if constexpr (kMovesRegisters) keep_registers<24>();
    if (warp == kMathWarps && is_elected()) produce(maps, params, shared);
    if constexpr (kSplit == Split::kCluster) __syncwarp(), sync_cluster(), sync_cluster();
  } else {
    if constexpr (kMovesRegisters) take_registers<240>();
    consume(maps, params, shared, warp);
  }
}
