// The main loop where each channel has a filter of its own, which would leave a tensor core all
// but empty. The columns are the channels. The second factor has a line of them for each of K: the
// filter, or for the filter's gradient, that of the result.
#pragma once
#include "../groups.cuh"
#include "../split.cuh"
#include "async_loaders.cuh"

// A thread has the rows that the tensor cores would give it, but one vector of columns.
struct alignas(16) Vector {
  T at[kPiece];
};
constexpr int kRows = 2 * kSlabs;
static_assert(kColumns == 4 * kPiece);

inline Vector load_if(bool is_there, const T* first) {
  return bit_cast<Vector>(is_there ? __ldg(reinterpret_cast<const uint4*>(first)) : uint4{});
}

inline void multiply(const Params& params, const Tile& tile, const Patch& patch,
                     Accumulator (&sums)[kRows][kPiece]) {
  const Window& window = params.window();
  const Taps taps(window, tile.row());
  const int channel = patch.first_column + lane() % 4 * kPiece;
  const int end =
      min(kSumsPixels ? int(params.k) : taps.columns(), tile.k(tile.first_step + tile.steps));
  Tap tap = kSumsPixels ? Tap{} : taps.at(tile.k(tile.first_step));
  constexpr int kAtOnce = kSumsPixels ? 8 : 3;
#pragma unroll kAtOnce
  for (int k = tile.k(tile.first_step); k < end; ++k, taps.advance(tap, 1)) {
    const T* line = params.factors[1].at<T>(0, 0, 0, kSumsPixels ? k : taps.in_filter(tap));
    const Vector weights = load_if(channel < patch.n, line + channel);
    UNROLL for (int j = 0; j < kRows; ++j) {
      const int row = patch.top(j / 2) + j % 2 * 8 + lane() / 4;
      const Channels found = in_image(window, params.factors[0], taps, 0,
                                      kSumsPixels ? k : window.index(tile.outer, row),
                                      kSumsPixels ? taps.at(row) : tap);
      const Vector values = load_if(found.count && channel < patch.n, found.first + channel);
      UNROLL for (int i = 0; i < kPiece; ++i) {
        sums[j][i] += Accumulator(values.at[i]) * Accumulator(weights.at[i]);
      }
    }
  }
}

__global__ void __launch_bounds__(THREADS) gemm(const __grid_constant__ Problems problems) {
  __shared__ __align__(1024) char buffers[kTileWarps][BUFFER_BYTES];
  __shared__ __align__(16) Accumulator lines[kTileWarps][8][kColumns + 4];
  const int warp = warp_index();
  Tile tile;
  find_tile(problems, tile);
  const Params& params = problems.each[0];
  const Patch patch(params, tile, warp);
  rl_wait_for_previous_kernel();
  rl_release_next_kernel();

  Accumulator vectors[kRows][kPiece] = {};
  multiply(params, tile, patch, vectors);

  Accumulators sums;
  Accumulator* line = lines[warp][lane() / 4];
  UNROLL for (int j = 0; j < kRows; ++j) {
    UNROLL for (int i = 0; i < kPiece; ++i) line[lane() % 4 * kPiece + i] = vectors[j][i];
    __syncwarp();
    UNROLL for (int i = 0; i < kPiece; ++i) {
      sums.values[j / 2][i / 2 * 4 + j % 2 * 2 + i % 2] = line[i / 2 * 8 + lane() % 4 * 2 + i % 2];
    }
    __syncwarp();
  }
  Staging staging(buffers[warp], nullptr);
  if (gather_splits(params, patch, tile, warp, sums)) Epilogue(params, patch).run(staging, sums);
}
