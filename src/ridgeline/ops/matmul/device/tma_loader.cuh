// Fills an operand's part of a stage by TMA. Blocks that need the same rows each load a share, and
// multicast it.
#pragma once
#include "ridgeline/ptx/tma.cuh"
#include "tile.cuh"

// A block's part in loading an operand.
struct TmaShare {
  const TensorMap* maps;
  const Matrix* matrices;
  int first_row, part;
  uint16_t blocks;  // a bit for each block that shares these rows
};

template <int rows, int sources, int sharers, bool transposed> class TmaLoader {
 protected:
  static constexpr int kSourceRows = rows / sources;
  static constexpr int kBoxes = transposed ? (kSourceRows + 63) / 64 : 1;
  static constexpr int kBoxLines = (transposed ? kTileK : kSourceRows) / sharers;

  const TmaShare share_;
  int inner_[sources], outer_[sources];

  // `maps` has one for each source.
  void load_one(const TensorMap* maps, int box, int k, uint32_t target, Mbarrier& full) const {
    const int row = share_.first_row + 64 * box, line = share_.part * kBoxLines;
    UNROLL for (int source = 0; source < sources; ++source) {
      const TmaCoord corner = {transposed ? row : k, (transposed ? k : row) + line, inner_[source],
                               outer_[source]};
      const uint32_t place = target + (source * kSourceRows + 64 * box + line) * kLineBytes;
      tma_load<(sharers > 1)>(maps[source], corner, place, full, share_.blocks);
    }
  }

 public:
  TmaLoader(const Params&, const Tile& tile, TmaShare share) : share_(share) {
    UNROLL for (int source = 0; source < sources; ++source) {
      inner_[source] = share.matrices[source].inner_stride ? tile.inner : 0;
      outer_[source] = share.matrices[source].outer_stride ? tile.outer : 0;
    }
  }

  void load(int k, uint32_t target, Mbarrier& full) const {
    UNROLL for (int box = 0; box < kBoxes; ++box) load_one(share_.maps, box, k, target, full);
  }
};

// TMA takes far longer to fill rows past the end with zeros than to load them, so this leaves those
// out. What a stage holds there reaches only sums that are never stored.
template <int rows, int sources, int sharers, bool transposed, int side>
class ClippingTmaLoader : TmaLoader<rows, sources, sharers, transposed> {
  using Plain = TmaLoader<rows, sources, sharers, transposed>;
  // The maps of the last boxes, which are shorter, follow those of the results.
  static constexpr int kToLast = STORED_BY_TMA + B_SOURCES + (side && A_TRANSPOSED ? 0 : A_SOURCES);
  const int rows_;  // of the tile, that exist

 public:
  ClippingTmaLoader(const Params& params, const Tile& tile, TmaShare share)
      : Plain(params, tile, share),
        rows_(max(0, min(Plain::kSourceRows, int(side ? params.n : params.m) - share.first_row))) {}

  int bytes() const { return sources * (transposed ? rows_ + 63 & -64 : rows_) * kLineBytes; }

  void load(int k, uint32_t target, Mbarrier& full) const {
    const int own = rows_ - (transposed ? 0 : this->share_.part * Plain::kBoxLines);
    const TensorMap* maps = this->share_.maps + (!transposed && own < Plain::kBoxLines) * kToLast;
    UNROLL for (int box = 0; box < Plain::kBoxes; ++box) {
      if (64 * box < own) this->load_one(maps, box, k, target, full);
    }
  }
};
