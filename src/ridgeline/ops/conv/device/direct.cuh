// The direct main loop of a convolution, and of its input's gradient. The columns are all groups'
// channels. A line of positions is padded to whole runs, by a phase if need be.
#pragma once
#include "scheduler.cuh"
#include "strip.cuh"

#include "../../matmul/device/groups.cuh"  // which needs the scheduler

constexpr int kLanesAcross = kColumns / kVector, kRows = 16 * kSlabs;
static_assert(32 / kLanesAcross * kRun == kRows);
using RunSums = Accumulator[kRun][kVector];

// Where the weights of some taps of a row start, and how far apart they are.
struct Weights {
  int64_t first, step;
};

// Plain multiplies, for groups that lie within a vector. The filter is (tap, channel in, channel
// out) of the forward, with all groups along its last axis.
class Multiplies {
  const Matrix& filter_;
  const int channel_;
  const bool is_inside_;

 public:
  Multiplies(const Matrix& filter, const Patch& patch)
      : filter_(filter), channel_(patch.first_column + column(0)), is_inside_(channel_ < patch.n) {}

  static int column(int i) { return lane() % kLanesAcross * kVector + i; }
  int input() const { return channel_; }
  bool has_input() const { return is_inside_; }

  template <int taps> void add(RunSums& sums, const Strip<taps>& strip, Weights place) const {
    const T* line = filter_.at<T>(0, 0, 0, 0) + (is_inside_ ? channel_ : 0) + place.first;
    UNROLL for (int tap = 0; tap < taps; ++tap, line += place.step) {
      UNROLL for (int in = 0; in < kInputs; ++in) {
        Vector weights;
        weights.load_if(true, line + in * filter_.row_stride);
        UNROLL for (int i = 0; i < kRun * kVector; ++i) {
          const int position = i / kVector, out = i % kVector, other = first_input(out) + in;
          sums[position][REVERSED ? other : out] +=
              strip.at(position, tap)[REVERSED ? out : other] * weights[out];
        }
      }
    }
  }
};

// mma.sync, for groups of whole vectors. A quad's four vectors are K, in an order that the filter
// shares. Each block of 8 columns takes only the lanes of its own group. The filter is (group, tap,
// channel out, channel in).
class TensorCores {
  static constexpr int kBlocks = 4;
  const Matrix& filter_;
  const int first_column_, columns_;

  static int own_input() { return lane() % 4 * kVector; }
  static bool serves(int block) { return own_input() / kInputs == 8 * block / kOutputs; }

  // Of two positions, half a run apart.
  template <int taps>
  void multiply(RunSums& sums, const Strip<taps>& strip, const Vector& weights, int block, int tap,
                int upper) const {
    // Were it known to be all ones, ptxas would gather the rows' registers anew for each product.
    const uint32_t mask = serves(block) && filter_.data ? ~0u : 0;
    const int lower = upper + kRun / 2;
    Accumulator *high = &sums[upper][2 * block], *low = &sums[lower][2 * block];
    Accumulator part[] = {high[0], high[1], low[0], low[1]};
    UNROLL for (int word = 0; word < Vector::kWords; word += 2) {
      uint32_t rows[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        rows[i] = strip.at(i % 2 ? lower : upper, tap).words[word + i / 2] & mask;
      }
      if constexpr (sizeof(T) == 2) mma_sync<T>(part, rows, &weights.words[word]);
    }
    high[0] = part[0], high[1] = part[1], low[0] = part[2], low[1] = part[3];
  }

 public:
  TensorCores(const Matrix& filter, const Patch& patch)
      : filter_(filter), first_column_(patch.first_column), columns_(patch.n - first_column_) {}

  static int column(int i) { return i / 2 * 8 + lane() % 4 * 2 + i % 2; }
  int input() const { return first_input(first_column_) + own_input(); }
  bool has_input() const { return own_input() / kInputs * kOutputs < min(columns_, 8 * kBlocks); }

  template <int taps> void add(RunSums& sums, const Strip<taps>& strip, Weights place) const {
    const unsigned first = first_column_ + lane() / 4;
    const T* own = filter_.at<T>(first / kOutputs, 0, first % kOutputs, 0) + own_input() % kInputs;
    UNROLL for (int block = 0; block < kBlocks; ++block) {
      const T* line = own + place.first + 8 * block / kOutputs * filter_.outer_stride +
                      8 * block % kOutputs * filter_.row_stride;
      UNROLL for (int tap = 0; tap < taps; ++tap, line += place.step) {
        Vector weights;
        weights.load_if(serves(block) & (8 * block + lane() / 4 < columns_), line);
        UNROLL for (int upper = 0; upper < kRun / 2; ++upper) {
          multiply(sums, strip, weights, block, tap, upper);
        }
      }
    }
  }
};

using Products = OneOf<USES_MMA, Multiplies, TensorCores>;

class Run {
  const Params& params_;
  const Window& window_;
  const Taps taps_;
  const Products products_;
  const Pixel corner_;

  static int first_row(const Patch& patch) {
    const int within = lane() / kLanesAcross * kRun;
    return patch.top(within / 16) + within % 16;
  }

  template <int count> void slide(RunSums& sums, Tap first) const {
    const auto [image, y, x] = corner_;
    const Pixel pixel = {image, y + taps_.down(first), x + taps_.across(first)};
    const bool is_inside = products_.has_input() & (image < int(window_.images)) &
                           (unsigned(pixel.y) < unsigned(window_.down.size));
    const Strip<count> strip(params_.operands[0], pixel, products_.input(), window_.across.stride,
                             is_inside ? int(window_.across.size) : 0);
    const int64_t of_tap = params_.operands[1].inner_stride;
    const int step = taps_.in_filter({0, 1}) - taps_.in_filter({0, 0});
    products_.add(sums, strip, {taps_.in_filter(first) * of_tap, step * of_tap});
  }

 public:
  Run(const Params& params, const Tile& tile, const Patch& patch)
      : params_(params),
        window_(params.window()),
        taps_(window_, tile.row()),
        products_(params.operands[1], patch),
        corner_(window_.corner(window_.index(patch.outer, first_row(patch)))) {}

  // The lanes across a run each send for one of its pixels.
  void prefetch() const {
    const Axis &down = window_.down, &across = window_.across;
    const int ahead = lane() % kLanesAcross % kRun * int(across.stride);
    const unsigned y = corner_.y - int(down.lower), x = corner_.x - int(across.lower) + ahead;
    if (products_.has_input() & (corner_.image < int(window_.images)) & (y < unsigned(down.size)) &
        (x < unsigned(across.size)))
      prefetch_l2(params_.operands[0].at<T>(corner_.image, y, x, 0) + products_.input());
  }

  void convolve(RunSums& sums) const {
#pragma unroll 1
    for (int y = 0; y < taps_.height(); ++y) {
      int x = 0;
#pragma unroll 1
      for (; x + kTaps <= taps_.width(); x += kTaps) slide<kTaps>(sums, {y, x});
#pragma unroll 1
      for (; kTaps > 1 && x < taps_.width(); ++x) slide<1>(sums, {y, x});
    }
  }
};

// A warp's patch, on its way from runs to the pairs of columns that an epilogue takes.
struct Turned {
  static constexpr int kPitch = kColumns + 8;
  alignas(16) Accumulator values[kRows * kPitch];

  // The margin puts neighbouring rows, and neighbouring runs, in different banks.
  Accumulator* line(unsigned row) { return values + row * kPitch + row / kRun % 2 * 4; }

  void turn(const RunSums& runs, Accumulators& sums) {
    Accumulator* own = line(lane() / kLanesAcross * kRun);
    UNROLL for (int i = 0; i < kRun * kVector; ++i) {
      own[i / kVector * kPitch + Products::column(i % kVector)] = runs[i / kVector][i % kVector];
    }
    __syncwarp();
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      UNROLL for (int i = 0; i < kColumns / 2; ++i) {
        const Accumulator* pairs = line(i / 2 % 2 * 8 + lane() / 4) + lane() % 4 * 2;
        sums.values[slab][i] = pairs[16 * slab * kPitch + i / 4 * 8 + i % 2];
      }
    }
  }
};

__global__ void __launch_bounds__(THREADS, BLOCKS) gemm(const __grid_constant__ Problems problems) {
  __shared__ union {
    Turned turned;
    alignas(16) char staged[BUFFER_BYTES];
  } buffers[kTileWarps];
  const int warp = warp_index();
  Tile tile;
  find_tile(problems, tile);
  const Params& params = problems.each[0];
  const Patch patch(params, tile, warp);
  // While the filter is still being laid out. A gradient's phases leave no registers for it.
  if constexpr (!REVERSED) Run(params, tile, patch).prefetch();
  rl_wait_for_previous_kernel();
  rl_release_next_kernel();

  RunSums runs = {};
  if (patch.first_column < patch.n) Run(params, tile, patch).convolve(runs);
  Accumulators sums;
  buffers[warp].turned.turn(runs, sums);
  Staging staging(buffers[warp].staged, nullptr);
  Epilogue(params, patch).run(staging, sums);
}
