// Split K: partial sums in global memory, which are always added in the same order.
// `params.partials` is (split and accumulator, batch, M, N rounded up to even).
#pragma once
#include "tile.cuh"

using Sums = OneOf<same<Accumulator, int> + 2 * same<Accumulator, double>, float2, int2, double2>;

// Of a filter's gradient for merged groups, only the blocks on each tap's diagonal are kept.
constexpr int kKept = kSumsPixels && B_DIAGONAL ? B_DIAGONAL : kTileK;

inline int kept_column(int column) {
  return kKept == kTileK ? column : column / kTileK * kKept + column % kKept;
}

inline bool is_kept(int row, int column) {
  return kKept == kTileK || row / kKept == column % kTileK / kKept;
}

template <class Visit>
void for_each_partial(const Params& params, const Patch& patch, int split, Accumulators& sums,
                      Visit visit) {
  const int matrix = patch.outer * int(params.inner) + patch.inner;
  UNROLL for (int source = 0; source < kAccumulators; ++source) {
    UNROLL for (int slab = 0; slab < kOutSlabs; ++slab) {
      UNROLL for (int half = 0; half < 4; half += 2) {
        Accumulator* line = params.partials.at<Accumulator>(split * kAccumulators + source, matrix,
                                                            patch.row(slab, half), 0);
        Sums* pairs = reinterpret_cast<Sums*>(line + kept_column(patch.column(0)));
        UNROLL for (int i = half; i < kOutColumns / 2; i += 4) {
          const int column = i / 4 * 8;  // in the patch, which starts a tap
          visit(patch.has(slab, i) && is_kept(patch.row(slab, half), column),
                pairs + kept_column(column) / 2, sums.at(source, slab, i),
                sums.at(source, slab, i + 1));
        }
      }
    }
  }
}

inline void store_partials(const Params& params, const Patch& patch, int split,
                           Accumulators& sums) {
  for_each_partial(params, patch, split, sums, [](bool inside, Sums* pair, auto x, auto y) {
    if (inside) __stcg(pair, Sums{x, y});
  });
}

inline void sum_partials(const Params& params, const Patch& patch, Accumulators& sums) {
  sums = {};
  constexpr int kAtOnce = sizeof sums <= 64 ? 8 : 1;
#pragma unroll 1
  for (int first = 0; first < int(params.splits); first += kAtOnce) {
    // The last few too are loaded together, which the compiler's own unrolling would not do.
    UNROLL for (int i = 0; i < kAtOnce; ++i) {
      const int split = first + i;
      const bool exists = kAtOnce == 1 || split < int(params.splits);
      for_each_partial(params, patch, split, sums, [=](bool inside, Sums* pair, auto& x, auto& y) {
        const Sums part = exists & inside ? __ldcg(pair) : Sums{};
        x = plus(x, part.x), y = plus(y, part.y);
      });
    }
  }
}

// Leaves this warp's sums for the other splits. Says whether it now holds their total: with a
// serial split, the last warp to arrive does. No block waits for another, so none can deadlock.
inline bool gather_splits(const Params& params, const Patch& patch, const Tile& tile, int warp,
                          Accumulators& sums) {
  if constexpr (kSplit == Split::kNone) return true;
  store_partials(params, patch, tile.split, sums);
  if constexpr (kSplit == Split::kParallel) return false;
  __threadfence();
  __syncwarp();
  unsigned earlier = 0;
  if (lane() == 0)
    earlier = atomicAdd(&params.arrivals[int64_t(tile.index) * kTileWarps + warp], 1);
  if (__shfl_sync(~0u, earlier, 0) + 1 < params.splits) return false;
  __threadfence();
  sum_partials(params, patch, sums);
  return true;
}
