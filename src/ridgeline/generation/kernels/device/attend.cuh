// One new token's attention: the norms of its heads, RoPE, the write to the cache, and the softmax.
//
// A block takes up to 8 heads that share their keys, and one split of those. Each warp streams
// tiles of 16 keys through a ring of its own. The warps' results are partial softmaxes, and so are
// the new token and the sink. If there are several splits, the last block to end merges them.
#include "operands.cuh"
#include "ridgeline/ptx/cp_async.cuh"
#include "ridgeline/ptx/math.cuh"
#include "ridgeline/ptx/mma.cuh"
using namespace ptx;

// A layer's cache, which moves from call to call. Its head is (item, key head, count, WIDTH), and
// its dense tail is (item, key head, capacity, WIDTH).
struct Cache {
  const T *keys, *values;
  int64_t item_stride, head_stride;
  Int count;
  T *tail_keys, *tail_values;
  Int capacity;
};

struct Heads {
  const T* data;
  Int item_stride, head_stride;

  float at(int item, int head, int column) const {
    return data[item * item_stride + head * head_stride + column];
  }
};

struct Rotation {
  Floats cos, sin;
  Int item_stride, width, is_interleaved, has_whole_tables;

  int partner(int column) const {
    if (column >= width) return column;
    return is_interleaved       ? column ^ 1
           : column < width / 2 ? column + width / 2
                                : column - width / 2;
  }
  // The factors of a column and of its partner.
  float2 factors(int item, int column) const {
    if (column >= width) return {1, 0};
    const int other = partner(column), pair = is_interleaved ? column / 2 : min(column, other);
    const int at = item * item_stride + (has_whole_tables ? column : pair);
    return {cos[at], column < other ? -sin[at] : sin[at]};
  }
};

// A softmax over some keys: `top` is their largest logit, in powers of two.
struct alignas(16) Partial {
  float sums[WIDTH], top, total;
};

struct Params {
  Heads q, k, v;
  T* y;
  const Cache* cache;
  const int64_t *earlier, *in_tail;  // each item's tokens so far, and how many the tail holds
  Int key_heads, group, splits, window;
  Real scale, softcap;
  Floats sinks;
  Norm q_norm, k_norm;
  Rotation rotation;
  Partial* partials;
  int* arrivals;  // zeros, which it leaves so
};

constexpr int kHeads = 8, kKeys = 16, kWarps = THREADS / 32, kSlices = (WIDTH + 15) / 16;
constexpr int kLine = 16 * kSlices + 8;  // padded against bank conflicts
constexpr int kKeyRow = kHeads, kValueRow = kHeads + 1;
constexpr float kLog2e = 1.44269504f, kLowest = -3e38f;

struct Stage {
  T keys[kKeys][kLine], values[kKeys][kLine];
};

struct Shared {
  union alignas(16) Own {
    Stage stages[STAGES];
    Partial partials[kHeads];
  } warps[kWarps];
  alignas(16) T heads[kHeads + 2][kLine];
  float given[kHeads + 2][WIDTH], weights[2][WIDTH], own_logits[kHeads], sinks[kHeads];
  float2 factors[WIDTH];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern __shared__ __align__(128) char memory[];

struct Job {
  int split, team, item, key_head, first_head, heads;

  explicit Job(const Params& p) : split(blockIdx.x % p.splits), team(blockIdx.x / p.splits) {
    const int teams = ceil_div(p.group, kHeads), first = team % teams * kHeads;
    item = team / teams / p.key_heads, key_head = team / teams % p.key_heads;
    first_head = key_head * p.group + first, heads = min(kHeads, p.group - first);
  }
};

// The earlier keys that the token sees: the last of the cache's head, and then of its tail.
struct Tiles {
  const T *keys[2], *values[2];
  int counts[2], in_head, count;
  T *new_key, *new_value;

  Tiles(const Params& p, const Job& job) {
    const Cache cache = *p.cache;
    const int in_tail = *p.in_tail, earlier = p.earlier[job.item];
    const int seen = min(min(earlier, p.window - 1), cache.count + in_tail);
    counts[1] = min(seen, in_tail), counts[0] = seen - counts[1];
    const int64_t head = job.item * cache.item_stride + job.key_head * cache.head_stride +
                         int64_t(cache.count - counts[0]) * WIDTH;
    const int64_t end =
        (int64_t(job.item * p.key_heads + job.key_head) * cache.capacity + in_tail) * WIDTH;
    new_key = cache.tail_keys + end, new_value = cache.tail_values + end;
    keys[0] = cache.keys + head, keys[1] = new_key - counts[1] * WIDTH;
    values[0] = cache.values + head, values[1] = new_value - counts[1] * WIDTH;
    in_head = ceil_div(counts[0], kKeys), count = in_head + ceil_div(counts[1], kKeys);
  }

  int keys_from(int tile) const {
    return tile < in_head ? counts[0] - kKeys * tile : counts[1] - kKeys * (tile - in_head);
  }

  void load(int tile, Stage& stage) const {
    if (tile < count) {
      const bool is_head = tile < in_head;
      const int64_t start = int64_t(is_head ? tile : tile - in_head) * kKeys * WIDTH;
      const T *k = (is_head ? keys[0] : keys[1]) + start,
              *v = (is_head ? values[0] : values[1]) + start;
      const int inside = keys_from(tile);
#pragma unroll
      for (int i = 0; i < kSlices; ++i) {
        const int piece = 32 * i + lane(), key = piece / (2 * kSlices);
        const int column = piece % (2 * kSlices) * 8;
        const int bytes = key < inside && column < WIDTH ? 16 : 0;
        const int at = bytes ? key * WIDTH + column : 0;
        cp_async(shared_address(&stage.keys[key][column]), k + at, bytes);
        cp_async(shared_address(&stage.values[key][column]), v + at, bytes);
      }
    }
    cp_async_commit_group();
  }
};

inline float logit_of(const Params& p, float product) {
  const float x = product * p.scale;
  return kLog2e * (HAS_SOFTCAP ? p.softcap * tanhf(x / p.softcap) : x);
}

// All loads are under way before the first is needed.
inline void load_heads(const Params& p, const Job& job, Shared& shared) {
  for (int column = threadIdx.x; column < WIDTH; column += THREADS) {
    float given[kHeads + 2];
#pragma unroll
    for (int h = 0; h < kHeads; ++h)
      given[h] = p.q.at(job.item, job.first_head + min(h, job.heads - 1), column);
    given[kKeyRow] = p.k.at(job.item, job.key_head, column);
    given[kValueRow] = p.v.at(job.item, job.key_head, column);
    shared.factors[column] = p.rotation.factors(job.item, column);
#pragma unroll
    for (int h = 0; h < kHeads + 2; ++h) shared.given[h][column] = given[h];
  }
}

// For a warp.
inline void prepare_head(const Params& p, int row, Shared& shared) {
  const Norm& norm = row == kKeyRow ? p.k_norm : p.q_norm;
  const float *x = shared.given[row], *weights = shared.weights[row == kKeyRow];
  const bool is_value = row == kValueRow;
  float factor = 1;
  if ((row == kKeyRow ? KEY_NORM : QUERY_NORM) && !is_value) {
    float squares = 0;
    for (int column = lane(); column < WIDTH; column += 32) squares += x[column] * x[column];
    factor = rsqrtf(warp_sum(squares) / WIDTH + norm.eps);
  }
  for (int column = lane(); column < WIDTH; column += 32) {
    const int other = p.rotation.partner(column);
    const float2 by = shared.factors[column];
    const float turned = x[column] * weights[column] * by.x + x[other] * weights[other] * by.y;
    shared.heads[row][column] = is_value ? x[column] : turned * factor;
  }
}

// A warp's running softmax. A thread has the logits of head lane / 4, but the sums of the two heads
// from lane % 4 * 2 on: the values are the rows of their product, so that none of it is padding.
struct Softmax {
  float top = kLowest, total = 0, sums[kSlices][4] = {};

  void add(const Params& p, const uint32_t (&q)[kSlices][2], const Stage& stage, int keys) {
    const int key = lane() / 16 * 8 + lane() % 8, column = lane() / 8 % 2 * 8;
    float products[2][4] = {}, logits[4];
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      uint32_t k[4];
      const uint32_t heads[4] = {q[s][0], 0, q[s][1], 0};
      ldmatrix(shared_address(&stage.keys[key][16 * s + column]), k);
      mma_sync<T>(products[0], heads, k);
      mma_sync<T>(products[1], heads, k + 2);
    }
    const float before = top;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool is_inside = i / 2 * 8 + lane() % 4 * 2 + i % 2 < keys;
      logits[i] = is_inside ? logit_of(p, products[i / 2][i % 2]) : kLowest;
      top = fmaxf(top, logits[i]);
    }
    top = fmaxf(top, __shfl_xor_sync(~0u, top, 1)), top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
    const float decay = ex2(before - top);
    total *= decay;
#pragma unroll
    for (int i = 0; i < 4; ++i) total += logits[i] = ex2(logits[i] - top);
    const uint32_t weights[2] = {pack<T>(logits[0], logits[1]), pack<T>(logits[2], logits[3])};
    const float decays[2] = {__shfl_sync(~0u, decay, lane() % 4 * 8),
                             __shfl_sync(~0u, decay, lane() % 4 * 8 + 4)};
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      uint32_t v[4];
      ldmatrix<true>(shared_address(&stage.values[key][16 * s + column]), v);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[s][i] *= decays[i % 2];
      mma_sync<T>(sums[s], v, weights);
    }
  }

  void store(Partial (&partials)[kHeads]) {
    total += __shfl_xor_sync(~0u, total, 1), total += __shfl_xor_sync(~0u, total, 2);
    if (lane() % 4 == 0) partials[lane() / 4].top = top, partials[lane() / 4].total = total;
#pragma unroll
    for (int i = 0; i < 4 * kSlices; ++i) {
      const int column = i / 2 * 8 + lane() / 4;
      if (column < WIDTH) partials[lane() % 4 * 2 + i % 2].sums[column] = sums[i / 4][i % 4];
    }
  }
};

// Four columns of one head.
struct Merger {
  float top = kLowest, total = 0;
  float4 sums = {};

  void add(float other_top, float other_total, float4 other) {
    const float both = fmaxf(top, other_top), a = ex2(top - both), b = ex2(other_top - both);
    top = both, total = a * total + b * other_total;
    sums = {a * sums.x + b * other.x, a * sums.y + b * other.y, a * sums.z + b * other.z,
            a * sums.w + b * other.w};
  }
  void add(const Partial& part, int column) {
    add(part.top, part.total, *reinterpret_cast<const float4*>(part.sums + column));
  }
  void store(Partial& part, int column) const {
    *reinterpret_cast<float4*>(part.sums + column) = sums;
    if (column == 0) part.top = top, part.total = total;
  }
  void store(const Params& p, const Job& job, int h, int column) const {
    const float by = __fdividef(1, total);
    T* y = p.y + (job.item * p.key_heads * p.group + job.first_head + h) * WIDTH + column;
    *reinterpret_cast<uint2*>(y) = {pack<T>(by * sums.x, by * sums.y),
                                    pack<T>(by * sums.z, by * sums.w)};
  }
};

template <class Function> void each_four_columns(const Job& job, Function function) {
  for (int i = 4 * threadIdx.x; i < job.heads * WIDTH; i += 4 * THREADS)
    function(i / WIDTH, i % WIDTH);
}

__global__ void __launch_bounds__(THREADS, WIDTH <= 64 ? 768 / THREADS : 1)
    decode_attend(const __grid_constant__ Params p) {
  rl_release_next_kernel();
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Job job(p);
  const Tiles tiles(p, job);
  // To merge splits takes about as long as to fill the rings twice more.
  const int rounds = ceil_div(tiles.count, kWarps * STAGES);
  const int splits = rounds <= ALONE_ROUNDS ? 1 : min(rounds, int(p.splits));
  if (job.split >= splits) return;

  const int warp = warp_index(), first = job.split * kWarps + warp, apart = splits * kWarps;
  Stage(&stages)[STAGES] = shared.warps[warp].stages;
#pragma unroll 1
  for (int i = 0; i < STAGES; ++i) tiles.load(first + i * apart, stages[i]);
  for (int i = threadIdx.x; i < 2 * WIDTH; i += THREADS) {
    const Norm& norm = i < WIDTH ? p.q_norm : p.k_norm;
    shared.weights[i / WIDTH][i % WIDTH] = norm.weight ? norm.weight[i % WIDTH] + norm.offset : 1;
  }
  for (int i = threadIdx.x; i < (kHeads + 2) * kLine; i += THREADS)
    shared.heads[i / kLine][i % kLine] = 0.f;
  if (threadIdx.x < job.heads && p.sinks.data)
    shared.sinks[threadIdx.x] = kLog2e * p.sinks[job.first_head + threadIdx.x];

  rl_wait_for_previous_kernel();
  load_heads(p, job, shared);
  __syncthreads();
  for (int i = warp; i < job.heads + 2; i += kWarps)
    prepare_head(p, i < job.heads ? i : kHeads + i - job.heads, shared);
  __syncthreads();

  if (job.split == 0) {
    for (int h = kWarps - 1 - warp; h < job.heads; h += kWarps) {
      float product = 0;
      for (int column = lane(); column < WIDTH; column += 32)
        product += shared.heads[h][column] * shared.heads[kKeyRow][column];
      product = warp_sum(product);
      if (lane() == 0) shared.own_logits[h] = logit_of(p, product);
    }
    if (job.first_head == job.key_head * p.group && threadIdx.x < WIDTH / 8) {
      const int column = 8 * threadIdx.x;
      Vector::load(&shared.heads[kKeyRow][column]).store(tiles.new_key + column);
      Vector::load(&shared.heads[kValueRow][column]).store(tiles.new_value + column);
    }
  }

  uint32_t q[kSlices][2];
#pragma unroll
  for (int i = 0; i < 2 * kSlices; ++i)
    q[i / 2][i % 2] =
        reinterpret_cast<const uint32_t*>(shared.heads[lane() / 4])[4 * i + lane() % 4];
  Softmax softmax;
  for (int tile = first, stage = 0; tile < tiles.count;
       tile += apart, stage = (stage + 1) % STAGES) {
    cp_async_wait_group<STAGES - 1>();
    __syncwarp();
    softmax.add(p, q, stages[stage], tiles.keys_from(tile));
    __syncwarp();
    tiles.load(tile + STAGES * apart, stages[stage]);
  }
  softmax.store(shared.warps[warp].partials);
  __syncthreads();

  Partial* partials = p.partials + int64_t(job.team) * p.splits * kHeads;
  each_four_columns(job, [&](int h, int column) {
    Merger merger;
#pragma unroll
    for (int other = 0; other < kWarps; ++other)
      merger.add(shared.warps[other].partials[h], column);
    if (job.split == 0) {
      const T* v = &shared.heads[kValueRow][column];
      merger.add(shared.own_logits[h], 1, {v[0], v[1], v[2], v[3]});
      if (p.sinks.data) merger.add(shared.sinks[h], 1, {});
    }
    if (splits == 1)
      merger.store(p, job, h, column);
    else
      merger.store(partials[job.split * kHeads + h], column);
  });
  if (splits == 1) return;

  __threadfence();
  __syncthreads();
  if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(p.arrivals + job.team, 1) == splits - 1))
    return;
  __threadfence();
  if (threadIdx.x == 0) p.arrivals[job.team] = 0;
  each_four_columns(job, [&](int h, int column) {
    Merger merger;
#pragma unroll 8
    for (int split = 0; split < splits; ++split) merger.add(partials[split * kHeads + h], column);
    merger.store(p, job, h, column);
  });
}
