// Rows that are too many for every block of the next product to make them. A block takes one.
#include "rows.cuh"

struct Params {
  Rows rows;
  T* y;
};

__global__ void __launch_bounds__(THREADS) decode_normalize(const __grid_constant__ Params p) {
  rl_release_next_kernel();
  Row<THREADS, PARTS> row(p.rows);
  rl_wait_for_previous_kernel();
  T* y = p.y + blockIdx.x * WIDTH;
  row.run(blockIdx.x, true, [&](int column, Vector x) { x.store(y + column); });
}
