// Gated activations: y = activation(gate) * up. With HALVES, both are halves of one array.
#include "skeleton.h"

#if HALVES
typedef G U;
#endif

typedef floats real;
INLINE floats reciprocal(floats x) { return 1 / x; }
#include "activations.h"

typedef struct job {
  host host;
  grid grid;
  rows gates, ups, ys;  // the last is the output, or its incoming gradient
#if BACKWARD
  rows dgates, dups;
#endif
} job;

static void run_tiles(const void* shared, share own) {
  const job job = *(const struct job*)shared;
  for (int64_t index = own.first; index < own.last; ++index) {
    const tile tile = tile_at(job.grid, index);
    const int64_t up_start = tile.start + HALVES * job.grid.width;
    const G* gate = ROW_AT(G, job.gates, tile.place) + tile.start;
    const U* up = ROW_AT(U, job.ups, tile.place) + up_start;
    Y* y = ROW_AT(Y, job.ys, tile.place) + tile.start;
#if !BACKWARD
    EACH_VECTOR(tile.width, {
      PREFETCH(gate), PREFETCH(up), PREFETCH(y);
      const floats g = LOAD(gate);
      STORE(y, g * activate(g).opening * LOAD(up));
    });
#else
    G* dgate = ROW_AT(G, job.dgates, tile.place) + tile.start;
    U* dup = ROW_AT(U, job.dups, tile.place) + up_start;
    EACH_VECTOR(tile.width, {
      PREFETCH(gate), PREFETCH(up), PREFETCH(y), PREFETCH(dgate), PREFETCH(dup);
      const floats g = LOAD(gate), dy = LOAD(y);
      const activated at_gate = activate(g);
      STORE(dgate, dy * LOAD(up) * at_gate.slope);
      STORE(dup, dy * (g * at_gate.opening));
    });
#endif
  }
}

#if BACKWARD
void gated_backward(job job) {
#else
void gated_forward(job job) {
#endif
  share_out(job.host, job.grid, job.grid.count * tiles_in_row(job.grid), 0, run_tiles, &job);
}
