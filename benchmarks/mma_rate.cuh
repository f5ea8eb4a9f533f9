// mma.sync on operands that stay in registers.
#include "ridgeline/ptx/mma.cuh"

struct Operands {
  uint32_t a[SLABS][4], b[BLOCKS_OF_8][2];
};

__global__ void bare_loop(const rl_bfloat16* operands, float* totals, int64_t blocks) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  const Operands own = reinterpret_cast<const Operands*>(operands)[thread];
  float sums[SLABS * BLOCKS_OF_8][4] = {}, total = 0;
#pragma unroll 4
  for (int round = 0; round < ROUNDS; ++round) {
#pragma unroll
    for (int i = 0; i < SLABS * BLOCKS_OF_8; ++i)
      ptx::mma_sync<rl_bfloat16>(sums[i], own.a[i / BLOCKS_OF_8], own.b[i % BLOCKS_OF_8]);
  }
#pragma unroll
  for (int i = 0; i < 4 * SLABS * BLOCKS_OF_8; ++i) total += sums[i / 4][i % 4];
  totals[thread] = total;
}
