// What the direct kernels share. They serve groups of few channels, which would leave a GEMM's
// tiles all but empty. A thread takes a run of neighbouring positions, for one vector of channels,
// and slides some taps of a filter's row along it. So it loads a pixel once for all of those taps.
//
// No sum takes a product from another group, even with a zero: that would spread a NaN.
#pragma once
#include "../../matmul/device/im2col.cuh"
#include "../../matmul/device/matrix.cuh"
#include "../../matmul/device/words.cuh"
#include "ridgeline/ptx/mma.cuh"
#include "ridgeline/ptx/warp.cuh"

// Neighbouring positions are kStep taps apart. direct_config.py chooses these.
constexpr int kRun = RUN, kVector = VECTOR, kTaps = TAPS, kStep = STEP;
constexpr int kInputs = INPUTS, kOutputs = OUTPUTS;  // of a group

// The first channel that the group of a result's channel reads.
inline int first_input(int output) { return output / kOutputs * kInputs; }

struct Vector {
  static constexpr int kWords = kVector * sizeof(T) / 4;
  uint32_t words[kWords] = {};

  // Without a branch, so that many loads are in flight together.
  void load_if(bool is_there, const T* first) {
    static_assert(kWords == 2 || kWords == 4);
    if constexpr (kWords == 4)
      asm volatile(
          "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
          : "+r"(words[0]), "+r"(words[1]), "+r"(words[kWords - 2]), "+r"(words[kWords - 1])
          : "l"(first), "r"(int(is_there)));
    else
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.u32 {%0, %1}, [%2]; }"
                   : "+r"(words[0]), "+r"(words[1])
                   : "l"(first), "r"(int(is_there)));
  }

  Accumulator operator[](int i) const {
    if constexpr (sizeof(T) == 8)
      return bit_cast<double>(uint2{words[2 * i], words[2 * i + 1]});
    else
      return unpack<T, Accumulator>(words[i * sizeof(T) / 4], i % (4 / sizeof(T)));
  }
};

// The pixels that `taps` taps read for a run, whose positions are `step` taps apart.
template <int taps, int step = kStep> class Strip {
  Vector vectors_[(kRun - 1) * step + taps];

 public:
  // The image is (image, y, x, channel). What lies outside 0 to `end` across is zeros.
  Strip(const Matrix& image, Pixel first, int channel, int stride, unsigned end) {
    const unsigned pitch = unsigned(stride) / step;
    const T* address = image.at<T>(first.image, first.y, first.x, 0) + channel;
    UNROLL for (int i = 0; i < (kRun - 1) * step + taps; ++i) {
      if (i % step < taps) vectors_[i].load_if(first.x + i * pitch < end, address);
      address += pitch * image.row_stride;
    }
  }

  const Vector& at(int position, int tap = 0) const { return vectors_[position * step + tap]; }
};
