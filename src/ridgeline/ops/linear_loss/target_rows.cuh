// Adds factor * x to the row of `total` that each target names. The targets that are classes come
// first and in order, so the first of each run sums it, and no atomics are needed.

__global__ void __launch_bounds__(BLOCK)
    add_to_target_rows(const T* x, const I* targets, const float* factors, float* total,
                       int64_t rows, int64_t width, int64_t classes) {
  rl_wait_for_previous_kernel();
  rl_release_next_kernel();
  const int64_t first = blockIdx.x, target = targets[first];
  if (target < 0 || target >= classes || (first > 0 && targets[first - 1] == target)) return;

  // Knowing where the run ends lets its loads overlap.
  int64_t last = first, step = 1;
  const auto is_in_run = [&](int64_t row) { return row < rows && targets[row] == target; };
  while (is_in_run(last + step)) last += step, step *= 2;
  while (step /= 2) last += is_in_run(last + step) ? step : 0;

  for (int64_t column = blockIdx.y * BLOCK + threadIdx.x; column < width;
       column += gridDim.y * BLOCK) {
    float sum = total[target * width + column];
#pragma unroll 8
    for (int64_t row = first; row <= last; ++row) sum += factors[row] * x[row * width + column];
    total[target * width + column] = sum;
  }
}
