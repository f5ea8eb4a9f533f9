// A stable counting sort of the (token, expert) pairs by their expert. Each warp has a run of the
// pairs. With several blocks, a first launch with ONLY_COUNTS leaves each block's counts.
//
// After the experts' bins come one for the ids of other ranks, and one for negative ids.
constexpr int kWarps = BLOCK / 32;

// Turns the counts into the sums of those before them, by one warp.
inline void scan(int* counts, int bins, int lane) {
  int before = 0;
  for (int first = 0; first < bins; first += 32) {
    const int own = first + lane < bins ? counts[first + lane] : 0;
    int sum = own;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int other = __shfl_up_sync(~0u, sum, step);
      sum += lane >= step ? other : 0;
    }
    if (first + lane < bins) counts[first + lane] = before + sum - own;
    before += __shfl_sync(~0u, sum, 31);
  }
}

__global__ void __launch_bounds__(BLOCK)
    route(const I* ids, const W* weights, int* counts, int* ends, int* tokens, float* shares,
          int* places, int64_t pairs, int64_t chosen, int64_t bins) {
  extern __shared__ int memory[];
  int* const starts = memory + kWarps * bins;
  const int experts = bins - 2, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int* const next = memory + warp * bins;
  const int run = (pairs + gridDim.x * kWarps - 1) / (gridDim.x * kWarps);
  const int begin = min(pairs, int64_t(blockIdx.x * kWarps + warp) * run);
  const int end = min(pairs, int64_t(begin) + run);
  const auto bin_of = [&](int pair) {
    const I id = ids[pair];
    return id < 0 ? experts + 1 : id < experts ? int(id) : experts;
  };

  for (int bin = lane; bin < bins; bin += 32) next[bin] = 0;
  __syncwarp();
  rl_wait_for_previous_kernel();
  rl_release_next_kernel();
#pragma unroll 4
  for (int pair = begin + lane; pair < end; pair += 32) atomicAdd(next + bin_of(pair), 1);
  __syncthreads();

  for (int bin = threadIdx.x; bin < bins; bin += BLOCK) {
    int before = 0, after = 0;
    if (!ONLY_COUNTS && gridDim.x > 1) {
#pragma unroll 16
      for (unsigned block = 0; block < gridDim.x; ++block) {
        const int count = counts[block * bins + bin];
        before += block < blockIdx.x ? count : 0, after += block > blockIdx.x ? count : 0;
      }
    }
    for (int other = 0; other < kWarps; ++other) {
      const int count = memory[other * bins + bin];
      memory[other * bins + bin] = before, before += count;
    }
    (ONLY_COUNTS ? counts + blockIdx.x * bins : starts)[bin] = before + after;
  }
  if (ONLY_COUNTS) return;
  __syncthreads();
  if (warp == 0) scan(starts, bins, lane);
  __syncthreads();

  for (int expert = threadIdx.x; expert < experts && blockIdx.x == 0; expert += BLOCK) {
    ends[expert] = starts[expert + 1];
    ends[experts + expert] = starts[experts + 1] < pairs ? -1 : starts[expert + 1];
  }
  for (int first = begin; first < end; first += 32) {
    const int pair = first + lane, bin = pair < end ? bin_of(pair) : -1;
    const float share = pair < end ? float(weights[pair]) : 0;
    const unsigned peers = __match_any_sync(~0u, bin);
    const int rank = __popc(peers & ((1u << lane) - 1));
    const int place = pair < end ? starts[bin] + next[bin] + rank : 0;
    __syncwarp();
    if (pair < end) {
      if (rank == 0) next[bin] += __popc(peers);
      tokens[place] = pair / int(chosen), shares[place] = share;
      places[pair] = bin < experts ? place : bin == experts ? ELSEWHERE : INVALID;
    }
    __syncwarp();
  }
}
