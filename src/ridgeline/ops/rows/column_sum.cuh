// Adds up the teams' partial sums, in a fixed order. A row of `partials` holds `width` columns
// for `first`, then as many for `second` if there is one.

#if !HAS_SECOND
using S = float;
#endif

__global__ void __launch_bounds__(COLUMNS* SLICES)
    column_sum(const float* partials, F* first, S* second, int64_t teams, int64_t width) {
  __shared__ float sums[SLICES][COLUMNS];
  rl_wait_for_previous_kernel();
  rl_release_next_kernel();
  const int64_t columns = (1 + HAS_SECOND) * width,
                column = int64_t(blockIdx.x) * COLUMNS + threadIdx.x;

  float sum = 0;
  if (column < columns)
#pragma unroll 8
    for (int64_t team = threadIdx.y; team < teams; team += SLICES)
      sum += partials[team * columns + column];
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || column >= columns) return;

#pragma unroll
  for (int slice = 1; slice < SLICES; ++slice) sum += sums[slice][threadIdx.x];
  if (column < width)
    first[column] = sum;
  else
    second[column - width] = sum;
}
