// AdamW's two passes over a table of tensors, on a CPU. A task is one chunk.
#include <math.h>

#include "threads.h"
#define INLINE static inline
#include "update.h"

static void sum_chunk(const void* shared, int64_t chunk) {
  const job* given = shared;
  const tensor own = tensor_of(given, chunk);
  const int64_t first = (chunk - own.first_chunk) * CHUNK;
  double sum = 0;
  for (int64_t i = first; i < first + CHUNK && i < own.count; ++i)
    sum += (double)widen(own.gradient[i]) * widen(own.gradient[i]);
  given->numbers[chunk] = sum;
}

static void update_chunk(const void* shared, int64_t chunk) {
  const tensor own = tensor_of(shared, chunk);
  const int64_t first = (chunk - own.first_chunk) * CHUNK;
  const factors by = factors_of(shared, own, first);
  const uint32_t count = own.count - first < CHUNK ? own.count - first : CHUNK;
  for (uint32_t place = 0; place < count; ++place) update_one(own, first, place, by);
}

void sum_squares(job given) {
  in_parallel(given.threads, given.pool, given.chunks * CHUNK, given.chunks, sum_chunk, &given);
}

void update(job given) {
  if (given.numbers[2]) return;
  in_parallel(given.threads, given.pool, given.chunks * CHUNK, given.chunks, update_chunk, &given);
}
