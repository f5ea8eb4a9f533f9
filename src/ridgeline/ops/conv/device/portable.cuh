// The portable main loop, with a convolution's loaders. Each copy finds its own tap, so a line of a
// stage may span several: few channels waste little.
#pragma once
#include "../../matmul/device/async_loader.cuh"
#include "image.cuh"
#include "scheduler.cuh"

// Loads the image if it is `unfolded`, and else the filter: (group, tap, row, channel).
template <int rows, bool unfolded, int side> class WindowLoader {
  static constexpr int kLinesAtOnce = THREADS / 8, kCopies = rows / kLinesAtOnce;
  static_assert(rows % kLinesAtOnce == 0);

  const Params& params_;
  const Taps taps_;
  const int outer_, group_, first_row_;
  int k_;

  Channels find(int row, int k) const {
    const Window& window = params_.window();
    const Matrix& matrix = params_.operands[side];
    const Tap tap = taps_.at(kSumsPixels ? row : k);
    if constexpr (unfolded) {
      const Corner corner(window, matrix, kSumsPixels ? k : window.index(outer_, row));
      return Reach(window, matrix, taps_, group_, tap).from(window, corner);
    }
    const bool is_inside = taps_.has(tap) && row < int(side ? params_.n : params_.m);
    const int count = is_inside ? min(max(int(window.channels) - tap.channel, 0), kPiece) : 0;
    return {matrix.at<T>(group_, taps_.in_filter(tap), row, 0) + tap.channel,
            count * int(sizeof(T))};
  }

  void load_pieces(uint32_t stage, int part, int parts) const {
    const int own_line = threadIdx.x / 8, own_along = threadIdx.x % 8 * kPiece;
    UNROLL for (int copy = 0; copy < kCopies; ++copy) {
      if (copy * parts / kCopies != part) continue;
      const int within = copy * kLinesAtOnce;
      const Channels found = find(first_row_ + within + own_line, k_ + own_along);
      const uint32_t target = stage + swizzled(own_line, threadIdx.x % 8) + within * kLineBytes;
      if constexpr (unfolded)
        cp_async_if(found.bytes, target, found.first);
      else
        cp_async(target, found.first, found.bytes);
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
      cp_async<sizeof(T)>(target, found.first, min(found.bytes, int(sizeof(T))));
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
    if constexpr (kSumsPixels)
      load_elements(stage, part, parts);
    else
      load_pieces(stage, part, parts);
  }

  void advance() { k_ += kTileK; }
};

// The image of a filter's gradient, with a line for each pixel. A thread keeps its taps, one in
// each slab. The eight threads of a line each find one of a step's pixels, and share them.
template <int rows, int side> class TapLoader {
  static constexpr int kLinesAtOnce = THREADS / 8, kPixels = kTileK / kLinesAtOnce;
  static constexpr int kOwnTaps = rows / kTileK;
  static_assert(kPixels >= 1 && kPixels <= 8 && rows % kTileK == 0);

  const Window& window_;
  const Matrix& image_;
  Reach reaches_[kOwnTaps];
  int pixel_;
  Corner own_{window_, image_, pixel_};

 public:
  TapLoader(const Params& params, const Tile& tile)
      : window_(params.window()),
        image_(params.operands[side]),
        pixel_(tile.k(tile.first_step) + threadIdx.x / 8 + threadIdx.x % kPixels * kLinesAtOnce) {
    const Taps taps(window_, 0);
    const int first = (side ? tile.column() : tile.row()) + threadIdx.x % 8 * kPiece;
    UNROLL for (int slab = 0; slab < kOwnTaps; ++slab) {
      reaches_[slab] = Reach(window_, image_, taps, tile.inner, taps.at(first + slab * kTileK));
    }
  }

  // As in AsyncLoader.
  template <bool edge> void load(uint32_t stage, int part, int parts) const {
    const uint32_t first = stage + swizzled(threadIdx.x / 8, threadIdx.x % 8);
    UNROLL for (int i = 0; i < kPixels; ++i) {
      if (i * parts / kPixels != part) continue;
      const Corner corner = kPixels > 1 ? own_.of_lane(i) : own_;
      UNROLL for (int slab = 0; slab < kOwnTaps; ++slab) {
        const Channels found = reaches_[slab].from(window_, corner);
        const uint32_t target = first + (slab * kTileK + i * kLinesAtOnce) * kLineBytes;
        cp_async_if(found.bytes, target, found.first);
      }
    }
  }

  void advance() { own_ = Corner(window_, image_, pixel_ += kTileK); }
};

template <int rows, int sources, bool transposed, int side>
using AnyAsyncLoader = OneOf<kIsUnfolded<side> ? 1 + transposed : !kSumsPixels,
                             AsyncLoader<rows, sources, transposed, side>,
                             WindowLoader<rows, kIsUnfolded<side>, side>, TapLoader<rows, side>>;

#include "../../matmul/device/portable.cuh"
