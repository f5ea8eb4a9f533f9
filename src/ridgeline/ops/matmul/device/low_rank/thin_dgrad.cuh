// wide = the sum over the adapters of dropout(thin @ factors). A warp makes 64 rows of 64 columns.
#include "thin.cuh"

__global__ void __launch_bounds__(128, 4) thin_dgrad(const __grid_constant__ Params params) {
  const int group = lane() / 4, rank = params.rank, ranks = params.ranks;
  const int rows = params.rows, width = params.pitch, strips = (width + 255) / 256;
  const int left = blockIdx.x % strips * 256 + threadIdx.x / 32 * 64;
  const int top = blockIdx.x / strips * 64;
  // In this order of B's columns, four lanes store neighbouring vectors.
  const int loaded = left + group % 2 * 32 + group / 2 * 8, stored = left + lane() % 4 * 8;
  rl_wait_for_previous_kernel();
  rl_release_next_kernel();
  if (left >= width) return;
  const Dropout dropout(params);

#pragma unroll 1
  for (int row = top + group; row - group < min(top + 64, rows); row += 16) {
    float totals[4][8] = {};
    for (int adapter = 0; adapter < params.count; ++adapter) {
      Vector factors[4];
      uint32_t a[4];
      const auto fetch = [&](int k) {
        k += adapter * rank + lane() % 4 * 4;
        UNROLL for (int i = 0; i < 4; ++i) {
          factors[i] = load(params.factors, width, k + i, loaded, loaded < width);
          const int64_t own = row + i % 2 * 8;
          const T* thin = params.thin + own * ranks + k + i / 2 * 2;
          a[i] = own < rows ? *reinterpret_cast<const uint32_t*>(thin) : 0;
        }
      };
      fetch(0);  // the random numbers hide its latency
      const Vector drawn[2] = {dropout.bits(adapter, row, stored),
                               dropout.bits(adapter, row, stored + 32)};
      float sums[8][4] = {};
      multiply_columns(sums, a, factors);
#pragma unroll 1
      for (int k = 16; k < rank; k += 16) fetch(k), multiply_columns(sums, a, factors);
      UNROLL for (int i = 0; i < 4; ++i) {
        UNROLL for (int at = 0; at < 8; ++at) {
          if (dropout.fates(drawn[i % 2].words[at / 2], i / 2) & 0x8000u << at % 2 * 16)
            totals[i][at] += sums[at][i];
        }
      }
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      Vector packed;
      UNROLL for (int at = 0; at < 4; ++at)
        packed.words[at] = pack<T>(totals[i][2 * at], totals[i][2 * at + 1]);
      const int64_t own = row + i / 2 * 8, column = stored + i % 2 * 32;
      if (own < rows && column < width)
        *reinterpret_cast<Vector*>(params.wides[0] + own * width + column) = packed;
    }
  }
}
