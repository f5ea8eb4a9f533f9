// The direct kernel of a filter's gradient. A block takes some channels and one part of the runs,
// and leaves their sums for an epilogue's launch: (part, channel in, tap, channel out).
//
// Its lanes form teams. Each has a task, which is kTaps taps of one of the filter's rows. Those
// with the same task take turns along the runs, and their sums are added in a fixed order.
using Accumulator = Real;
#include "strip.cuh"

struct Params {
  Matrix image, gradient;  // (image, y, x, channel)
  Accumulator* partials;
  int64_t inputs, outputs;  // of all groups
  int64_t pitch;            // of the partials' rows
  int64_t splits;
  Window window;
};

// Which channels one of a thread's sums is of, counted from the block's first.
struct Meeting {
  int input, output;
};

// The image under one tap. PADDING positions fill up a line's last run. Their gradient is 0, but
// their pixels may be NaN.
struct Tapped {
  const Strip<kTaps>& strip;
  int tap;
  bool ends_line;

  bool has(int position) const { return position < kRun - PADDING || !ends_line; }
  const Vector& at(int position) const { return strip.at(position, tap); }
};

// Plain multiplies, for groups that lie within a vector.
struct Multiplies {
  static constexpr int kLanes = COLUMNS / kVector, kRuns = 1, kSums = kInputs * kVector;

  static Meeting meeting(int member, int i) {
    const int output = member * kVector + i % kVector;
    return {first_input(output) + i / kVector, output};
  }

  static void add(Accumulator* sums, const Tapped& image, const Strip<1, 1>& gradient) {
    UNROLL for (int position = 0; position < kRun; ++position) {
      UNROLL for (int i = 0; i < kSums; ++i) {
        const auto [input, output] = meeting(0, i);
        const Accumulator sum = sums[i] + image.at(position)[input] * gradient.at(position)[output];
        sums[i] = image.has(position) ? sum : sums[i];
      }
    }
  }
};

// mma.sync, whose K is four positions of each of a quad's runs. It multiplies 32 channels by 32,
// and the sums between different groups are dropped.
struct TensorCores {
  static constexpr int kLanes = 32, kRuns = 4, kSums = 32, kQuarter = kRun / 4;

  static Meeting meeting(int member, int i) {
    return {member / 4 * 4 + i / 16 * 2 + i / 2 % 2, member % 4 * 8 + i % 2 * 4 + i / 4 % 4};
  }

  // One channel, at a position and a quarter of the run later.
  template <class Pixels> static uint32_t pair(const Pixels& strip, int position, int i) {
    return __byte_perm(strip.at(position).words[i / 2], strip.at(position + kQuarter).words[i / 2],
                       i % 2 ? 0x7632 : 0x5410);
  }

  static void add(Accumulator* sums, const Tapped& image, const Strip<1, 1>& gradient) {
    UNROLL for (int position = 0; position < kQuarter; ++position) {
      UNROLL for (int block = 0; block < 8; ++block) {
        uint32_t rows[4], columns[2];
        UNROLL for (int i = 0; i < 4; ++i) {
          const int own = position + i / 2 * 2 * kQuarter;
          const uint32_t mask = image.has(own + kQuarter) ? ~0u : image.has(own) ? 0xffff : 0;
          rows[i] = pair(image, own, block / 4 * 2 + i % 2) & mask;
          columns[i / 2] = pair(gradient, own, block % 4);
        }
        if constexpr (sizeof(T) == 2) mma_sync<T>(sums + 4 * block, rows, columns);
      }
    }
  }
};

using Products = OneOf<USES_MMA, Multiplies, TensorCores>;
constexpr int kLanes = Products::kLanes, kRuns = Products::kRuns, kSums = Products::kSums;
constexpr int kTurns = THREADS / kLanes / TASKS;  // the teams that have one task
using TaskSums = Accumulator[kTaps][kSums];

struct Task {
  int y, x, taps;  // there are none past the last task

  Task(const Window& window, int number) {
    const int width = window.across.taps, in_row = (width + kTaps - 1) / kTaps;
    y = number / in_row, x = number % in_row * kTaps;
    taps = y < int(window.down.taps) ? min(kTaps, width - x) : 0;
  }
};

class Worker {
  const Params& params_;
  const Window& window_;
  const int team_ = threadIdx.x / kLanes, member_ = threadIdx.x % kLanes;
  const unsigned tiles_ = (unsigned(params_.outputs) + COLUMNS - 1) / COLUMNS;
  const unsigned in_split_ = gridDim.x / unsigned(params_.splits);  // which take the same pixels
  const int split_ = blockIdx.x / in_split_;
  const int first_output_ = blockIdx.x % in_split_ % tiles_ * COLUMNS;
  const Task task_{window_, int(blockIdx.x % in_split_ / tiles_) * TASKS + team_ % TASKS};

  int first_run(int split) const { return window_.pixels / kRun * split / params_.splits; }

 public:
  explicit Worker(const Params& params) : params_(params), window_(params.window) {}

  int turn() const { return team_ / TASKS; }

  void sum(TaskSums& sums) const {
    const int channel = member_ / kRuns * kVector;
    const int input = first_input(first_output_) + channel, output = first_output_ + channel;
    const Axis &down = window_.down, &across = window_.across;
    const int end = turn() < kTurns && task_.taps ? first_run(split_ + 1) : 0;
#pragma unroll 1
    for (int first = first_run(split_) + turn() * kRuns; first < end; first += kTurns * kRuns) {
      const int run = first + member_ % kRuns;
      const Pixel position = window_.position(run * kRun);
      Pixel pixel = window_.corner(run * kRun);
      pixel.y += task_.y * int(down.dilation), pixel.x += task_.x * int(across.dilation);
      const bool has_pixels =
          (run < end) & (input < int(params_.inputs)) & (unsigned(pixel.y) < unsigned(down.size));
      const bool has_gradient = (run < end) & (output < int(params_.outputs));
      const Strip<kTaps> image(params_.image, pixel, input, across.stride,
                               has_pixels ? int(across.size) : 0);
      const Strip<1, 1> gradient(params_.gradient, position, output, 1,
                                 has_gradient ? int(across.extent) : 0);
      const bool ends_line = position.x + kRun >= int(across.extent);
      UNROLL for (int tap = 0; tap < kTaps; ++tap) {
        Products::add(sums[tap], {image, tap, ends_line}, gradient);
      }
    }
  }

  void store(int tap, int i, Accumulator total) const {
    const Meeting meeting = Products::meeting(member_, i);
    const int output = first_output_ + meeting.output;
    const unsigned input = first_input(first_output_) + meeting.input - first_input(output);
    const int taps = int(window_.down.taps) * int(window_.across.taps), channels = window_.channels;
    const int index = task_.y * int(window_.across.taps) + task_.x + tap;
    const int64_t row =
        (int64_t(split_) * channels + input) * taps + (window_.flips ? taps - 1 - index : index);
    if (tap < task_.taps && input < channels && output < int(params_.outputs))
      params_.partials[row * params_.pitch + output] = total;
  }
};

__global__ void __launch_bounds__(THREADS, BLOCKS)
    direct_wgrad(const __grid_constant__ Params params) {
  constexpr int kOwners = TASKS * kLanes, kAtOnce = kSums % 8 ? kVector : 8;
  __shared__ Accumulator parts[kAtOnce][THREADS];
  const Worker worker(params);
  rl_wait_for_previous_kernel();
  rl_release_next_kernel();

  TaskSums sums = {};
  worker.sum(sums);
  UNROLL for (int first = 0; first < kTaps * kSums; first += kAtOnce) {
    UNROLL for (int i = 0; i < kAtOnce; ++i) {
      parts[i][threadIdx.x] = sums[first / kSums][first % kSums + i];
    }
    __syncthreads();
    UNROLL for (int skipped = 0; skipped < kAtOnce; skipped += kTurns) {
      const unsigned i = skipped + worker.turn(), owner = threadIdx.x % kOwners;
      if (worker.turn() >= kTurns || i >= kAtOnce) continue;
      Accumulator total = 0;
      UNROLL for (int turn = 0; turn < kTurns; ++turn) total += parts[i][turn * kOwners + owner];
      worker.store(first / kSums, first % kSums + i, total);
    }
    __syncthreads();
  }
}
