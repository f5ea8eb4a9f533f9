// SwiGLU: y = silu(gate) * up. `up_offset` lets both be halves of one array.
#include "skeleton.h"

#if HALVES
typedef G U;
#endif

INLINE floats sigmoid(floats x) { return 1 / (1 + exponential(-x)); }

typedef struct {
  const G* gates;
  const U* ups;
  Y* ys;  // the output, or its incoming gradient
  G* dgates;
  U* dups;
  int64_t gate_stride, up_stride, y_stride, grad_stride, width, tiles, tasks;
} gated_job;

static void run_tiles(const void* shared, int64_t task) {
  const gated_job job = *(const gated_job*)shared;
  EACH_OF_SHARE (index, job.tiles, task, job.tasks) {
    const tile at = tile_at(index, job.width);
    const G* gate = job.gates + at.row * job.gate_stride + at.start;
    const U* up = job.ups + at.row * job.up_stride + at.start;
    Y* y = job.ys + at.row * job.y_stride + at.start;
#if !BACKWARD
    EACH_VECTOR(at.width, {
      const floats g = LOAD(gate);
      STORE(y, g * sigmoid(g) * LOAD(up));
    });
#else
    const int64_t first = at.row * job.grad_stride + at.start;
    EACH_VECTOR(at.width, {
      const floats g = LOAD(gate), open = sigmoid(g), dy = LOAD(y);
      STORE(job.dgates + first, dy * LOAD(up) * (open * (1 + g * (1 - open))));
      STORE(job.dups + first, dy * (g * open));
    });
#endif
  }
}

static void run(gated_job job, int64_t count, int32_t threads, void* pool) {
  job.tiles = count * tiles_in_row(job.width);
  job.tasks = task_count(job.tiles, threads);
  in_parallel(threads, pool, count * job.width, job.tasks, run_tiles, &job);
}

#if !BACKWARD

void swiglu_forward(const G* gates, int64_t gate_stride, const U* ups, int64_t up_stride,
                    int64_t up_offset, Y* ys, int64_t y_stride, int64_t count, int64_t width,
                    int32_t threads, void* pool) {
  run((gated_job){gates, ups + up_offset, ys, NULL, NULL, gate_stride, up_stride, y_stride, 0,
                  width},
      count, threads, pool);
}

#else

void swiglu_backward(const G* gates, int64_t gate_stride, const U* ups, int64_t up_stride,
                     int64_t up_offset, Y* dys, int64_t dy_stride, G* dgates, U* dups,
                     int64_t grad_stride, int64_t count, int64_t width, int32_t threads,
                     void* pool) {
  run((gated_job){gates, ups + up_offset, dys, dgates, dups + up_offset, gate_stride, up_stride,
                  dy_stride, grad_stride, width},
      count, threads, pool);
}

#endif
