// The k largest of each row. Its indices serve as a heap, whose root is the least so far.
#include "skeleton.h"

typedef struct job {
  host host;
  grid grid;
  rows xs;
  X* values;
  T* indices;
  int64_t k;
} job;

// NaN is the largest, and of two that are equal, the earlier.
INLINE int is_below(const X* x, int64_t first, int64_t second) {
  const float a = rl_to_float(x[first]), b = rl_to_float(x[second]);
  if (a != a || b != b) return b != b && (a == a || first > second);
  return a < b || (a == b && first > second);
}

// Puts `column` in the place of heap[at], or further down.
static void sink(const X* x, T* heap, int64_t size, int64_t at, int64_t column) {
  for (int64_t child; (child = 2 * at + 1) < size; at = child) {
    child += child + 1 < size && is_below(x, heap[child + 1], heap[child]);
    if (!is_below(x, heap[child], column)) break;
    heap[at] = heap[child];
  }
  heap[at] = column;
}

static void select_rows(const void* shared, share own) {
  const job job = *(const struct job*)shared;
  for (int64_t row = own.first; row < own.last; ++row) {
    const X* x = ROW_AT(X, job.xs, place_of(job.grid, row));
    T* heap = job.indices + row * job.k;
    for (int64_t at = job.k - 1; at >= 0; --at) sink(x, heap, job.k, at, at);
    float least = rl_to_float(x[heap[0]]);
    for (int64_t column = job.k; column < job.grid.width && least == least; ++column) {
      if (rl_to_float(x[column]) <= least) continue;
      sink(x, heap, job.k, 0, column);
      least = rl_to_float(x[heap[0]]);
    }
    for (int64_t size = job.k - 1; size >= 0; --size) {
      const T root = heap[0];
      sink(x, heap, size, 0, heap[size]);
      heap[size] = root, job.values[row * job.k + size] = x[root];
    }
  }
}

void topk(job job) { share_out(job.host, job.grid, job.grid.count, 0, select_rows, &job); }
