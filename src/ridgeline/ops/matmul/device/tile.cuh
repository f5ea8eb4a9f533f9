// What a matmul kernel is given, and which warp holds which part of a tile.
//
// The kernel computes A times B transposed: both operands are (rows, K). One of them may have two
// sources, as in a gated GEMM. Those fill half of its tile each, and give two accumulators.
#pragma once
#include "im2col.cuh"
#include "matrix.cuh"
#include "ridgeline/ptx/shared.cuh"
#include "ridgeline/ptx/warp.cuh"
#include "words.cuh"

// How the operands are multiplied.
enum class Math { kHalf, kE4m3, kE5m2, kInt8, kTf32, kTripleTf32, kFloat32, kFloat64, kWidened };
constexpr Math kMath = Math(A_MATH);
constexpr bool kIsFp8 = kMath == Math::kE4m3 || kMath == Math::kE5m2;

// A step along K is one line of the swizzle, whatever the type.
constexpr int kLineBytes = 128, kTileK = TILE_K;
constexpr int kAccumulators = A_SOURCES * B_SOURCES;
constexpr int kTileWarps = WARPS_M * WARPS_N;

// A warp holds slabs of 16 rows, which take turns with those of the other warps.
constexpr int kSlabs = TILE_M / (16 * WARPS_M), kColumns = TILE_N / WARPS_N;
constexpr int kSlabPitch = 16 * WARPS_M;

// The same, counted in the result.
constexpr int kOutM = TILE_M / A_SOURCES, kOutN = TILE_N / B_SOURCES;
constexpr int kOutSlabs = kSlabs / A_SOURCES, kOutColumns = kColumns / B_SOURCES;

enum class Split { kNone, kSerial, kParallel, kCluster };
constexpr Split kSplit = Split(SPLIT);

// Offsets may cut the rows or K into groups, which count as the inner batch axis. Or a launch may
// have a list of problems.
enum class Groups { kNone, kOfRows, kOfK, kList };
constexpr Groups kGroups = Groups(GROUPS);
constexpr bool kHasOffsets = kGroups == Groups::kOfRows || kGroups == Groups::kOfK;

// A vector of int32 or int64, whose values should lie below `bound`.
struct Indices {
  const void* data;
  int64_t stride, is_wide, bound;

  int64_t at(int i) const {
    return is_wide ? static_cast<const int64_t*>(data)[i * stride]
                   : static_cast<const int*>(data)[i * stride];
  }

  // -1 if it is out of range.
  int checked(int i) const {
    const int64_t index = at(i);
    return uint64_t(index) < uint64_t(bound) ? index : -1;
  }

  // An offset, which is neither less than the one before nor past the end.
  int clamped(int i, int least) const { return max(int64_t(least), min(at(i), bound)); }
};

union Number {
  Real value;
  int64_t integer;
};

struct Params {
  int64_t outer, inner, m, n, k;
  int64_t splits;  // of K
  int64_t band;    // rows of clusters that the scheduler finishes together
  Matrix operands[3];
  Matrix partials;
  unsigned* arrivals;
  Matrix arrays[ARRAYS];  // the epilogue's inputs, then its outputs
  Number numbers[NUMBERS];
  Matrix scales[3];  // of each operand, for each step
  Indices gathers[2], scatter, offsets;
#if FURTHER_PAIRS
  int64_t first_steps[FURTHER_PAIRS];  // `k` counts the steps of all pairs
#endif
#if SCATTERS
  int* owners;  // for each of a scatter's targets, a row that went there
#endif
#if UNFOLDING
  Window unfolding;
  const Window& window() const { return unfolding; }
#else
  const Window& window() const;  // only named, by code that such a kernel leaves out
#endif
};

struct Problems {
  Params each[PROBLEMS];
};

struct Tile {
  int outer, inner;
  int down, across;  // its place among the tiles of one matrix
  unsigned index;    // among all clusters' tiles
  int split, first_step, steps;
  int begin = 0, end = 0;  // of its group
  int problem = 0;

  int row() const { return (kGroups == Groups::kOfRows ? begin : 0) + down * kOutM; }
  int column() const { return across * kOutN; }
  int end_row(const Params& params) const { return kGroups == Groups::kOfRows ? end : params.m; }
  int end_k(const Params& params) const { return kGroups == Groups::kOfK ? end : params.k; }

  // Where a step starts. A load along K has to start on 16 bytes, which may be before the group.
  int k(int step) const {
    constexpr int kMultiple = A_TRANSPOSED && B_TRANSPOSED ? 1 : kTileK / 8;
    return (kGroups == Groups::kOfK ? begin & -kMultiple : 0) + step * kTileK;
  }
};

// A warp's part of a tile's result. Both kinds of tensor core give a thread pairs of columns:
// its value i lies in row(slab, i) and column(i).
struct Patch {
  int outer, inner;
  int first_row, first_column;
  int down, across;  // its place among all warps' patches
  int m, n;
  int places[kOutSlabs][2];  // of a thread's own rows, in a phase
  int targets[kOutSlabs];  // where a scatter or a phase puts the rows: a lane has one of each slab

  Patch(const Params& params, const Tile& tile, int warp)
      : outer(tile.outer),
        inner(tile.inner),
        first_row(tile.row() + warp % WARPS_M * 16),
        first_column(tile.column() + warp / WARPS_M * kOutColumns),
        down(tile.down * WARPS_M + warp % WARPS_M),
        across(tile.across * WARPS_N + warp / WARPS_M),
        m(tile.end_row(params)),
        n(params.n) {
    UNROLL for (int slab = 0; slab < kOutSlabs; ++slab) {
      const int row = top(slab) + lane() % 16;
      if constexpr (SCATTERS) targets[slab] = row < m ? params.scatter.checked(row) : -1;
      if constexpr (kHasPhases) {
        const Phase phase(params.window(), tile.row());
        targets[slab] = phase.place(params.window(), row, -1);
        UNROLL for (int half = 0; half < 2; ++half) {
          places[slab][half] = row_within(slab, lane() / 4 + 8 * half);
        }
      }
    }
  }

  // For a whole warp at once. It is -1 for a row that is not stored.
  int target(int slab, int within) const { return __shfl_sync(~0u, targets[slab], within); }

  int top(int slab) const { return first_row + slab * kSlabPitch; }

  // One of a slab's 16 rows in the result, for a whole warp at once. It is m or more past the end.
  int row_within(int slab, int within) const {
    return kHasPhases ? min(unsigned(target(slab, within)), m) : top(slab) + within;
  }

  int row(int slab, int i) const {
    return kHasPhases ? places[slab][i / 2 % 2] : top(slab) + lane() / 4 + i / 2 % 2 * 8;
  }

  int column(int i) const { return first_column + lane() % 4 * 2 + i / 4 * 8 + i % 2; }
  bool has_row(int slab, int i) const { return row(slab, i) < m; }
  bool has_column(int i) const { return i / 4 * 8 + i % 2 < n - column(0); }
  bool has(int slab, int i) const { return has_row(slab, i) && has_column(i); }

  template <class Element> Element* at(const Matrix& matrix, int row, int column) const {
    return matrix.at<Element>(outer, inner, row, column);
  }
};

inline float plus(float a, float b) { return a + b; }
inline double plus(double a, double b) { return a + b; }

inline int plus(int a, int b) {
  asm("add.sat.s32 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

struct Accumulators {
  alignas(16) Accumulator values[kSlabs][kColumns / 2];

  // Value i of a slab of the result, for the first or the second source.
  Accumulator& at(int source, int slab, int i) {
    return A_SOURCES > 1 ? values[source * kOutSlabs + slab][i]
                         : values[slab][source * kOutColumns / 2 + i];
  }
};
