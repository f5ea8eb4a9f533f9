// A cluster draws one row's token, in a few passes over L2 and with no sort. Each of its blocks has
// a slice of the row.
//
// A filter keeps the logits from some key on, which histograms over ever fewer keys find. Weights
// are integers, so no sum depends on its order, and the same uniform number gives the same token.
#include "ridgeline/ptx/cluster.cuh"
#include "ridgeline/ptx/math.cuh"
#include "ridgeline/ptx/warp.cuh"
#include "sample.h"
using ptx::lane;

constexpr int kWarps = THREADS / 32, kBins = 2 * THREADS, kAtOnce = 16 / sizeof(T);
constexpr int kElsewhere = -2;  // another block finds the token

inline int own_block() { return blockIdx.x % CLUSTER; }

inline void sync_cluster() {
  if constexpr (CLUSTER > 1)
    ptx::cluster_sync();
  else
    __syncthreads();
}

// What a block has at this place in its shared memory.
inline uint64_t of_block(int block, const uint64_t& own) {
  if constexpr (CLUSTER > 1) return ptx::ld_shared_cluster_b64(ptx::mapa(&own, block));
  return own;
}

struct Slice {
  const T* logits;  // of the row
  int first, end;

  // Calls function(index, logit) for a range, of which each of so many threads takes its share.
  template <class Function>
  void each(int first, int end, int own, int threads, Function function) const {
    const int to_boundary = -uint64_t(logits + first) % 16 / sizeof(T);
    const int body = min(first + to_boundary, end), vectors = (end - body) / kAtOnce;
    if (first + own < body) function(first + own, float(logits[first + own]));
#pragma unroll 4
    for (int v = own; v < vectors; v += threads) {
      const uint4 words = reinterpret_cast<const uint4*>(logits + body)[v];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        function(body + v * kAtOnce + i, float(reinterpret_cast<const T*>(&words)[i]));
    }
    if (const int at = body + vectors * kAtOnce + own; at < end) function(at, float(logits[at]));
  }
  template <class Function> void each(Function function) const {
    each(first, end, threadIdx.x, THREADS, function);
  }
};

template <class Join> uint64_t over_warp(uint64_t x, Join join) {
#pragma unroll
  for (int apart = 16; apart; apart /= 2) x = join(x, __shfl_xor_sync(~0u, x, apart));
  return x;
}

// Lane i gets the value of warp i.
inline uint64_t by_warps(uint64_t x) {
  __shared__ uint64_t values[kWarps];
  __syncthreads();
  if (lane() == 0) values[threadIdx.x / 32] = x;
  __syncthreads();
  return values[lane()];
}

// Lane i gets the value of block i, or 0 past the last.
inline uint64_t by_blocks(uint64_t x) {
  if (CLUSTER == 1) return lane() ? 0 : x;
  __shared__ uint64_t value;
  if (threadIdx.x == 0) value = x;
  sync_cluster();
  x = lane() < CLUSTER ? of_block(lane(), value) : 0;
  sync_cluster();  // no block may go on, or end, while it is read
  return x;
}

template <class Join> uint64_t over_block(uint64_t x, Join join) {
  return over_warp(by_warps(over_warp(x, join)), join);
}

template <class Join> uint64_t over_cluster(uint64_t x, Join join) {
  return over_warp(by_blocks(over_block(x, join)), join);
}

// The sum over this lane and those before it.
inline uint64_t running_sum(uint64_t x) {
#pragma unroll
  for (int apart = 1; apart < 32; apart *= 2) {
    const uint64_t before = __shfl_sync(~0u, x, (lane() - apart) & 31);
    if (lane() >= apart) x += before;
  }
  return x;
}

struct Plus {
  uint64_t operator()(uint64_t a, uint64_t b) const { return a + b; }
};
struct Larger {
  uint64_t operator()(uint64_t a, uint64_t b) const { return max(a, b); }
};

// The key at which the weights, from the top down, reach a target; how much of that the keys above
// leave to reach; and its own weight.
struct Cut {
  uint32_t key, missing, weight;
};

// `target_of` gets the sum of all weights.
template <class Weigh, class Target>
Cut cut(const Slice& slice, uint32_t lowest, uint32_t highest, Weigh weigh, Target target_of) {
  __shared__ uint64_t pairs[THREADS];
  uint32_t* bins = reinterpret_cast<uint32_t*>(pairs);
  __shared__ Cut found;
  for (uint32_t missing = 0;;) {
    int shift = 0;
    while ((highest - lowest) >> shift >= kBins) ++shift;
    pairs[threadIdx.x] = 0;
    __syncthreads();
    slice.each([&](int, float x) {
      const uint32_t depth = highest - key_of(x);
      if (depth > highest - lowest) return;
      if (const uint32_t weight = weigh(x)) atomicAdd(bins + (depth >> shift), weight);
    });
    sync_cluster();
    uint64_t pair = 0;  // all weights together fit in a bin, so neither carries
#pragma unroll
    for (int block = 0; block < CLUSTER; ++block) pair += of_block(block, pairs[threadIdx.x]);
    if (CLUSTER > 1) sync_cluster();

    const uint32_t first = pair, second = pair >> 32;
    const uint64_t in_warp = running_sum(first + second);
    const uint64_t of_warps = by_warps(__shfl_sync(~0u, in_warp, 31));
    if (!missing) missing = target_of(over_warp(of_warps, Plus{}));
    const uint32_t end = in_warp + over_warp(lane() < threadIdx.x / 32 ? of_warps : 0, Plus{});
    const uint32_t middle = end - second, start = middle - first;
    if (start < missing && missing <= middle) found = {2 * threadIdx.x, missing - start, first};
    if (middle < missing && missing <= end) found = {2 * threadIdx.x + 1, missing - middle, second};
    __syncthreads();
    highest -= found.key << shift, missing = found.missing;
    if (shift == 0) return {highest, missing, found.weight};
    lowest = highest - min(highest - lowest, (1u << shift) - 1);
  }
}

// The first index at which the kept weights add up to more than this share of them all. Each round
// gives the warps a piece each, and goes on in one of those. The first also picks the block.
inline int draw(const Slice& slice, const Filter& filter, double uniform) {
  uint64_t target = 0, skipped = filter.skipped_ties;
  // A lane has the sums of one piece. It gives how many pieces lie before the token.
  const auto pass_over = [&](uint64_t above, uint64_t ties, bool is_whole) {
    above = running_sum(above), ties = running_sum(ties);
    const uint64_t sum = above + (ties - min(ties, skipped)) * filter.tie_weight;
    if (is_whole) target = share_of(__shfl_sync(~0u, sum, 31), uniform);
    const int passed = over_warp(sum <= target, Plus{});
    if (passed) {
      target -= __shfl_sync(~0u, sum, passed - 1);
      skipped -= min(skipped, __shfl_sync(~0u, ties, passed - 1));
    }
    return passed;
  };

  int first = slice.first, end = slice.end;
  for (bool is_first = true; is_first || end - first > 1; is_first = false) {
    const int piece = (end - first + kWarps - 1) / kWarps;
    const int start = min(end, first + int(threadIdx.x / 32) * piece);
    uint64_t above = 0, ties = 0;
    slice.each(start, min(end, start + piece), lane(), 32, [&](int, float x) {
      const uint32_t key = key_of(x);
      if (key > filter.key) above += weight_of(&filter, x);
      ties += key == filter.key;
    });
    above = by_warps(over_warp(above, Plus{})), ties = by_warps(over_warp(ties, Plus{}));
    if (is_first) {
      const uint64_t of_blocks = by_blocks(over_warp(above, Plus{}));
      if (pass_over(of_blocks, by_blocks(over_warp(ties, Plus{})), true) != own_block())
        return kElsewhere;
    }
    first += pass_over(above, ties, false) * piece, end = min(end, first + piece);
  }
  return first;
}

inline int choose(const Slice& slice, const Job& job, double uniform) {
  float top = float_of(0xff800000);
  uint32_t place = 0;
  slice.each([&](int at, float x) {
    if (!(x <= top) & (top == top)) top = x, place = at;
  });
  const uint32_t own_key = key_of(top);
  const uint64_t best = over_cluster(uint64_t(own_key) << 32 | ~place, Larger{});
  const uint32_t highest = best >> 32;
  if (job.temperature == 0) return ~uint32_t(best);
  if (!can_draw(highest, uniform)) return -1;

  Filter filter = unfiltered(&job, highest);
  if (job.top_k < job.width) {
    // Each thread of a block has seen a key at least as large as the least of their largest.
    const uint32_t least = job.top_k <= THREADS ? ~over_block(~own_key, Larger{}) : 0;
    const uint32_t lowest = over_warp(by_blocks(least), Larger{});
    const auto count = [&](uint64_t) { return uint32_t(job.top_k); };
    filter.key = cut(slice, lowest, highest, [](float) { return 1u; }, count).key;
  }
  if (job.top_p < 1) {
    uint64_t total = 0;
    slice.each(
        [&](int, float x) { total += key_of(x) >= filter.key ? fixed(odds_of(&filter, x)) : 0; });
    const float factor = share_factor(over_cluster(total, Plus{}));
    const auto weigh = [&](float x) { return rounded(factor * odds_of(&filter, x)); };
    const auto share = [&](uint64_t sum) { return nucleus_of(sum, job.top_p); };
    const Cut found = cut(slice, filter.key, highest, weigh, share);
    filter.key = found.key;
    filter.skipped_ties = (found.weight - found.missing) / weigh(logit_of(found.key));
  }
  filter.tie_weight = weight_of(&filter, logit_of(filter.key));
  return draw(slice, filter, uniform);
}

__global__ void __launch_bounds__(THREADS) sample(const __grid_constant__ Job job) {
  rl_release_next_kernel();
  rl_wait_for_previous_kernel();
  const int row = blockIdx.x / CLUSTER, width = job.width, piece = (width + CLUSTER - 1) / CLUSTER;
  const int first = own_block() * piece;
  const Slice slice{job.logits + row * job.stride, first, min(width, first + piece)};
  const int token = choose(slice, job, job.uniform[row]);
  if (threadIdx.x == 0 && token != kElsewhere) job.tokens[row] = token;
}
