// No mask of dropout is stored: an element's fate follows from the seed, its adapter and its place.
#pragma once
#include "../unroll.cuh"
#include "ridgeline/types.cuh"

// Eight elements of a row.
struct alignas(16) Vector {
  uint32_t words[4];
};

class Masks {
  const uint64_t seed_;
  const uint32_t bias_;

 public:
  Masks(uint64_t seed, uint32_t threshold) : seed_(seed), bias_((0x8000 - threshold) * 0x10001) {}

  // Philox 4x32-7. Its bits serve a vector of a row in the upper half of a slab, and the one below.
  Vector bits(uint32_t adapter, uint32_t row, uint32_t column) const {
    Vector state = {{column / 8, row, adapter, 0}};
    UNROLL for (uint32_t round = 0; round < 7; ++round) {
      const uint64_t first = uint64_t(state.words[0]) * 0xD2511F53u;
      const uint64_t second = uint64_t(state.words[2]) * 0xCD9E8D57u;
      const uint32_t low = uint32_t(seed_) + round * 0x9E3779B9u;
      const uint32_t high = uint32_t(seed_ >> 32) + round * 0xBB67AE85u;
      state = {{uint32_t(second >> 32) ^ state.words[1] ^ low, uint32_t(second),
                uint32_t(first >> 32) ^ state.words[3] ^ high, uint32_t(first)}};
    }
    return state;
  }

  // The top bit of each half says that its element is kept. Each element's number starts in a byte
  // of its own, and goes on in another's, which only breaks ties.
  uint32_t fates(uint32_t word, bool is_lower) const {
    return ((is_lower ? word >> 8 | word << 24 : word) & 0x7fff7fff) + bias_;
  }
};
