// Dropout with no stored mask, for thin products by mma.sync. An element's fate follows from the
// seed, its adapter and its place. Fragments come straight from global memory: a product's K may be
// taken in any order, so a thread's part of it is one vector.
#pragma once
#include "ridgeline/ptx/mma.cuh"
#include "ridgeline/ptx/warp.cuh"

#define UNROLL _Pragma("unroll")

using namespace ptx;

// `wide` is (rows, width), `thin` is (rows, count * rank), and `factors` is (count * rank, width).
struct Params {
  T *wide, *thin, *factors;
  float* partials;
  const uint64_t* seed;
  int64_t rows, width, count, rank, threshold, splits;
};

// Eight elements of a row.
struct alignas(16) Vector {
  uint32_t words[4];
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

class Dropout {
  const uint64_t seed_;
  const uint32_t bias_;

 public:
  explicit Dropout(const Params& params)
      : seed_(*params.seed), bias_((0x8000 - uint32_t(params.threshold)) * 0x10001) {}

  // The top bit of each element says that it is kept. The bits are those of Philox 4x32-7.
  Vector fates(uint32_t adapter, uint32_t row, uint32_t column) const {
    Vector state = {{column / 8, row, adapter, 0}};
    UNROLL for (uint32_t round = 0; round < 7; ++round) {
      const uint64_t first = uint64_t(state.words[0]) * 0xD2511F53u;
      const uint64_t second = uint64_t(state.words[2]) * 0xCD9E8D57u;
      state = {{uint32_t(second >> 32) ^ state.words[1] ^ (uint32_t(seed_) + round * 0x9E3779B9u),
                uint32_t(second),
                uint32_t(first >> 32) ^ state.words[3] ^
                    (uint32_t(seed_ >> 32) + round * 0xBB67AE85u),
                uint32_t(first)}};
    }
    UNROLL for (uint32_t& word : state.words) word = (word & 0x7fff7fff) + bias_;
    return state;
  }

  void apply(Vector& values, uint32_t adapter, uint32_t row, uint32_t column) const {
    const Vector kept = fates(adapter, row, column);
    UNROLL for (int at = 0; at < 4; ++at)
      values.words[at] &= (kept.words[at] >> 15 & 0x10001) * 0xffff;
  }
};
