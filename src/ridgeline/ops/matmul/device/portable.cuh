// The main loop for every GPU from sm_80 on: cp.async, and the math of fragments.cuh.
// A block has one job.
#pragma once
#include "fragments.cuh"
#include "gather_loader.cuh"
#include "groups.cuh"
#include "scales.cuh"
#include "split.cuh"
#include "trim.cuh"

static_assert(STAGES * STAGE_BYTES == SHARED_BYTES && kTileWarps * BUFFER_BYTES <= SHARED_BYTES);

// The main loop's sums. They may be wider than those that it leaves.
using LoopSum = OneOf<kMath == Math::kWidened, Accumulator, double>;
using LoopSums = LoopSum[kSlabs][kColumns / 2];

// What a warp needs for one round.
struct Fragments {
  Fragment<kMath, true> a[kSlabs];
  Fragment<kMath, false> b[kColumns / 16];

  void load(uint32_t stage, unsigned warp, int round) {
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      a[slab].load(stage, warp % WARPS_M * 16, slab * kSlabPitch, round);
    }
    UNROLL for (int column = 0; column < kColumns; column += 16) {
      const int rows = column / kOutColumns * kOutN + column % kOutColumns;
      b[column / 16].load(stage + TILE_M * kLineBytes, warp / WARPS_M * kOutColumns, rows, round);
    }
  }

  void multiply_into(LoopSums& sums, const StepScales& scales) const {
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      UNROLL for (int turn = 0; turn < kColumns / 8; ++turn) {
        const int block = slab % 2 ? kColumns / 8 - 1 - turn : turn;  // reuses the last operand
        LoopSum *sum = &sums[slab][4 * block], part[4] = {};
        a[slab].multiply(kIsFp8 ? part : sum, b[block / 2], block % 2);
        if constexpr (kIsFp8) scales.promote(sum, part, slab, block);
      }
    }
  }
};

#if !UNFOLDING  // a convolution brings its own
template <int rows, int sources, bool transposed, int side>
using AnyAsyncLoader =
    OneOf<side ? B_GATHERED : A_GATHERED, AsyncLoader<rows, sources, transposed, side>,
          GatherLoader<rows, sources, THREADS, side>>;
#endif

template <bool edge>
void multiply(const Params& params, const Tile& tile, const Patch& patch, uint32_t stages,
              LoopSums& sums) {
  AnyAsyncLoader<TILE_M, A_SOURCES, A_TRANSPOSED, 0> a(params, tile);
  AnyAsyncLoader<TILE_N, B_SOURCES, B_TRANSPOSED, 1> b(params, tile);
  auto load = [&](int step, uint32_t stage, int part, int parts) {
    if (step < tile.steps) {
      a.template load<edge>(stage, part, parts);
      b.template load<edge>(stage + TILE_M * kLineBytes, part, parts);
    }
    if (part == parts - 1) cp_async_commit_group(), a.advance(), b.advance();
  };
  UNROLL for (int step = 0; step < STAGES - 1; ++step) {
    load(step, stages + step * STAGE_BYTES, 0, 1);
  }
  cp_async_wait_group<STAGES - 2>();
  __syncthreads();
  // The loaders stop at a group's end by themselves.
  if (kGroups == Groups::kOfK && tile.k(0) < tile.begin)
    trim(static_cast<char*>(__cvta_shared_to_generic(stages)), tile, 0), __syncthreads();

  // Each round loads the next one's fragments, and the last has to wait for the next stage. Few
  // rounds copy, since ptxas puts three idle loads before each run of copies.
  constexpr int kCopyRounds = kRounds / 2;
  const uint32_t last = stages + (STAGES - 1) * STAGE_BYTES;
  uint32_t reading = stages, writing = last;
  Fragments fragments[2];
  fragments[0].load(reading, threadIdx.x / 32, 0);
  ScaleLoader scale_loader(params, patch, tile.first_step);
#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step) {
    const StepScales scales = scale_loader.next();
    UNROLL for (int round = 0; round < kRounds; ++round) {
      if (round == kRounds - 1) {
        cp_async_wait_group<STAGES - 2>();
        __syncthreads();
        writing = reading;
        reading = reading == last ? stages : reading + STAGE_BYTES;
      }
      fragments[(round + 1) % 2].load(reading, threadIdx.x / 32, (round + 1) % kRounds);
      if (round < kCopyRounds) load(step + STAGES - 1, writing, round, kCopyRounds);
      fragments[round % 2].multiply_into(sums, scales);
    }
  }
  __syncthreads();
}

// A convolution's own loaders always check, and only a filter's gradient has another.
inline bool is_at_edge(const Params& params, const Tile& tile, const Patch& patch) {
  if (UNFOLDING && !kSumsPixels) return true;
  if (!A_UNFOLDED && patch.m - tile.row() < kOutM) return true;
  if (!B_UNFOLDED && patch.n - tile.column() < kOutN) return true;
  if (has_long_strides(params)) return true;
  if constexpr (!kHasOffsets) return params.k % kTileK;
  return tile.k(tile.first_step + tile.steps) > tile.end_k(params);
}

__global__ void __launch_bounds__(THREADS, 1) gemm(const __grid_constant__ Problems problems) {
  extern __shared__ __align__(1024) char memory[];
  const int warp = warp_index();
  Tile tile;
  if (!find_tile(problems, tile)) return;
  const Params& params = problems.each[tile.problem];
  const Patch patch(params, tile, warp);
  rl_wait_for_previous_kernel();
  rl_release_next_kernel();

  LoopSums totals = {};
  if (is_at_edge(params, tile, patch))
    multiply<true>(params, tile, patch, shared_address(memory), totals);
  else
    multiply<false>(params, tile, patch, shared_address(memory), totals);
  Accumulators sums;
  UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
    UNROLL for (int i = 0; i < kColumns / 2; ++i) sums.values[slab][i] = totals[slab][i];
  }

  const Doubts doubts = {has_bad_offsets(params), sees_bad_gather(params, patch)};
  Staging staging(memory + warp * BUFFER_BYTES, nullptr);
  if (gather_splits(params, patch, tile, warp, sums))
    Epilogue(params, patch).run(staging, sums, doubts);
}
