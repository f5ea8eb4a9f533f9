// RMS norm: y = x / sqrt(mean(x^2) + eps) * (weight + weight_offset) + bias.
#include <math.h>

#include "skeleton.h"

#if !HAS_WEIGHT
typedef float W;
#endif

#define GAIN(job) (HAS_WEIGHT ? LOAD((job).weight) + (job).weight_offset : all(1))

#if !BACKWARD

#if !HAS_BIAS
typedef float B;
#endif

typedef struct {
  const X* xs;
  const W* weight;
  const B* bias;
  Y* ys;
  int64_t x_stride, y_stride, count, width, tasks;
  float eps, weight_offset;
} forward_job;

// Each row is written in the loop that sums the next, so reads and writes overlap as in a copy.
static void forward_rows(const void* shared, int64_t task) {
  const forward_job job = *(const forward_job*)shared;
  const X* first = job.xs + share(job.count, task, job.tasks) * job.x_stride;
  float squares = ROW_SUM(job.width, LOAD(first) * LOAD(first));
  EACH_OF_SHARE (row, job.count, task, job.tasks) {
    const X* x = job.xs + row * job.x_stride;
    const X* next = row + 1 < last ? x + job.x_stride : x;
    Y* y = job.ys + row * job.y_stride;
    const float scale = 1 / sqrtf(squares / job.width + job.eps);
    // clang-format off
    squares = ROW_SUM(job.width, ({
      PREFETCH(next);
      PREFETCH(y);
      const floats coming = LOAD(next), scaled = LOAD(x) * scale * GAIN(job);
      STORE(y, HAS_BIAS ? scaled + LOAD(job.bias) : scaled);
      coming * coming;
    }));
    // clang-format on
  }
}

void rms_norm_forward(const X* xs, int64_t x_stride, const W* weight, const B* bias, Y* ys,
                      int64_t y_stride, float eps, float weight_offset, int64_t count,
                      int64_t width, int32_t threads, void* pool) {
  const int64_t tasks = task_count(count, threads);
  const forward_job job = {xs,    weight, bias,  ys,  x_stride,     y_stride,
                           count, width,  tasks, eps, weight_offset};
  in_parallel(threads, pool, count * width, tasks, forward_rows, &job);
}

#else

typedef struct {
  const Y* dys;
  const X* xs;
  const W* weight;
  X* dxs;
  float* partials;
  int64_t dy_stride, x_stride, count, width, teams;
  float eps, weight_offset;
} backward_job;

static void backward_rows(const void* shared, int64_t team) {
  const backward_job job = *(const backward_job*)shared;
  const int64_t columns = (WEIGHT_GRAD + BIAS_GRAD) * job.width;
  float* dweight = job.partials + team * columns;
  float* dbias = dweight + WEIGHT_GRAD * job.width;
  for (int64_t column = 0; column < columns; ++column) dweight[column] = 0;

  EACH_OF_SHARE (row, job.count, team, job.teams) {
    const X* x = job.xs + row * job.x_stride;
    const Y* dy = job.dys + row * job.dy_stride;
    X* dx = job.dxs + row * job.width;
    const float scale = 1 / sqrtf(ROW_SUM(job.width, LOAD(x) * LOAD(x)) / job.width + job.eps);
    const float projection =
        ROW_SUM(job.width, LOAD(x) * (LOAD(dy) * GAIN(job))) * scale / job.width;
    EACH_VECTOR(job.width, {
      const floats normed = LOAD(x) * scale, incoming = LOAD(dy);
      STORE(dx, (incoming * GAIN(job) - normed * projection) * scale);
      if (WEIGHT_GRAD) STORE(dweight, LOAD(dweight) + incoming * normed);
      if (BIAS_GRAD) STORE(dbias, LOAD(dbias) + incoming);
    });
  }
}

void rms_norm_backward(const Y* dys, int64_t dy_stride, const X* xs, int64_t x_stride,
                       const W* weight, X* dxs, float* partials, float eps, float weight_offset,
                       int64_t count, int64_t width, int64_t teams, int32_t threads, void* pool) {
  const backward_job job = {dys,      xs,    weight, dxs,   partials, dy_stride,
                            x_stride, count, width,  teams, eps,      weight_offset};
  in_parallel(threads, pool, count * width, teams, backward_rows, &job);
}

#endif
