// The k largest of each row. An element's key is its value, as an integer of the same order, above
// its column counted backwards. So keys are distinct, and a tie goes to the lowest column.
//
// NARROW rows are held by the lanes of a warp, which take their largest key k times. Any other row
// has a block, which SELECTs. If it is wide, a launch for the MAXIMA of its groups of columns comes
// first: the k largest elements lie in the k groups with the largest maxima.
#include "skeleton.cuh"

using namespace rows;

// As in PyTorch, NaN is the largest, and the two zeros are equal. No value gives 0.
inline uint32_t ordered(float x) {
  const uint32_t bits = x != x ? 0x7fffffffu : __float_as_uint(x + 0.f);
  return bits ^ (int(bits) >> 31 | 0x80000000u);
}

inline uint64_t key_of(uint32_t order, uint32_t column) { return uint64_t(order) << 32 | ~column; }

// Groups are whole vectors in memory, so the first starts this many columns before its row.
constexpr int kLength = 16 / sizeof(X);
inline int phase_of(const X* x) { return uint64_t(x) % 16 / sizeof(X); }

#if STEP == NARROW

// A 16-bit value leaves the low 13 bits of a float to its column.
constexpr uint32_t kColumnBits = sizeof(X) == 2 ? 0x1fff : ~0u;

inline auto narrow_key(float x, uint32_t column) {
  if constexpr (sizeof(X) == 2)
    return ordered(x) & ~kColumnBits | ~column & kColumnBits;
  else
    return key_of(ordered(x), column);
}

ROW_KERNEL topk(Grid grid, Rows<const X> xs, X* values, T* indices, int64_t k) {
  using Key = decltype(narrow_key(0, 0));
  const Row row = grid.row(xs);
  begin();
  Input<X> x(row, xs);
  Key keys[VECS * VEC + kEdges] = {};
  over(row, x)([&](auto at, auto x) {
    const int first = x.kLanes == VEC ? at.index * VEC : VECS * VEC + at.index;
#pragma unroll
    for (int i = 0; i < x.kLanes; ++i) keys[first + i] = narrow_key(x.lane[i], at.column + i);
  });

  Key last = 0, own = 0;
  for (int rank = 0; rank < k; ++rank) {
    Key best = 0;  // less `last`, the keys below it wrap around and come out on top
#pragma unroll
    for (const Key key : keys) best = max(best, key - last);
#pragma unroll
    for (int bit = 1; bit < THREADS; bit *= 2) best = max(best, __shfl_xor_sync(~0u, best, bit));
    last += best;
    const int turn = rank % THREADS;
    own = turn == member() ? last : own;
    if ((turn == THREADS - 1 || rank == k - 1) && member() <= turn && row.exists) {
      const int64_t place = row.index * k + rank - turn + member();
      const int column = ~uint32_t(own) & kColumnBits;
      values[place] = row.in(xs)[column], indices[place] = column;
    }
  }
}

#elif STEP == MAXIMA

inline float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// A thread takes VECS vectors, and `lanes` neighbours share a group.
ROW_KERNEL topk(Grid grid, Rows<const X> xs, int* maxima, int64_t groups, int64_t lanes) {
  const uint32_t pieces = (groups * lanes + THREADS * VECS - 1) / (THREADS * VECS);
  const uint32_t row = blockIdx.x / pieces;
  const uint32_t first = blockIdx.x % pieces * THREADS * VECS + threadIdx.x;
  const X* x = xs[grid.place(row)];
  const auto column_of = [&](int i) { return int64_t(first + i * THREADS) * kLength - phase_of(x); };
  const auto is_whole = [&](int i) {
    return column_of(i) >= 0 && column_of(i) + kLength <= grid.width;
  };
  begin();
  Pack<X, kLength> vectors[VECS] = {};
#pragma unroll
  for (int i = 0; i < VECS; ++i)
    if (is_whole(i)) vectors[i] = load<kLength>(x + column_of(i));
#pragma unroll
  for (int i = 0; i < VECS; ++i) {
    uint32_t best = ordered(fold(vectors[i].floats(), [](float a, float b) { return larger(a, b); }));
    if (!is_whole(i)) {
      best = 0;
      const int64_t end = min(column_of(i) + kLength, grid.width);
#pragma unroll 1
      for (int64_t column = max(column_of(i), int64_t(0)); column < end; ++column)
        best = max(best, ordered(x[column]));
    }
    for (int bit = 1; bit < lanes; bit *= 2) best = max(best, __shfl_xor_sync(~0u, best, bit));
    const uint32_t vector = first + i * THREADS, group = vector >> __popc(lanes - 1);
    if (!(vector & lanes - 1) && group < groups) maxima[row * groups + group] = best;
  }
}

#else

// Candidates come kKept at a time, and as many again may be waiting.
constexpr int kKept = THREADS * VECS;
__shared__ uint64_t keys[2 * kKept];
__shared__ int filled;

// Leaves the `run` largest of `size` keys first, in order. Both are powers of two. It sorts each
// run by a bitonic network, and then keeps the larger half of each two until one is left.
inline void keep_largest(int size, int run) {
  int spacing = 1;  // of the runs that are left
  const auto place = [&](int at) { return (at & -run) * spacing + (at & run - 1); };
  const auto exchange = [&](int half, int mask) {
    for (int pair = threadIdx.x; pair < size / 2; pair += THREADS) {
      const int at = place(pair + (pair & -half));
      const uint64_t a = keys[at], b = keys[at ^ mask];
      if (a < b) keys[at] = b, keys[at ^ mask] = a;
    }
    __syncthreads();
  };
  for (int length = 2; length <= run; length *= 2) {
    exchange(length / 2, length - 1);
    for (int half = length / 4; half > 0; half /= 2) exchange(half, half);
  }
  while (size > run) {
    const int mask = spacing * run + run - 1;
    size /= 2, spacing *= 2;
    for (int at = threadIdx.x; at < size; at += THREADS)
      keys[place(at)] = max(keys[place(at)], keys[place(at) ^ mask]);
    __syncthreads();
    for (int half = run / 2; half > 0; half /= 2) exchange(half, half);
  }
}

// Leaves the largest of the `count` keys that are from `least` to `most` first, in order.
template <class KeyAt>
void select(int64_t count, int wanted, uint64_t least, uint64_t most, KeyAt key_at) {
  int run = 1;
  while (run < wanted) run *= 2;
  __syncthreads();
  if (threadIdx.x == 0) filled = 0;
  for (int64_t first = 0; first < count; first += kKept) {
    uint64_t own[VECS];
#pragma unroll
    for (int i = 0; i < VECS; ++i) {
      const int64_t at = first + i * THREADS + threadIdx.x;
      own[i] = at < count ? key_at(uint32_t(at)) : 0;
    }
    __syncthreads();
#pragma unroll
    for (const uint64_t key : own)
      if (least <= key && key <= most) keys[atomicAdd(&filled, 1)] = key;
    __syncthreads();
    const int waiting = filled;
    if (waiting <= kKept && first + kKept < count) continue;
    int size = run;
    while (size < waiting) size *= 2;
    for (int at = waiting + threadIdx.x; at < size; at += THREADS) keys[at] = 0;
    __syncthreads();
    if (threadIdx.x == 0) filled = run;
    keep_largest(size, run);
    least = max(least, keys[run - 1]);
  }
}

ROW_KERNEL topk(Grid grid, Rows<const X> xs, const int* maxima, int64_t groups, int64_t lanes,
                X* values, T* indices, int64_t k) {
  __shared__ int chosen[kKept];
  const int64_t row = blockIdx.x;
  const X* x = xs[grid.place(row)];
  const int shift = __popc(lanes * kLength - 1);
  uint64_t least = 1, most = ~uint64_t(0);
  begin();
  if (groups) {
    select(groups, k, least, most, [&](uint32_t at) { return key_of(maxima[row * groups + at], at); });
    for (int at = threadIdx.x; at < k; at += THREADS) chosen[at] = ~uint32_t(keys[at]);
    least = keys[k - 1] >> 32 << 32;
  }
  const auto key_at = [&](uint32_t column) -> uint64_t {
    // One that lies before the row wraps around.
    if (groups) column = (uint32_t(chosen[column >> shift]) << shift) + column % (1u << shift) - phase_of(x);
    return column < grid.width ? key_of(ordered(x[column]), column) : 0;
  };
  for (int64_t done = 0; done < k; done += kKept) {
    const int wanted = min(k - done, int64_t(kKept));
    select(groups ? k << shift : grid.width, wanted, least, most, key_at);
    for (int at = threadIdx.x; at < wanted; at += THREADS) {
      const uint32_t column = ~uint32_t(keys[at]);
      values[row * k + done + at] = x[column], indices[row * k + done + at] = column;
    }
    most = keys[wanted - 1] - 1;
  }
}

#endif
