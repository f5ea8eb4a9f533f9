// What becomes of an epilogue's outputs. Each warp stores its own, so none waits for another.
#pragma once
#include "poison.cuh"
#include "reductions.cuh"
#include "staging.cuh"

// Each storer has `index`, its place in `Params::arrays`, and takes one chunk at a time.
template <int index, class Element, bool scatters> struct Storer {
  static constexpr int kIndex = index;

  // An int32 has no NaN to say so. No message is printed, since a call would serialize the wgmmas.
  static void trap_on_overflow(const Patch& patch, Chunk chunk, const Values& values) {
    if constexpr (same<Element, int32_t>) {
      bool overflows = false;
      UNROLL for (int i = 0; i < kChunkValues; ++i) {
        const bool is_outside =
            (values[i] >= Real(0x1p31 - 0.5)) | (values[i] < Real(-0x1p31 - 0.5));
        overflows |= is_outside & patch.has(chunk.slab, chunk.first + i);
      }
      if (overflows) __trap();
    }
  }

  static void poison_at(const Params& params, const Patch& patch, int row, int column) {
    const int target = scatters ? params.scatter.checked(row) : row;
    if (target >= 0) poison(*patch.at<Element>(params.arrays[index], target, column));
  }
};

// For contiguous rows, `width` elements a lane.
template <int index, class Element, int width, bool scatters>
struct LineStorer : Storer<index, Element, scatters> {
  static constexpr bool kMovesRows = scatters || kHasPhases;

  static void store(const Params& params, const Patch& patch, Staged<Element> staged, Chunk chunk) {
    using Word = typename WordOf<width * sizeof(Element)>::type;
    constexpr int kLanesAcross = CHUNK / width < 32 ? CHUNK / width : 32;
    const Matrix& matrix = params.arrays[index];
    const int down = lane() / kLanesAcross, across = lane() % kLanesAcross * width;
    const int top = patch.top(chunk.slab) + down,
              left = patch.first_column + 2 * chunk.first + across;
    Element* line = patch.at<Element>(matrix, top, 0) + left;
    UNROLL for (int row = 0; row < 16; row += 32 / kLanesAcross) {
      const int target = kMovesRows ? patch.target(chunk.slab, down + row) : 0;
      if constexpr (kMovesRows) line = patch.at<Element>(matrix, target, 0) + left;
      UNROLL for (int column = 0; column < CHUNK; column += kLanesAcross * width) {
        if (down + row >= 16) continue;
        const Word word = *reinterpret_cast<Word*>(staged.at(down + row, across + column));
        if ((kMovesRows ? target >= 0 : row < patch.m - top) && column < patch.n - left)
          *reinterpret_cast<Word*>(line + column) = word;
      }
      line += 32 / kLanesAcross * matrix.row_stride;
    }
  }

  void take(const Params& params, const Patch& patch, Staging& staging, Chunk chunk,
            const Values& values) {
    const Staged<Element> staged{staging.acquire()};
    staged.write(values);
    __syncwarp();
    store(params, patch, staged, chunk);
    staging.release();
  }
};

template <int index, class Element, int map, bool transposed>
struct TmaStorer : Storer<index, Element, false> {
  static constexpr bool kSharesMatrix = kGroups == Groups::kOfRows;

  void take(const Params& params, const Patch& patch, Staging& staging, Chunk chunk,
            const Values& values) {
    const int slab = chunk.slab, first = chunk.first;
    const Staged<Element> staged{staging.acquire()};
    if constexpr (transposed)
      staged.write_transposed(values);
    else
      staged.write(values);
    fence_proxy_async();
    __syncwarp();
    const int row = patch.top(slab), column = patch.first_column + 2 * first;
    const TmaCoord corner = {transposed ? row : column, transposed ? column : row,
                             kSharesMatrix ? 0 : patch.inner, patch.outer};
    // TMA would run on into the next group's rows.
    if (kSharesMatrix && row + 16 > patch.m)
      LineStorer<index, Element, 16 / sizeof(Element), false>::store(params, patch, staged, chunk);
    else if (elect_sync())
      tma_store(staging.maps[map], corner, shared_address(staged.buffer));
    staging.release();
  }
};

// For any strides and any element type.
template <int index, class Element, bool scatters>
struct ElementStorer : Storer<index, Element, scatters> {
  void take(const Params& params, const Patch& patch, Staging&, Chunk chunk, const Values& values) {
    const int slab = chunk.slab, first = chunk.first;
    UNROLL for (int i = 0; i < kChunkValues; ++i) {
      const int row =
          scatters ? patch.target(slab, lane() / 4 + i / 2 % 2 * 8) : patch.row(slab, i);
      Element* address = patch.at<Element>(params.arrays[index], row, patch.column(first + i));
      if (patch.has(slab, first + i) && !(scatters && row < 0))
        *address = narrow<Element>(values[i]);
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

  static void trap_on_overflow(const Patch&, Chunk, const Values&) {}

  static void poison_at(const Params& params, const Patch& patch, int row, int column) {
    poison(*patch.at<Real>(params.arrays[index], over_rows ? patch.down : row,
                           over_columns ? patch.across : column));
  }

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
