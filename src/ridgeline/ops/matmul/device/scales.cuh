// The tensor cores keep only some 14 bits of a sum of FP8 products. So they start again from 0
// in each step, and their sums are promoted: added to the accumulators, times that step's scales.
//
// A_SCALES and B_SCALES are how many of an operand's rows share a scale, or 0 if it has none.
#pragma once
#include "tile.cuh"

// Otherwise the lanes hold the columns' scales in turn, and pass them round.
constexpr bool kColumnsAgree = B_SCALES % kOutColumns == 0;
constexpr int kColumnScales = kColumnsAgree ? 1 : (kOutColumns + 31) / 32;

// A thread's scales for one step, or their addresses.
template <class Value> struct OfThread {
  Value rows[kSlabs][2], columns[B_SOURCES][kColumnScales];
};

struct StepScales : OfThread<float> {
  // The same scales, in registers that the next step's loads do not need.
  StepScales multiplied_out() const {
    StepScales found = *this;
    if constexpr (kColumnsAgree && B_SOURCES == 1) {
      UNROLL for (int i = 0; i < 2 * kSlabs; ++i) found.rows[i / 2][i % 2] *= columns[0][0];
      found.columns[0][0] = 1;
    }
    return found;
  }

  // For a thread's four values in a `block` of 8 columns.
  template <class Value> void promote(Value* sum, const Value* part, int slab, int block) const {
    const float* held = columns[8 * block / kOutColumns];
    const int first = 8 * block % kOutColumns;
    UNROLL for (int side = 0; side < 2; ++side) {
      const float column =
          kColumnsAgree ? held[0]
                        : __shfl_sync(~0u, held[first / 32], first % 32 + lane() % 4 * 2 + side);
      UNROLL for (int i = side; i < 4; i += 2) sum[i] += part[i] * (rows[slab][i / 2] * column);
    }
  }
};

class ScaleLoader {
  const Params& params_;
  OfThread<const float*> addresses_;
  int step_;

  template <int sharers> const float* find(const Patch& patch, int operand, int row) const {
    return sharers ? patch.at<float>(params_.scales[operand], row / max(sharers, 1), step_)
                   : nullptr;
  }

  template <int sharers> float load(const float*& address, int operand) {
    if constexpr (sharers == 0) return 1;
    const float scale = step_ * kTileK < int(params_.k) ? *address : 0;
    address += params_.scales[operand].column_stride;
    return scale;
  }

 public:
  ScaleLoader(const Params& params, const Patch& patch, int step) : params_(params), step_(step) {
    UNROLL for (int i = 0; i < 2 * kSlabs; ++i) {
      const int slab = i / 2, row = min(patch.row(slab % kOutSlabs, i % 2 * 2), patch.m - 1);
      addresses_.rows[slab][i % 2] = find<A_SCALES>(patch, slab / kOutSlabs, row);
    }
    UNROLL for (int i = 0; i < B_SOURCES * kColumnScales; ++i) {
      const int source = i / kColumnScales, j = i % kColumnScales;
      const int column =
          min(patch.first_column + (kColumnsAgree ? 0 : 32 * j + lane()), patch.n - 1);
      addresses_.columns[source][j] = find<B_SCALES>(patch, A_SOURCES + source, column);
    }
  }

  // Each step's in turn, and zeros past the end of K.
  StepScales next() {
    StepScales scales;
    UNROLL for (int i = 0; i < 2 * kSlabs; ++i) {
      const int slab = i / 2;
      scales.rows[slab][i % 2] = load<A_SCALES>(addresses_.rows[slab][i % 2], slab / kOutSlabs);
    }
    UNROLL for (int i = 0; i < B_SOURCES * kColumnScales; ++i) {
      const int source = i / kColumnScales, j = i % kColumnScales;
      scales.columns[source][j] = load<B_SCALES>(addresses_.columns[source][j], A_SOURCES + source);
    }
    ++step_;
    return scales;
  }
};
