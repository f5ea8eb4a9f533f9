// The row skeleton for the CPU: loops over a row's vectors, and how rows are shared out.
//
// Inside EACH_VECTOR and ROW_SUM, `LOAD(row)` and `STORE(row, values)` access the current columns.
#pragma once
#include "threads.h"
#include "vectors.h"

#define LOAD(row) FOR_TYPE(load, row)((row) + column, lanes)
#define STORE(row, values) FOR_TYPE(store, row)((row) + column, lanes, values)
#define PREFETCH(row) __builtin_prefetch((const char*)((row) + column) + 1024)

// The body is expanded twice, so that the main loop knows its vectors to be whole.
#define EACH_VECTOR(width, ...)                          \
  do {                                                   \
    int64_t column = 0;                                  \
    for (; column + LANES <= (width); column += LANES) { \
      const int lanes = LANES;                           \
      __VA_ARGS__                                        \
    }                                                    \
    if (column < (width)) {                              \
      const int lanes = (width) - column;                \
      __VA_ARGS__                                        \
    }                                                    \
  } while (0)

// The sum over a row of `term`, which has to be zero where its loads are. Four chains hide the
// latency of an addition, and a double takes over from them before a long row loses digits.
#define ROW_SUM(width, term)                                                    \
  ({                                                                            \
    double total = 0;                                                           \
    for (int64_t column = 0; column < (width);) {                               \
      const int64_t end = column + 4096 < (width) ? column + 4096 : (width);    \
      floats chains[4] = {{0}};                                                 \
      while (column + 4 * LANES <= end)                                         \
        _Pragma("GCC unroll 4") for (int i = 0; i < 4; ++i, column += LANES) {  \
          const int lanes = LANES;                                              \
          chains[i] += (term);                                                  \
        }                                                                       \
      for (; column < end; column += LANES) {                                   \
        const int lanes = end - column < LANES ? end - column : LANES;          \
        chains[0] += (term);                                                    \
      }                                                                         \
      total += sum_of_lanes((chains[0] + chains[1]) + (chains[2] + chains[3])); \
    }                                                                           \
    (float)total;                                                               \
  })

// The first of `items` that belongs to `task`, when `tasks` share them evenly.
INLINE int64_t share(int64_t items, int64_t task, int64_t tasks) {
  return items / tasks * task + (task < items % tasks ? task : items % tasks);
}

// The body may compare `item` with `last`, the end of the share.
#define EACH_OF_SHARE(item, items, task, tasks)                                        \
  for (int64_t item = share(items, task, tasks), last = share(items, task + 1, tasks); \
       item < last; ++item)

// A few tasks a thread even out slow cores and still give each a long run of memory.
INLINE int64_t task_count(int64_t items, int32_t threads) {
  return items < 4 * threads ? items : 4 * threads;
}

// For ops with no reduction, which share out tiles: runs of columns within one row.
enum { TILE_COLUMNS = 16384 };

typedef struct {
  int64_t row, start, width;
} tile;

INLINE int64_t tiles_in_row(int64_t width) { return (width + TILE_COLUMNS - 1) / TILE_COLUMNS; }

INLINE tile tile_at(int64_t index, int64_t width) {
  const int64_t start = index % tiles_in_row(width) * TILE_COLUMNS;
  return (tile){index / tiles_in_row(width), start,
                width - start < TILE_COLUMNS ? width - start : TILE_COLUMNS};
}
