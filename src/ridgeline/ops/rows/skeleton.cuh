// The row skeleton: when operands are loaded, and the passes over them. An op includes this file.
//
// A row that fits in a span is read once and held in registers. With STREAMS, each pass reads it
// again. layout.cuh says who takes which elements, and reduce.cuh how their results are merged.
#pragma once
#include "layout.cuh"
#include "reduce.cuh"

namespace rows {

// This thread's slots of an operand, in registers.
template <class Element> struct Held {
  Pack<Element, VEC> vectors[VECS];
  Pack<Element, 1> edges[RAGGED ? kEdges : 1];

  template <int n> Floats<n> operator[](Slot<n> slot) const {
    if constexpr (n == VEC)
      return vectors[slot.index].floats();
    else
      return edges[slot.index].floats();
  }
};

// An operand whose loads for a span are all started at once, so that they overlap.
// `shifts`: its vectors may be aligned otherwise than the row's.
template <class Element, bool shifts = SHIFTS> class Input : public Held<Element> {
  const Element* data;

 public:
  Input(const Columns& columns, const Element* data) : data(data) {
    if constexpr (!STREAMS) fetch(columns, columns.start()), fetch_edges(columns);
  }
  Input(const Row& row, const Rows<const Element>& rows) : Input(row, row.in(rows)) {}

  void fetch(const Columns& columns, int start) {
    if constexpr (shifts) {
      const int shift = Window<Element, VEC>::shift_of(data + columns.first);
      Window<Element, VEC> windows[VECS];
      columns.each_vector(start, [&](auto at) { windows[at.index].fill(data + at.column, shift); });
#pragma unroll
      for (int i = 0; i < VECS; ++i) this->vectors[i] = windows[i].shifted(shift);
    } else {
      columns.each_vector(start,
                          [&](auto at) { this->vectors[at.index] = load<VEC>(data + at.column); });
    }
  }

  void fetch_edges(const Columns& columns) {
    columns.each_edge([&](auto at) { this->edges[at.index] = load<1>(data + at.column); });
  }
};

// An operand that is loaded where it is used, to save registers: a weight, which is in the cache.
template <class Element> class LateInput {
  const Element* data;

 public:
  LateInput(const Columns&, const Element* data) : data(data) {}
  void fetch(const Columns&, int) {}
  void fetch_edges(const Columns&) {}

  template <int n> Floats<n> operator[](Slot<n> slot) const {
    if constexpr (RAGGED && n > 1) {
      Window<Element, n> window;
      const int shift = window.shift_of(data + slot.column);
      window.fill(data + slot.column, shift);
      return window.shifted(shift).floats();
    } else {
      return load<n>(data + slot.column).floats();
    }
  }
};

// Stands for an operand that was left out.
template <int value> struct Constant {
  void fetch(const Columns&, int) {}
  void fetch_edges(const Columns&) {}
  template <int n> Floats<n> operator[](Slot<n>) const { return value; }
};

// The sum of two operands, rounded to the type of the second. Only the sum takes up registers.
template <class Left, class Right> class Added : public Held<Right> {
  Input<Left> left;
  Input<Right> right;

  void add_vectors() {
#pragma unroll
    for (int i = 0; i < VECS; ++i)
      this->vectors[i] = Pack<Right, VEC>::of(left.vectors[i].floats() + right.vectors[i].floats());
  }
  void add_edges() {
#pragma unroll
    for (int i = 0; i < kEdges; ++i)
      this->edges[i] = Pack<Right, 1>::of(left.edges[i].floats() + right.edges[i].floats());
  }

 public:
  Added(const Row& row, const Rows<const Left>& lefts, const Rows<const Right>& rights)
      : left(row, lefts), right(row, rights) {
    if constexpr (!STREAMS) add_vectors(), add_edges();
  }
  void fetch(const Columns& columns, int start) {
    left.fetch(columns, start), right.fetch(columns, start), add_vectors();
  }
  void fetch_edges(const Columns& columns) {
    left.fetch_edges(columns), right.fetch_edges(columns), add_edges();
  }
};

// An operand with one element for each column, or `otherwise` in its place.
template <bool present, int otherwise, bool early, class Element>
auto for_columns(const Columns& columns, const Element* data) {
  if constexpr (!present)
    return Constant<otherwise>{};
  else if constexpr (early)
    return Input<Element, RAGGED>(columns, data + columns.origin);
  else
    return LateInput<Element>(columns, data + columns.origin);
}

// A pass: over(row, a, b)(function) calls function(slot, a's values, b's values) for each slot.
template <class... Inputs> auto over(const Columns& columns, Inputs&... inputs) {
  return [&](auto function) {
    const auto visit = [&](auto slot) { function(slot, inputs[slot]...); };
    if constexpr (STREAMS) {
#pragma unroll 1
      for (int start = columns.start(); start < columns.end; start += kSpan) {
        (inputs.fetch(columns, start), ...);
        columns.each_vector(start, visit);
      }
      (inputs.fetch_edges(columns), ...);
    } else {
      columns.each_vector(columns.start(), visit);
    }
    columns.each_edge(visit);
  };
}

// Has the L2 cache fetch a row that this thread will read later.
template <class Element> void prefetch(const Row& row, const Rows<const Element>& rows) {
  const Element* data = row.in(rows);
  row.each_vector(row.start(), [&](auto at) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(data + at.column));
  });
}

// Sums a value over all rows of a RowWalk, for pieces of at most one span.
class ColumnSum {
  Floats<VEC> vectors[VECS];
  Floats<1> edges[RAGGED ? kEdges : 1];

  template <int n> Floats<n>& operator[](Slot<n> slot) {
    if constexpr (n == VEC)
      return vectors[slot.index];
    else
      return edges[slot.index];
  }

  template <int n> static void add_other_rows(Floats<n>& sum) {
    __shared__ Pack<float, n> sums[kBlock / 2];
#pragma unroll 1
    for (int half = kBlock / 2; half >= THREADS; half /= 2) {
      __syncthreads();
      if (threadIdx.x / half == 1) sums[threadIdx.x - half] = Pack<float, n>::of(sum);
      __syncthreads();
      if (threadIdx.x < half) sum = sum + sums[threadIdx.x].floats();
    }
  }

 public:
  ColumnSum() {
#pragma unroll
    for (auto& sum : vectors) sum = 0.0f;
#pragma unroll
    for (auto& sum : edges) sum = 0.0f;
  }

  template <int n> void add(Slot<n> slot, const Floats<n>& values) {
    (*this)[slot] = (*this)[slot] + values;
  }

  // Writes the team's row of `partials`, or the total if no other team has these columns.
  // Every thread of the block has to call it.
  template <class Element>
  void finish(const Grid& grid, const Columns& columns, float* partial, Element* total) {
    if constexpr (ROWS > 1) {
#pragma unroll
      for (auto& sum : vectors) add_other_rows(sum);
#pragma unroll
      for (int i = 0; i < kEdges; ++i) add_other_rows(edges[i]);
    }
    if (threadIdx.x >= THREADS) return;
    const auto write = [&](auto* to) {
      const auto write_slot = [&](auto at) {
        const auto& sum = (*this)[at];
        if constexpr (RAGGED)
#pragma unroll
          for (int i = 0; i < sum.kLanes; ++i) to[at.column + i] = sum.lane[i];
        else
          store(to + at.column, sum);
      };
      columns.each_vector(columns.start(), write_slot);
      columns.each_edge(write_slot);
    };
    grid.groups() == 1 ? write(total + columns.origin) : write(partial + columns.origin);
  }
};

// Row kernels are launched with PDL: this comes before their first global access.
inline void begin() {
  rl_wait_for_previous_kernel();
  rl_release_next_kernel();
}

}  // namespace rows

#define ROW_KERNEL __global__ void __launch_bounds__(rows::kBlock, BLOCKS_PER_SM)
