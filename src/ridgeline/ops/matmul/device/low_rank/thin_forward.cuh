// thin = wide @ factors.T. A block makes RANKS columns of 32 rows, and its warps share out K.
#include "thin.cuh"

constexpr int kWarps = 8;

// Without the second bound, ptxas saves registers by putting loads between the products.
__global__ void __launch_bounds__(32 * kWarps, RANKS <= 32 ? 2 : 1)
    thin_forward(const __grid_constant__ Params params) {
  __shared__ float shared[kWarps][16][32];
  const auto [first, adapter, width, place, wide] = Share(params);
  const int warp = threadIdx.x / 32, group = lane() / 4, top = place * 32, rows = params.rows;
  rl_wait_for_previous_kernel();
  rl_release_next_kernel();
  const Dropout dropout(params);
  const int pitch = params.pitch, ranks = params.ranks;

  float sums[RANKS / 8][2][4] = {};
  for (int left = 64 * warp; left < width; left += 64 * kWarps) {
    Vector x[2][4];
    UNROLL for (int i = 0; i < 8; ++i) {
      const int row = top + i / 2 * 8 + group, column = left + i % 2 * 32 + lane() % 4 * 8;
      x[i % 2][i / 2] = load(wide, width, row, column, row < rows && column < width);
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      const int column = left + half * 32 + lane() % 4 * 8;
      Vector factors[RANKS / 8];
      UNROLL for (int n = 0; n < RANKS / 8; ++n)
        factors[n] = load(params.factors, pitch, first + 8 * n + group, column, column < width);
      UNROLL for (int i = 0; i < 4; i += 2)
        dropout.apply(x[half][i], x[half][i + 1], adapter, top + 8 * i + group, column);
      UNROLL for (int i = 0; i < 4; ++i) {
        const int slab = i % 2, at = i / 2 * 2;
        const uint32_t *upper = x[half][2 * slab].words, *lower = x[half][2 * slab + 1].words;
        const uint32_t a[4] = {upper[at], lower[at], upper[at + 1], lower[at + 1]};
        UNROLL for (int n = 0; n < RANKS / 8; ++n)
          mma_sync<T>(sums[n][slab], a, factors[n].words + at);
      }
    }
  }

  // Of each 16 columns, a warp adds up one of every thread's eight pairs.
  UNROLL for (int n = 0; n < RANKS / 8; n += 2) {
    if (n) __syncthreads();
    UNROLL for (int i = 0; i < 16; ++i) shared[warp][i][lane()] = sums[n + i / 8][i / 4 % 2][i % 4];
    __syncthreads();
    float pair[2] = {};
    UNROLL for (int i = 0; i < 2 * kWarps; ++i)
      pair[i % 2] += shared[i / 2][2 * warp + i % 2][lane()];
    const int64_t row = top + warp % 4 * 8 + group;
    T* target = params.thin + row * ranks + first + (n + warp / 4) * 8 + lane() % 4 * 2;
    if (row < rows) *reinterpret_cast<uint32_t*>(target) = pack<T>(pair[0], pair[1]);
  }
}
