// The portable main loop, with a convolution's loaders. Each copy finds its own tap, so a line of a
// stage may span several: few channels waste little.
#pragma once
#include "../../matmul/device/async_loader.cuh"
#include "image.cuh"
#include "scheduler.cuh"

// Loads the image if it is `unfolded`, and else the filter: (group, tap, row, channel).
template <int rows, bool transposed, bool unfolded, int side> class WindowLoader {
  static constexpr int kLinesAtOnce = THREADS / 8, kCopies = rows / kLinesAtOnce;
  static_assert(rows % kLinesAtOnce == 0 && (unfolded || !transposed));

  const Params& params_;
  const Taps taps_;
  const int outer_, group_, first_row_;
  int k_;

  Channels find(int row, int k) const {
    const Window& window = params_.window();
    const Matrix& matrix = params_.operands[side];
    const Tap tap = taps_.at(kSumsPixels ? row : k);
    if constexpr (unfolded)
      return in_image(window, matrix, taps_, group_, kSumsPixels ? k : window.index(outer_, row),
                      tap);
    const bool is_inside = taps_.has(tap) && row < int(side ? params_.n : params_.m);
    return {matrix.at<T>(group_, taps_.in_filter(tap), row, 0) + tap.channel,
            is_inside ? int(window.channels) - tap.channel : 0};
  }

  void load_pieces(uint32_t stage, int part, int parts) const {
    const int own_line = threadIdx.x / 8, own_along = threadIdx.x % 8 * kPiece;
    UNROLL for (int copy = 0; copy < kCopies; ++copy) {
      if (copy * parts / kCopies != part) continue;
      const int within = copy * kLinesAtOnce;
      const int row = transposed ? within / kTileK * kTileK + own_along : within + own_line;
      const int k = transposed ? within % kTileK + own_line : own_along;
      const Channels found = find(first_row_ + row, k_ + k);
      cp_async(stage + swizzled(own_line, threadIdx.x % 8) + within * kLineBytes, found.first,
               found.bytes(kPiece));
    }
  }

  // For the types whose fragments cannot be transposed.
  void load_elements(uint32_t stage, int part, int parts) const {
    constexpr int kElements = rows * kTileK / THREADS;
#pragma unroll 1
    for (int copy = kElements * part / parts; copy < kElements * (part + 1) / parts; ++copy) {
      const unsigned element = threadIdx.x + copy * THREADS, k = element / rows;
      const int row = (THREADS % rows ? element : threadIdx.x) % rows;
      const Channels found = find(first_row_ + row, k_ + k);
      const uint32_t target = stage + swizzled(row, k / kPiece) + k % kPiece * sizeof(T);
      cp_async<sizeof(T)>(target, found.first, found.bytes(1));
    }
  }

 public:
  WindowLoader(const Params& params, const Tile& tile)
      : params_(params),
        taps_(params.window(), tile.row()),
        outer_(tile.outer),
        group_(tile.inner),
        first_row_(side ? tile.column() : tile.row()),
        k_(tile.k(tile.first_step)) {}

  // As in AsyncLoader.
  template <bool edge> void load(uint32_t stage, int part, int parts) const {
    if constexpr (kSumsPixels && !transposed)
      load_elements(stage, part, parts);
    else
      load_pieces(stage, part, parts);
  }

  void advance() { k_ += kTileK; }
};

template <int rows, int sources, bool transposed, int side>
using AnyAsyncLoader =
    OneOf<kIsUnfolded<side> || !kSumsPixels, AsyncLoader<rows, sources, transposed, side>,
          WindowLoader<rows, transposed, kIsUnfolded<side>, side>>;

#include "../../matmul/device/portable.cuh"
