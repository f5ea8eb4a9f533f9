// An epilogue with no main loop. It finishes a parallel split, runs an epilogue's derivative, and
// stands in for a product with K = 0.
#pragma once
#include "scheduler.cuh"
#include "split.cuh"

__global__ void __launch_bounds__(THREADS, 2) gemm(const __grid_constant__ Params params) {
  __shared__ __align__(1024) char buffers[kTileWarps][BUFFER_BYTES];
  const int warp = warp_index();
  const Patch patch(params, Scheduler(params).tile(blockIdx.x), warp);
  rl_wait_for_previous_kernel();
  rl_release_next_kernel();

  Epilogue epilogue(params, patch);
  Accumulators sums = {};
  if constexpr (kSplit == Split::kParallel) sum_partials(params, patch, sums);
  Staging staging(buffers[warp], nullptr);
  epilogue.run(staging, sums);
}
