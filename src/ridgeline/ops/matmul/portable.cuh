// The main loop for every GPU from sm_80 on: cp.async, ldmatrix and mma.sync. A block has one job.
#pragma once
#include "async_loader.cuh"
#include "scheduler.cuh"
#include "split.cuh"

static_assert(STAGES * STAGE_BYTES == SHARED_BYTES && kTileWarps * BUFFER_BYTES <= SHARED_BYTES);

// 16 rows by 16 of K, as four 8 x 8 matrices. mma.sync wants those of A down first, and those of
// B along K first.
struct Fragment {
  uint32_t words[4];

  template <bool transposed, bool down_first> void load(uint32_t factor, int row, int k) {
    const int low = lane() / 8 % 2 * 8, high = lane() / 16 * 8;
    row += down_first ? low : high, k += down_first ? high : low;
    const uint32_t line =
        transposed ? (row / 64 * 64 + k) * kLineBytes + swizzled(lane() % 8, row % 64 / 8)
                   : row * kLineBytes + swizzled(lane() % 8, k / 8);
    load_matrices<transposed>(factor + line, words);
  }
};

#define RL_MMA(type)                                                                  \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

inline void mma(float* sum, const uint32_t* a, const uint32_t* b) {
  if constexpr (is_float16<T>)
    RL_MMA("f16");
  else
    RL_MMA("bf16");
}

// What a warp needs for 16 of K.
struct Fragments {
  Fragment a[kSlabs], b[kColumns / 16];

  void load(uint32_t stage, unsigned warp, int k) {
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      a[slab].load<A_TRANSPOSED, true>(stage, warp % WARPS_M * 16 + slab * kSlabPitch, k);
    }
    UNROLL for (int column = 0; column < kColumns; column += 16) {
      const int row = column / kOutColumns * kOutN + warp / WARPS_M * kOutColumns;
      b[column / 16].load<B_TRANSPOSED, false>(stage + TILE_M * kLineBytes,
                                               row + column % kOutColumns, k);
    }
  }

  void multiply_into(Accumulators& sums) const {
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      UNROLL for (int turn = 0; turn < kColumns / 8; ++turn) {
        const int block = slab % 2 ? kColumns / 8 - 1 - turn : turn;  // reuses the last operand
        mma(&sums.values[slab][4 * block], a[slab].words, &b[block / 2].words[block % 2 * 2]);
      }
    }
  }
};

template <bool edge>
void multiply(const Params& params, const Tile& tile, uint32_t stages, Accumulators& sums) {
  constexpr int kRounds = kTileK / 16;
  AsyncLoader<TILE_M, A_SOURCES, A_TRANSPOSED> a(params.factors, tile, tile.row(), params.m,
                                                 params.k);
  AsyncLoader<TILE_N, B_SOURCES, B_TRANSPOSED> b(params.factors + A_SOURCES, tile, tile.column(),
                                                 params.n, params.k);
  auto load = [&](int step, uint32_t stage, int part, int parts) {
    if (step < tile.steps) {
      a.template load<edge>(stage, part, parts);
      b.template load<edge>(stage + TILE_M * kLineBytes, part, parts);
    }
    if (part == parts - 1) commit_copies(), a.advance(), b.advance();
  };
  UNROLL for (int step = 0; step < STAGES - 1; ++step) {
    load(step, stages + step * STAGE_BYTES, 0, 1);
  }
  wait_for_copies<STAGES - 2>();
  __syncthreads();

  // Each round loads the next one's fragments. The last has to wait for the next stage, so the
  // copies are spread over the others.
  const uint32_t last = stages + (STAGES - 1) * STAGE_BYTES;
  uint32_t reading = stages, writing = last;
  Fragments fragments[2];
  fragments[0].load(reading, threadIdx.x / 32, 0);
#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step) {
    UNROLL for (int round = 0; round < kRounds; ++round) {
      if (round == kRounds - 1) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        writing = reading;
        reading = reading == last ? stages : reading + STAGE_BYTES;
      }
      fragments[(round + 1) % 2].load(reading, threadIdx.x / 32, (round + 1) % kRounds * 16);
      if (round < kRounds - 1) load(step + STAGES - 1, writing, round, kRounds - 1);
      fragments[round % 2].multiply_into(sums);
    }
  }
  __syncthreads();
}

__global__ void __launch_bounds__(THREADS, 1) gemm(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) char memory[];
  const int warp = warp_index();
  const Tile tile = Scheduler(params).tile(blockIdx.x);
  const Patch patch(params, tile, warp);
  rl_wait_for_previous_kernel();
  rl_release_next_kernel();

  Accumulators sums = {};
  if (patch.m - tile.row() < kOutM || patch.n - tile.column() < kOutN || params.k % kTileK)
    multiply<true>(params, tile, shared_address(memory), sums);
  else
    multiply<false>(params, tile, shared_address(memory), sums);

  Staging staging(memory + warp * BUFFER_BYTES, nullptr);
  if (gather_splits(params, patch, tile, warp, sums)) Epilogue(params, patch).run(staging, sums);
}
