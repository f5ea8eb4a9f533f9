// Fills a factor's part of a stage by TMA. Blocks that need the same rows each load a share, and
// multicast it.
#pragma once
#include "ptx.cuh"

template <int rows, int sources, int sharers, bool transposed> class TmaLoader {
  static constexpr int kSourceRows = rows / sources;
  static constexpr int kBoxes = transposed ? (kSourceRows + 63) / 64 : 1;
  static constexpr int kBoxLines = (transposed ? kTileK : kSourceRows) / sharers;

  const TensorMap* maps_;
  int first_row_, share_, inner_[sources], outer_[sources];
  uint16_t blocks_;

 public:
  // `blocks` has a bit for each block that shares these rows; this one takes `share`.
  TmaLoader(const TensorMap* maps, const Matrix* matrices, const Tile& tile, int first_row,
            int share, uint16_t blocks)
      : maps_(maps), first_row_(first_row), share_(share), blocks_(blocks) {
    UNROLL for (int source = 0; source < sources; ++source) {
      inner_[source] = matrices[source].inner_stride ? tile.inner : 0;
      outer_[source] = matrices[source].outer_stride ? tile.outer : 0;
    }
  }

  void load(int k, uint32_t target, Barrier& full) const {
    UNROLL for (int source = 0; source < sources; ++source) {
      UNROLL for (int box = 0; box < kBoxes; ++box) {
        const int row = first_row_ + 64 * box, line = share_ * kBoxLines;
        const Corner corner = {transposed ? row : k, (transposed ? k : row) + line, inner_[source],
                               outer_[source]};
        const uint32_t place = target + (source * kSourceRows + 64 * box + line) * kLineBytes;
        if constexpr (sharers > 1)
          multicast_box(maps_[source], corner, place, full, blocks_);
        else
          load_box(maps_[source], corner, place, full);
      }
    }
  }
};
