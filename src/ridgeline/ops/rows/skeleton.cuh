// The row skeleton: which thread touches which elements, and when they are loaded.
//
// A team of CLUSTER blocks works on ROWS rows at a time, with THREADS threads of each block on
// a row. A thread takes VECS vectors of VEC elements. That makes one span of columns. A row that
// fits in a span is read once and held in registers; with STREAMS, each pass reads it again.
// `RowConfig` in config.py supplies these constants.
#pragma once
#include "reduce.cuh"
#include "vectors.cuh"

namespace rows {

constexpr int kBlock = THREADS * ROWS;
constexpr int kStep = THREADS * CLUSTER * VEC;  // from one of a thread's vectors to its next
constexpr int kSpan = kStep * VECS;

#if STREAMS
using Column = int64_t;
#else
using Column = int;
#endif

// One of this thread's vectors.
struct Slot {
  int index;
  Column column;
};

// This thread's share of one row. A row past the last has no columns.
struct Row {
  int64_t index;
  Column width;

  static Column first_column() {
    return (blockIdx.x % CLUSTER * THREADS + threadIdx.x % THREADS) * VEC;
  }

  template <class Function> void each_in_span(Column start, Function function) const {
#pragma unroll
    for (int i = 0; i < VECS; ++i)
      if (Column column = start + i * kStep; column < width) function(Slot{i, column});
  }

  template <class Function> void each(Function function) const {
    if constexpr (STREAMS)
      for (Column start = first_column(); start < width; start += kSpan)
        each_in_span(start, function);
    else
      each_in_span(first_column(), function);
  }
};

inline uint32_t team() { return blockIdx.x / CLUSTER; }

inline Row row_of(int64_t group, int64_t rows, int64_t width) {
  const int64_t index = group * ROWS + (ROWS > 1 ? threadIdx.x / THREADS : 0);
  return {index, Column(index < rows ? width : 0)};
}

// For a grid with fewer teams than groups of rows. All threads make the same number of calls.
template <class Function> void each_row(int64_t rows, int64_t width, Function function) {
  for (int64_t group = team(); group * ROWS < rows; group += gridDim.x / CLUSTER)
    function(row_of(group, rows, width));
}

// An operand of a row. If `held`, all its loads are issued at construction, so they overlap.
template <class Element, bool held = !STREAMS> class Input {
  const Element* data;
  Pack<Element> packs[held ? VECS : 1];

 public:
  Input(const Row& row, const Element* data) : data(data) {
    if constexpr (held) row.each([&](Slot slot) { packs[slot.index] = load(data + slot.column); });
  }

  Floats operator[](Slot slot) const {
    if constexpr (held)
      return packs[slot.index].floats();
    else
      return load(data + slot.column).floats();
  }
};

// Sums a value over all rows of this team, into the team's row of a matrix of partial sums.
class ColumnSum {
  float* partial;
  Row columns;
  Floats held[STREAMS ? 1 : VECS];

 public:
  ColumnSum(float* partial, int64_t width) : partial(partial), columns{0, Column(width)} {
#pragma unroll
    for (Floats& sum : held) sum = 0.0f;
    if constexpr (STREAMS) columns.each([&](Slot slot) { store(partial + slot.column, 0.0f); });
  }

  void add(Slot slot, const Floats& values) {
    if constexpr (STREAMS)
      store(partial + slot.column, load(partial + slot.column).floats() + values);
    else
      held[slot.index] = held[slot.index] + values;
  }

  // Every thread of the block has to call it.
  void finish() {
    if constexpr (ROWS > 1) add_other_rows();
    if (!STREAMS && threadIdx.x < THREADS)
      columns.each(
          [&](Slot slot) { store(partial + slot.column, held[STREAMS ? 0 : slot.index]); });
  }

 private:
  void add_other_rows() {
    __shared__ Pack<float> sums[kBlock];
#pragma unroll
    for (Floats& sum : held) {
      __syncthreads();
      sums[threadIdx.x] = Pack<float>::of(sum);
      __syncthreads();
      if (threadIdx.x < THREADS)
#pragma unroll 1
        for (int other = threadIdx.x + THREADS; other < kBlock; other += THREADS)
          sum = sum + sums[other].floats();
    }
  }
};

// For ops with no reduction: each block takes one span of its rows, however wide they are.
// The tile's columns count from `start`.
struct Tile : Row {
  int64_t start;
};

inline Tile tile_of(int64_t rows, int64_t width) {
  const uint32_t spans = (width + kSpan - 1) / kSpan;
  const int64_t start = int64_t(blockIdx.x % spans) * kSpan;
  return {row_of(blockIdx.x / spans, rows, width - start < kSpan ? width - start : kSpan), start};
}

// Row kernels are launched with PDL: this comes before their first global access.
inline void begin() {
  rl_wait_for_previous_kernel();
  rl_release_next_kernel();
}

}  // namespace rows

#define ROW_KERNEL __global__ void __launch_bounds__(rows::kBlock, BLOCKS_PER_SM)
