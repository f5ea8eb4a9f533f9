// What becomes of an epilogue's outputs. Each warp stores its own, so none waits for another.
#pragma once
#include "reductions.cuh"
#include "staging.cuh"

// Each storer has `index`, its place in `Params::arrays`, and takes one chunk at a time.

template <int index, class Element, int map, bool transposed> struct TmaStorer {
  static constexpr int kIndex = index;

  void take(const Params&, const Patch& patch, Staging& staging, Chunk chunk,
            const Values& values) {
    const int slab = chunk.slab, first = chunk.first;
    const Staged<Element> staged{staging.acquire()};
    if constexpr (transposed)
      staged.write_transposed(values);
    else
      staged.write(values);
    fence_for_bulk_copies();
    __syncwarp();
    const int row = patch.top(slab), column = patch.first_column + 2 * first;
    const Corner corner = {transposed ? row : column, transposed ? column : row, patch.inner,
                           patch.outer};
    if (is_elected()) store_box(staging.maps[map], corner, shared_address(staged.buffer));
    staging.release();
  }
};

// For contiguous rows, `width` elements a lane.
template <int index, class Element, int width> struct LineStorer {
  static constexpr int kIndex = index;

  void take(const Params& params, const Patch& patch, Staging& staging, Chunk chunk,
            const Values& values) {
    const int slab = chunk.slab, first = chunk.first;
    using Word = typename WordOf<width * sizeof(Element)>::type;
    constexpr int kLanesAcross = CHUNK / width < 32 ? CHUNK / width : 32;
    const Staged<Element> staged{staging.acquire()};
    staged.write(values);
    __syncwarp();
    const Matrix& matrix = params.arrays[index];
    const int down = lane() / kLanesAcross, across = lane() % kLanesAcross * width;
    const int top = patch.top(slab) + down, left = patch.first_column + 2 * first + across;
    Element* line = patch.at<Element>(matrix, top, 0) + left;
    UNROLL for (int row = 0; row < 16; row += 32 / kLanesAcross) {
      UNROLL for (int column = 0; column < CHUNK; column += kLanesAcross * width) {
        if (down + row >= 16) continue;
        const Word word = *reinterpret_cast<Word*>(staged.at(down + row, across + column));
        if (row < patch.m - top && column < patch.n - left)
          *reinterpret_cast<Word*>(line + column) = word;
      }
      line += 32 / kLanesAcross * matrix.row_stride;
    }
    staging.release();
  }
};

// For any strides and any element type.
template <int index, class Element> struct ElementStorer {
  static constexpr int kIndex = index;

  void take(const Params& params, const Patch& patch, Staging&, Chunk chunk, const Values& values) {
    const int slab = chunk.slab, first = chunk.first;
    UNROLL for (int i = 0; i < kChunkValues; ++i) {
      Element* address =
          patch.at<Element>(params.arrays[index], patch.row(slab, i), patch.column(first + i));
      if (patch.has(slab, first + i)) *address = narrow<Element>(values[i]);
    }
  }
};

// Reduces a warp's patch, and leaves the partial results for reduce.cuh to finish. Along a
// reduced axis, the array has one element for each patch.
template <int index, class Reduction, bool over_rows, bool over_columns> class Reducer {
  static constexpr int kKept = !over_rows ? 2 * kOutSlabs : over_columns ? 1 : CHUNK / 4;
  Real kept_[kKept];

  // Merges the lanes whose numbers differ in the bits from `low` to `high`.
  static Real across_lanes(Real value, int low, int high) {
    UNROLL for (int bit = low; bit <= high; bit *= 2) {
      value = Reduction::merge(value, __shfl_xor_sync(~0u, value, bit));
    }
    return value;
  }

 public:
  static constexpr int kIndex = index;

  void take(const Params& params, const Patch& patch, Staging&, Chunk chunk, const Values& values) {
    const int slab = chunk.slab, first = chunk.first;
    const bool starts = slab == 0 && (first == 0 || !over_columns);
    const bool ends =
        slab == kOutSlabs - 1 && (first + kChunkValues == kOutColumns / 2 || !over_columns);
    if (starts) {
      UNROLL for (Real& value : kept_) value = Reduction::identity();
    }
    UNROLL for (int i = 0; i < kChunkValues; ++i) {
      Real& kept = kept_[!over_rows ? 2 * slab + i / 2 % 2 : over_columns ? 0 : i / 4 * 2 + i % 2];
      const bool counts =
          (!over_rows || patch.has_row(slab, i)) && (!over_columns || patch.has_column(first + i));
      if (counts) kept = Reduction::merge(kept, values[i]);
    }
    if (!ends) return;
    constexpr int kLow = over_columns ? 1 : 4, kHigh = over_rows ? 16 : 2;
    UNROLL for (int j = 0; j < kKept; ++j) {
      const Real total = across_lanes(kept_[j], kLow, kHigh);
      const int row = over_rows ? patch.down : patch.row(j / 2, j % 2 * 2);
      const int column = over_columns ? patch.across : patch.column(first + j / 2 * 4 + j % 2);
      const bool inside = (over_rows || row < patch.m) && (over_columns || column < patch.n);
      if (inside && !(lane() & (2 * kHigh - kLow)))
        *patch.at<Real>(params.arrays[index], row, column) = total;
    }
  }
};
