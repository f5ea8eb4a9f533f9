// What the main loops for every GPU share. A block does one job. All its threads load by cp.async,
// a step ahead, and each warp multiplies its own rows by mma.sync.
#pragma once
#include "fragments.cuh"
#include "ridgeline/ptx/cp_async.cuh"
#include "ridgeline/ptx/mma.cuh"

namespace sdpa {

// `row_at` gives where a row is, or null for zeros. Eight threads share a row.
template <int rows, int width, class RowAt>
void load(Tile<rows, width>& tile, const T* anywhere, RowAt row_at) {
#pragma unroll
  for (int first = 0; first < rows; first += THREADS / 8) {
    const int row = first + threadIdx.x / 8;
    if (rows % (THREADS / 8) && row >= rows) break;
    const T* source = row_at(row);
#pragma unroll
    for (int slab = 0; slab < tile.kSlabs; ++slab) {
      const int piece = 8 * slab + threadIdx.x % 8;
      const bool is_real = source && (64 * slab + 64 <= width || 8 * piece < width);
      const uint32_t target =
          tile.address(threadIdx.x / 8, threadIdx.x % 8) + 128 * first + slab * tile.kSlabBytes;
      cp_async(target, is_real ? source + 8 * piece : anywhere, is_real ? 16 : 0);
    }
  }
}

// So many tokens of a head.
template <class Tile>
void load(Tile& tile, const Heads<T>& array, int item, int token, int head, int count) {
  const T* first = array.at(item, token, head);
  load(tile, array.data,
       [&](int row) { return row < count ? first + row * array.token_stride : nullptr; });
}

// The products of runs of 16 rows of `left`, from `row` on, with the rows of `right`.
template <int runs, int rows, int width>
void multiply(Logits (&logits)[runs], const Tile<rows, width>& left, int row,
              const Tile<COLUMNS, width>& right) {
  clear(logits);
#pragma unroll
  for (int piece = 0; 8 * piece < width; piece += 2) {
    uint32_t a[runs][4], b[4];
    const uint32_t of_left =
        left.address(row + lane() % 16, piece % 8 + lane() / 16) + piece / 8 * left.kSlabBytes;
    const uint32_t of_right =
        right.address(lane() / 16 * 8 + lane() % 8, piece % 8 + lane() / 8 % 2) +
        piece / 8 * right.kSlabBytes;
#pragma unroll
    for (int run = 0; run < runs; ++run) ldmatrix(of_left + 16 * 128 * run, a[run]);
#pragma unroll
    for (int column = 0; column < COLUMNS; column += 16) {
      ldmatrix(of_right + 128 * column, b);
#pragma unroll
      for (int i = 0; i < 2 * runs; ++i)
        mma_sync<T>(&logits[i / 2][column / 2 + i % 2 * 4], a[i / 2], b + i % 2 * 2);
    }
  }
}

// Adds the rows of `right`, weighted by `words`, to the sums.
template <int runs, int width>
void accumulate(Sums<width> (&sums)[runs], const Words (&words)[runs],
                const Tile<COLUMNS, width>& right) {
#pragma unroll
  for (int column = 0; column < COLUMNS; column += 16) {
#pragma unroll
    for (int piece = 0; 8 * piece < width; piece += 2) {
      uint32_t b[4];
      const uint32_t own =
          right.address(lane() % 16, piece % 8 + lane() / 16) + piece / 8 * right.kSlabBytes;
      ldmatrix<true>(own + 128 * column, b);
#pragma unroll
      for (int i = 0; i < 2 * runs; ++i)
        mma_sync<T>(&sums[i / 2][4 * piece + i % 2 * 4], words[i / 2][column / 16], b + i % 2 * 2);
    }
  }
}

// `load` and `work` get a step's number and its stage.
template <class Load, class Work> void in_two_stages(int steps, Load load, Work work) {
  if (steps) load(0, 0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    cp_async_commit_group(), cp_async_wait_group<0>();
    named_barrier_sync(1, THREADS);  // warps of two roles come to it in different copies of this
    if (step + 1 < steps) load(step + 1, ~step & 1);
    work(step, step & 1);
  }
}

}  // namespace sdpa
