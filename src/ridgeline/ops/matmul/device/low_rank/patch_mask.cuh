// One adapter's mask of dropout, for a warp's sums in the Hopper GEMM. The adapter's product is the
// first step, so the mask meets nothing else, and the product never goes to memory.
#pragma once
#include "../tile.cuh"
#include "dropout.cuh"

class PatchMask {
  // A draw serves eight columns, so the lanes of a quad take turns. Each leaves the others a word.
  uint32_t kept_[kSlabs][4];

  static int shift(int turn, bool is_lower) { return 2 * turn + is_lower; }

 public:
  PatchMask(const Params& params, const Tile& tile, int warp) {
    const Masks masks(*static_cast<const uint64_t*>(params.arrays[DROPOUT_SEED].data),
                      params.numbers[DROPOUT_THRESHOLD].value);
    const int row = tile.row() + warp * 16 + lane() / 4, column = tile.column() + lane() % 4 * 8;
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      uint32_t made[4] = {};
      UNROLL for (int turn = 0; 32 * turn < kColumns; ++turn) {
        const Vector drawn = masks.bits(0, row + slab * kSlabPitch, column + 32 * turn);
        UNROLL for (int i = 0; i < 8; ++i) {
          made[i / 2] |=
              (masks.fates(drawn.words[i / 2], i % 2) & 0x80008000) >> shift(turn, i % 2);
        }
      }
      UNROLL for (int i = 0; i < 16; ++i) {
        const uint32_t theirs = __shfl_sync(~0u, made[i % 4], i / 4, 4);
        if (i % 4 == 0 || i % 4 == lane() % 4) kept_[slab][i / 4] = theirs;
      }
    }
  }

  void apply(Accumulators& sums) const {
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      UNROLL for (int i = 0; i < kColumns / 2; ++i) {
        const uint32_t bit = 0x8000u << i % 2 * 16 >> shift(i / 16, i / 2 % 2);
        if (!(kept_[slab][i / 4 % 4] & bit)) sums.values[slab][i] = 0;
      }
    }
  }
};
