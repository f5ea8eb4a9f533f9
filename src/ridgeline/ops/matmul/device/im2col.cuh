// A convolution as a GEMM: one operand is an image that is read as if it were unfolded, with a
// row for each pixel and a column for each tap of the filter and channel. im2col.py fills this in.
#pragma once

// The pixels are rows of the result, or for the filter's gradient they are K. The gradient of a
// strided convolution's input has phases: the pixels that the same taps reach.
enum class Unfolding { kNone, kOfRows, kOfPhases, kOfK };
constexpr Unfolding kUnfolding = Unfolding(UNFOLDING);
constexpr bool kHasPhases = kUnfolding == Unfolding::kOfPhases;
constexpr bool kSumsPixels = kUnfolding == Unfolding::kOfK;
template <int side> constexpr bool kIsUnfolded = side ? B_UNFOLDED : A_UNFOLDED;

// For numerators below 2^31.
struct Divisor {
  int64_t value, multiplier, shift;

  int quotient(int n) const { return __umulhi(2u * n, multiplier) >> int(shift); }
  int remainder(int n) const { return n - quotient(n) * int(value); }
};

// Position p reads the image from p * stride + lower on. `upper` is only for TMA.
struct Axis {
  int64_t size, stride, lower, upper, taps, dilation;
  // Every period-th tap reaches a phase, and they read `spacing` apart. Phase 0 starts `slack`
  // late. Position p of a phase is element p * phases + phase, of `extent` in the result.
  int64_t spacing, slack, extent;
  Divisor phases, period, positions;
};

struct Pixel {
  int image, y, x;
};

struct Window {
  Axis down, across;
  int64_t images, channels, group_stride;  // the channels are those of one group
  int64_t flips;                           // the filter
  int64_t pixels;                          // in a phase of one matrix
  Divisor pitch;                           // the columns of a tap: the channels, rounded up
  Divisor phase_rows;                      // the pixels, rounded up to whole tiles

  Pixel position(int index) const {
    const int line = across.positions.quotient(index);
    return {down.positions.quotient(line), down.positions.remainder(line),
            across.positions.remainder(index)};
  }

  // Where the first tap reads, which may be in the padding.
  Pixel corner(int index) const {
    const auto [image, y, x] = position(index);
    return {image, y * int(down.stride) + int(down.lower),
            x * int(across.stride) + int(across.lower)};
  }

  // The pixel that a row of the matrix `outer` stands for.
  int index(int outer, int row) const {
    return outer * int(pixels) + (kHasPhases ? phase_rows.remainder(row) : row);
  }
};

struct Phase {
  int y = 0, x = 0;

  Phase(const Window& window, int row) {
    if constexpr (kHasPhases) {
      const int number = window.phase_rows.quotient(row);
      y = window.across.phases.quotient(number), x = window.across.phases.remainder(number);
    }
  }

  // The row of the result that one of the phase's rows gives, or `otherwise`.
  int place(const Window& window, int row, int otherwise) const {
    const int index = window.phase_rows.remainder(row);
    const Pixel pixel = window.position(index);
    const int down = pixel.y * int(window.down.phases.value) + y, height = window.down.extent;
    const int across = pixel.x * int(window.across.phases.value) + x, width = window.across.extent;
    const bool is_inside = index < int(window.pixels) && down < height && across < width;
    return is_inside ? (pixel.image * height + down) * width + across : otherwise;
  }
};

// A column of the unfolded image. `y` and `x` count the taps of its phase.
struct Tap {
  int y, x, channel;
};

// The taps that reach a tile.
class Taps {
  struct Run {
    int first = 0, count, offset = 0;

    Run(const Axis& axis, int phase) : count(axis.taps) {
      if constexpr (kHasPhases) {
        int reach = phase + int(axis.phases.value) - int(axis.slack);  // kept positive
#pragma unroll 1
        for (; first < count && axis.phases.remainder(reach); ++first) reach += int(axis.dilation);
        count = axis.period.quotient(count - first + int(axis.period.value) - 1);
        offset = axis.phases.quotient(reach) - 1;
      }
    }

    int in_image(const Axis& axis, int i, bool mirrors) const {
      return offset + (mirrors ? count - 1 - i : i) * int(axis.spacing);
    }

    int in_filter(const Axis& axis, int i) const {
      return kHasPhases ? first + i * int(axis.period.value) : i;
    }
  };

  const Window& window_;
  Run down_, across_;

  Taps(const Window& window, Phase phase)
      : window_(window), down_(window.down, phase.y), across_(window.across, phase.x) {
    if (kHasPhases && !across_.count) down_.count = 0, across_.count = 1;
  }

  // A filter's gradient keeps the order of its taps, so the image's is flipped.
  bool mirrors() const { return kSumsPixels && int(window_.flips); }

 public:
  Taps(const Window& window, int row) : Taps(window, Phase(window, row)) {}

  int height() const { return down_.count; }
  int width() const { return across_.count; }
  int columns() const { return down_.count * across_.count * int(window_.pitch.value); }
  bool has(Tap tap) const { return tap.y < down_.count; }

  Tap at(int column) const {
    const unsigned number = window_.pitch.quotient(column), across = across_.count;
    return {int(number / across), int(number % across), window_.pitch.remainder(column)};
  }

  // By a number of channels that divides the pitch.
  void advance(Tap& tap, int channels) const {
    if ((tap.channel += channels) < int(window_.pitch.value)) return;
    tap.channel = 0;
    if (++tap.x == across_.count) tap.x = 0, ++tap.y;
  }

  // From a pixel's corner.
  int down(Tap tap) const { return down_.in_image(window_.down, tap.y, mirrors()); }
  int across(Tap tap) const { return across_.in_image(window_.across, tap.x, mirrors()); }

  int in_filter(Tap tap) const {
    const int width = window_.across.taps, count = int(window_.down.taps) * width;
    const int index =
        down_.in_filter(window_.down, tap.y) * width + across_.in_filter(window_.across, tap.x);
    return int(window_.flips) ? count - 1 - index : index;
  }
};
