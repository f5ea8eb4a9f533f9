// LoRA's thin products, by mma.sync. Fragments come straight from global memory: a product's K may
// be taken in any order, so a thread's part of it is one vector. With DROPS, a wide matrix meets
// dropout.
#pragma once
#include "dropout.cuh"
#include "ridgeline/ptx/mma.cuh"
#include "ridgeline/ptx/warp.cuh"

using namespace ptx;

// A launch has `count` problems. Each has a wide matrix of its own, and `rank` of the `ranks`
// columns of `thin`, from `first` on. Those are also its rows of `factors`, or of each of the
// `splits` parts of `partials`, whose rows are `pitch` apart.
struct Params {
  T *wides[3], *thin, *factors;
  float* partials;
  const uint64_t* seed;
  int64_t widths[3], rows, pitch, count, first, rank, ranks, threshold, splits;
};

// Blocks take RANKS ranks at a time. Those that may read the same rows are neighbours, for L2.
struct Share {
  int first, adapter, width, place;
  const T* wide;

  explicit Share(const Params& params) {
    const int rank = params.rank, chunks = int(params.count) * rank / RANKS;
    const int within = blockIdx.x % chunks * RANKS;
    first = params.first + within, adapter = first / rank, place = blockIdx.x / chunks;
    width = params.widths[within / rank], wide = params.wides[within / rank];
  }
};

inline Vector load(const T* matrix, int64_t pitch, int64_t row, int column, bool exists) {
  return exists ? *reinterpret_cast<const Vector*>(matrix + row * pitch + column) : Vector{};
}

// The same element of two words, as a word.
inline uint32_t paired(uint32_t first, uint32_t second, int element) {
  return element % 2 ? first >> 16 | second & 0xffff0000 : first & 0xffff | second << 16;
}

// Fragments of B, from vectors of four rows that are its K. Product `column` takes that of each.
inline void multiply_columns(float (&sums)[8][4], const uint32_t (&a)[4], const Vector (&rows)[4]) {
  UNROLL for (int column = 0; column < 8; ++column) {
    const int at = column / 2;
    const uint32_t b[2] = {paired(rows[0].words[at], rows[1].words[at], column),
                           paired(rows[2].words[at], rows[3].words[at], column)};
    mma_sync<T>(sums[column], a, b);
  }
}

struct Dropout : Masks {
  explicit Dropout(const Params& params) : Masks(DROPS ? *params.seed : 0, params.threshold) {}

  void apply(Vector& upper, Vector& lower, uint32_t adapter, uint32_t row, uint32_t column) const {
    if constexpr (!DROPS) return;
    const Vector drawn = bits(adapter, row, column);
    UNROLL for (int at = 0; at < 4; ++at) {
      upper.words[at] &= (fates(drawn.words[at], false) >> 15 & 0x10001) * 0xffff;
      lower.words[at] &= (fates(drawn.words[at], true) >> 15 & 0x10001) * 0xffff;
    }
  }
};
