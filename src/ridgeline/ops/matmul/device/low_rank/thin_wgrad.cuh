// thin.T @ wide, in `splits` parts of the rows. A block makes RANKS rows of 64 columns, and its
// warps share out its part.
#include "thin.cuh"

// As many slabs of 16 rows are loaded at once as the registers allow.
constexpr int kWarps = 8, kSlabs = RANKS == 32 ? 4 : RANKS == 48 ? 3 : 2;

__global__ void __launch_bounds__(32 * kWarps, RANKS > 16 ? 1 : 2)
    thin_wgrad(const __grid_constant__ Params params) {
  __shared__ float shared[kWarps][32][32];
  const auto [first, adapter, width, place, wide] = Share(params);
  const int warp = threadIdx.x / 32, group = lane() / 4, rows = params.rows, ranks = params.ranks;
  const int strips = (int(params.pitch) + 63) / 64, left = place % strips * 64;
  const int split = place / strips, column = left + 8 * group;
  rl_wait_for_previous_kernel();
  rl_release_next_kernel();
  if (left >= width) return;
  const Dropout dropout(params);

  float sums[RANKS / 16][8][4] = {};
  const int64_t step = params.splits * kWarps * kSlabs * 16;
  for (int64_t top = (split * kWarps + warp) * kSlabs * 16; top < rows; top += step) {
    Vector x[kSlabs][4];
    uint32_t thin[kSlabs][RANKS / 16][4];  // a thread's rows of A are two neighbouring ranks
    UNROLL for (int i = 0; i < 4 * kSlabs; ++i) {
      const int64_t row = top + 4 * i + lane() % 4;
      x[i / 4][i % 4] = load(wide, width, row, column, row < rows && column < width);
      const uint32_t* words = reinterpret_cast<const uint32_t*>(params.thin + row * ranks + first);
      UNROLL for (int m = 0; m < RANKS / 16; ++m)
        thin[i / 4][m][i % 4] = row < rows ? words[8 * m + group] : 0;
    }
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      UNROLL for (int i = 0; i < 2; ++i) {
        const uint32_t row = top + 16 * slab + 4 * i + lane() % 4;
        dropout.apply(x[slab][i], x[slab][i + 2], adapter, row, column);
      }
      UNROLL for (int m = 0; m < RANKS / 16; ++m) {
        const uint32_t* own = thin[slab][m];
        const uint32_t a[4] = {paired(own[0], own[1], 0), paired(own[0], own[1], 1),
                               paired(own[2], own[3], 0), paired(own[2], own[3], 1)};
        multiply_columns(sums[m], a, x[slab]);
      }
    }
  }

  // Of each 16 ranks, a warp adds up four neighbouring columns of every thread's.
  UNROLL for (int m = 0; m < RANKS / 16; ++m) {
    if (m) __syncthreads();
    UNROLL for (int i = 0; i < 32; ++i) shared[warp][i][lane()] = sums[m][i % 8][i / 8];
    __syncthreads();
    float four[4] = {};
    UNROLL for (int i = 0; i < 4 * kWarps; ++i)
      four[i % 4] += shared[i / 4][4 * warp + i % 4][lane()];
    const int64_t row = int64_t(split) * ranks + first + 16 * m + 2 * group + warp / 4;
    const int at = left + lane() % 4 * 16 + warp % 4 * 4;
    float4* target = reinterpret_cast<float4*>(params.partials + row * params.pitch + at);
    if (at < width) *target = {four[0], four[1], four[2], four[3]};
  }
}
