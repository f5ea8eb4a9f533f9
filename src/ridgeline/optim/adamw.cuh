// AdamW's two passes over a table of tensors. A block takes one chunk.
#pragma once
#define INLINE __forceinline__
#define rl_bits_of __float_as_uint
#define rl_float_of __uint_as_float
#include "ridgeline/ptx/math.cuh"
#include "update.h"

// So many elements are 16 bytes of the widest array.
constexpr int kRun = 16 / (sizeof(G) > sizeof(M) ? sizeof(G) : sizeof(M));

template <class Element> struct alignas(kRun * sizeof(Element)) Run {
  Element at[kRun];
};

template <class Element> Run<Element>& run_at(const Element* address) {
  return *(Run<Element>*)address;
}

// Of the chunk from `first` on: its elements, and how many of them can be taken in runs.
struct Extent {
  int all, in_runs;

  template <class... Elements> Extent(int64_t count, int64_t first, const Elements*... arrays) {
    all = count - first < CHUNK ? count - first : CHUNK;
    in_runs = (uint64_t(arrays) | ...) % 16 ? 0 : all / kRun * kRun;
  }
};

__global__ void __launch_bounds__(THREADS) sum_squares(const __grid_constant__ job given) {
  __shared__ double of_warps[THREADS / 32];
  const tensor own = tensor_of(&given, blockIdx.x);
  const int64_t first = (blockIdx.x - own.first_chunk) * CHUNK;
  const G* gradient = own.gradient + first;
  const Extent extent(own.count, first, gradient);
  real sum = 0;
#pragma unroll 4
  for (int place = threadIdx.x * kRun; place < extent.in_runs; place += THREADS * kRun) {
    const Run<G> run = run_at(gradient + place);
#pragma unroll
    for (int i = 0; i < kRun; ++i) sum += widen(run.at[i]) * widen(run.at[i]);
  }
  for (int place = extent.in_runs + threadIdx.x; place < extent.all; place += THREADS)
    sum += widen(gradient[place]) * widen(gradient[place]);
  double total = sum;
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) total += __shfl_xor_sync(~0u, total, bit);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = total;
  __syncthreads();
  if (threadIdx.x) return;
  for (int warp = 1; warp < THREADS / 32; ++warp) total += of_warps[warp];
  given.numbers[blockIdx.x] = total;
}

__global__ void __launch_bounds__(THREADS, 3) update(const __grid_constant__ job given) {
  if (given.numbers[2]) return;
  const tensor own = tensor_of(&given, blockIdx.x);
  const int64_t first = (blockIdx.x - own.first_chunk) * CHUNK;
  const factors by = factors_of(&given, own, first);
  const Extent extent(own.count, first, own.weight, own.gradient, own.first, own.second,
                      own.highest);
  for (int place = threadIdx.x * kRun; place < extent.in_runs; place += THREADS * kRun) {
    const int64_t at = first + place;
    const Run<G> gradient = run_at(own.gradient + at);
    Run<W> weight = run_at(own.weight + at);
    Run<M> mean = run_at(own.first + at), square = run_at(own.second + at);
    Run<M> highest = AMSGRAD ? run_at(own.highest + at) : square;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const element old = {widen(weight.at[i]), widen(mean.at[i]), widen(square.at[i]),
                           widen(highest.at[i])};
      const element x = updated(old, widen(gradient.at[i]), by, place + i);
      weight.at[i] = narrow(W, x.weight), mean.at[i] = narrow(M, x.first);
      square.at[i] = narrow(M, x.second), highest.at[i] = narrow(M, x.highest);
    }
    run_at(own.weight + at) = weight, run_at(own.first + at) = mean,
                        run_at(own.second + at) = square;
    if (AMSGRAD) run_at(own.highest + at) = highest;
  }
  for (int place = extent.in_runs + threadIdx.x; place < extent.all; place += THREADS)
    update_one(own, first, place, by);
}
