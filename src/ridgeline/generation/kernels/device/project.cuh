// Up to three linear layers on the same few tokens, at the speed at which their weights arrive.
//
// The weights are the tensor cores' 16 rows, and the tokens their 8 columns. A job is a tile of
// rows and a part of K, and a step brings some of its columns into a ring of stages. A block's
// warps lie ROW_WARPS deep along the rows, and side by side along K.
//
// If IS_RESIDENT, each block makes the input rows itself and keeps them. Otherwise they are given,
// and pass through the ring with the weights.
//
// With CHOICES, the layers are those of experts, and a job has one token. It takes one of that
// token's choices, and scales the result by its share. Or, if SUMS_CHOICES, it takes a run of steps
// for each choice, on the row that the former has made for that.
//
// No load is issued while a block does anything else, so all that can be is a constant.
#include "ridgeline/ptx/cp_async.cuh"
#include "ridgeline/ptx/l2.cuh"
#include "ridgeline/ptx/mma.cuh"
#include "rows.cuh"
using namespace ptx;

using real = float;
#define INLINE inline
INLINE float exponential(float x) { return __expf(x); }
INLINE float reciprocal(float x) { return __fdividef(1, x); }
INLINE float absolute(float x) { return fabsf(x); }
INLINE float where(bool condition, float yes, float no) { return condition ? yes : no; }
#include "activations.h"

enum Activation { kNone, kSilu, kGelu, kGeluTanh, kRelu };

struct Layer {
  const T *weight, *bias;
  int64_t stride;
  Int outputs, first_tile;
  void* y;  // T, or with several parts a float matrix for each
  // An adapter adds reduced @ b.T, where `reduced` is (tokens, rank).
  Int rank;
  const float* reduced;
  Floats b;
};

// The result is scale * ACTIVATION(x), and with HAS_CAP, cap * tanh of that. If IS_GATED, a tile
// has 8 rows of the first layer beside each 8 of the second, which multiply the result.
struct Params {
  Rows rows;
  Int jobs;
  Real scale, cap;
  const int64_t* ids;
  const float* shares;
  int64_t expert_stride;
  Layer layers[LAYERS];
};

constexpr int kRows = 16 * ROW_WARPS, kSideWarps = THREADS / 32 / ROW_WARPS;
constexpr int kColumns = SLICE * kSideWarps, kLineBytes = 2 * kColumns;
constexpr int kPieces = kColumns / 8, kLinesAtOnce = THREADS / kPieces;
constexpr int kRunSteps = ceil_div(WIDTH, kColumns* PARTS), kRuns = SUMS_CHOICES ? CHOICES : 1;
constexpr int kSteps = kRuns * kRunSteps, kOutputs = kRows >> IS_GATED;
constexpr int kStageBytes = (kRows + (IS_RESIDENT ? 0 : TOKENS)) * kLineBytes;
constexpr int kTokenTiles = ceil_div(TOKENS, 8), kSumsStride = kRows + 4;
static_assert(kPieces >= 8 && SLICE % 32 == 0 && kRows % kLinesAtOnce == 0);

struct Shared {
  char stages[STAGES][kStageBytes];
  float sums[kSideWarps][TOKENS][kSumsStride];
  // The input, as it would lie in the stages.
  alignas(16) char resident[IS_RESIDENT ? kSteps : 1][TOKENS * kLineBytes];
};

extern __shared__ __align__(128) char memory[];
inline Shared& shared() { return *reinterpret_cast<Shared*>(memory); }

inline unsigned place(unsigned line, unsigned piece) {
  return line * kLineBytes + (piece ^ line % 8) * 16;
}

struct Job {
  int layer = 0, first_output, part, row;  // the last is the result's, with CHOICES

  Job(const Params& p, unsigned number) : part(number % PARTS), row(CHOICES ? number / TILES : 0) {
    const int tile = CHOICES ? number % TILES : number / PARTS;
#pragma unroll
    for (int i = 1; i < (IS_GATED ? 1 : LAYERS); ++i) layer += tile >= p.layers[i].first_tile;
    first_output = (tile - p.layers[layer].first_tile) * kOutputs;
  }
};

// A block's steps, through all of its jobs.
struct Cursor {
  unsigned job = blockIdx.x, step = 0, stage = 0;

  int column() const {
    return (job % PARTS * kSteps + step % kRunSteps) * kColumns + threadIdx.x % kPieces * 8;
  }
  int choice() const {
    return job / TILES * kRuns + step / kRunSteps;
  }  // among those of all tokens
  bool is_inside() const { return kRunSteps * kColumns * PARTS == WIDTH || column() < WIDTH; }
  uint32_t address() const { return shared_address(memory) + stage * kStageBytes; }
  void advance() {
    stage = stage + 1 == STAGES ? 0 : stage + 1;
    if (++step == kSteps) step = 0, job += gridDim.x;
  }
};

struct WeightLoader : Cursor {
  const T* lines[kRows / kLinesAtOnce];
  const uint64_t policy = evict_first_policy();

  void start(const Params& p, const Job& job) {
    const int64_t expert = CHOICES ? p.ids[choice()] * p.expert_stride : 0;
#pragma unroll
    for (int i = 0; i < kRows / kLinesAtOnce; ++i) {
      const unsigned line = i * kLinesAtOnce + threadIdx.x / kPieces;
      const Layer& own = p.layers[IS_GATED ? line / 8 % 2 : job.layer];
      const int wanted = job.first_output + (IS_GATED ? line / 16 * 8 + line % 8 : line);
      const int64_t row = min(wanted, own.outputs - 1);
      lines[i] = own.weight + expert + row * own.stride;
      if (HAS_BIAS && own.bias && threadIdx.x % kPieces == 0) prefetch_l2(own.bias + row);
      if (HAS_ADAPTER && own.rank && threadIdx.x % kPieces == 0)
        prefetch_l2(own.b.address(row * own.rank));
    }
  }

  void load(const Params& p) {
    if (job >= p.jobs) return;
    if (step % kRunSteps == 0) start(p, Job(p, job));
#pragma unroll
    for (int i = 0; i < kRows / kLinesAtOnce; ++i) {
      const unsigned to = place(i * kLinesAtOnce + threadIdx.x / kPieces, threadIdx.x % kPieces);
      cp_async_with(policy, address() + to, lines[i] + (is_inside() ? column() : 0),
                    16 * is_inside());
    }
  }
};

inline void load_tokens(const Params& p, const Cursor& at) {
  if (IS_RESIDENT || at.job >= p.jobs) return;
  const T* x = static_cast<const T*>(p.rows.x) + (at.is_inside() ? at.column() : 0);
  if constexpr (CHOICES) x += at.choice() / (CHOICES / kRuns) * WIDTH;
#pragma unroll
  for (int first = 0; first < TOKENS; first += kLinesAtOnce) {
    const int token = first + threadIdx.x / kPieces;
    const unsigned to = kRows * kLineBytes + place(token, threadIdx.x % kPieces);
    // What the other lines hold reaches only results that are not stored.
    if (token < p.rows.tokens) cp_async(at.address() + to, x + token * WIDTH, 16 * at.is_inside());
  }
}

template <int team> void make_tokens(const Params& p, Row<team>& row) {
  const int token = threadIdx.x / team;
  const auto keep = [&](unsigned column, Vector x) {
    x.store(shared().resident[column / kColumns] + place(token, column % kColumns / 8));
  };
  for (int column = WIDTH + threadIdx.x % team * 8; column < kSteps * kColumns; column += 8 * team)
    keep(column, Vector{});
  row.run(min(token, p.rows.tokens - 1), blockIdx.x == 0 && token < p.rows.tokens, keep);
}

inline void multiply(const Cursor& at, float (&sums)[kTokenTiles][4]) {
  const uint32_t tokens =
      IS_RESIDENT ? shared_address(shared().resident[at.step]) : at.address() + kRows * kLineBytes;
  const unsigned warp = threadIdx.x / 32, own = threadIdx.x % 32;
  const unsigned line = warp % ROW_WARPS * 16 + own % 16;
#pragma unroll
  for (int k = 0; k < SLICE; k += 32) {
    const unsigned piece = (warp / ROW_WARPS * SLICE + k) / 8;
    uint32_t weights[2][4], x[kTokenTiles][4];
    ldmatrix(at.address() + place(line, piece + own / 16), weights[0]);
    ldmatrix(at.address() + place(line, piece + 2 + own / 16), weights[1]);
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t)
      ldmatrix(tokens + place((8 * t + own % 8) % TOKENS, piece + own / 8), x[t]);
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      const int t = i % kTokenTiles, half = i / kTokenTiles;
      mma_sync<T>(sums[t], weights[half], x[t] + 2 * half);
    }
  }
}

inline void hand_over(float (&sums)[kTokenTiles][4]) {
  const unsigned warp = threadIdx.x / 32, own = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 4 * kTokenTiles; ++i) {
    const unsigned token = i / 4 * 8 + own % 4 * 2 + i % 2;
    const unsigned line = warp % ROW_WARPS * 16 + i / 2 % 2 * 8 + own / 4;
    if (token < TOKENS) shared().sums[warp / ROW_WARPS][token][line] = sums[i / 4][i % 4];
    sums[i / 4][i % 4] = 0;
  }
}

inline float activate(float x) {
  if (ACTIVATION_KIND == kSilu) return x * activate_silu(x).opening;
  if (ACTIVATION_KIND == kGelu) return x * activate_gelu(x).opening;
  if (ACTIVATION_KIND == kGeluTanh) return x * activate_gelu_tanh(x).opening;
  return ACTIVATION_KIND == kRelu && x < 0 ? 0 : x;
}

// A thread finishes one output, for every so many tokens.
constexpr int kTokensApart = THREADS / kOutputs, kOwnTokens = ceil_div(TOKENS, kTokensApart);

struct Results {
  float at[kOwnTokens];

  static int token(int i) { return i * kTokensApart + threadIdx.x / kOutputs; }

  Results(const Params& p, const Layer& layer, const Job& job, int output, int line) {
    const float bias = HAS_BIAS && layer.bias && job.part == 0 ? float(layer.bias[output]) : 0;
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      at[i] = bias;
#pragma unroll
      for (int side = 0; side < kSideWarps; ++side) at[i] += shared().sums[side][token(i)][line];
    }
    if (!HAS_ADAPTER || job.part) return;
#pragma unroll 8
    for (int r = 0; r < layer.rank; ++r) {
      const float b = layer.b[int64_t(output) * layer.rank + r];
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i)
        at[i] += b * layer.reduced[min(token(i), p.rows.tokens - 1) * layer.rank + r];
    }
  }
};

// Adds up the warps' sums and stores the job's results.
inline void finish(const Params& p, const Job& job) {
  const Layer& layer = p.layers[job.layer];
  const unsigned row = threadIdx.x % kOutputs, line = IS_GATED ? row / 8 * 16 + row % 8 : row;
  const int output = job.first_output + row;
  if (Results::token(0) >= p.rows.tokens || output >= layer.outputs) return;
  Results y(p, layer, job, output, line);
  const float scale = CHOICES && !SUMS_CHOICES ? p.shares[job.row] : p.scale;
#pragma unroll
  for (float& x : y.at) x = activate(x) * scale;
  if constexpr (IS_GATED) {
    const Results up(p, p.layers[LAYERS - 1], job, output, line + 8);
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) y.at[i] *= up.at[i];
  }
#pragma unroll
  for (int i = 0; i < kOwnTokens; ++i) {
    const int to = (job.part * p.rows.tokens + job.row + y.token(i)) * layer.outputs + output;
    if (y.token(i) >= p.rows.tokens) break;
    if (PARTS > 1)
      static_cast<float*>(layer.y)[to] = y.at[i];
    else
      static_cast<T*>(layer.y)[to] = HAS_CAP ? p.cap * tanhf(y.at[i]) : y.at[i];
  }
}

__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    decode_project(const __grid_constant__ Params p) {
  // Once it has started, the kernel after this one can read the choices too.
  if (CHOICES && !SUMS_CHOICES) rl_wait_for_previous_kernel();
  rl_release_next_kernel();
  WeightLoader ahead;
#pragma unroll 1
  for (int i = 0; i < STAGES; ++i, ahead.advance()) ahead.load(p), cp_async_commit_group();

  if constexpr (IS_RESIDENT) {
    Row<THREADS / (IS_RESIDENT ? TOKENS : 1)> row(p.rows);
    rl_wait_for_previous_kernel();
    make_tokens(p, row);
  } else {
    Cursor first;
    rl_wait_for_previous_kernel();
#pragma unroll 1
    for (int i = 0; i < STAGES; ++i, first.advance())
      load_tokens(p, first), cp_async_commit_group();
  }

  // A job is finished in the first step of the next, after that has issued its loads.
  float sums[kTokenTiles][4] = {};
#pragma unroll 1
  for (Cursor at;; at.advance()) {
    const bool is_later_job = at.job != blockIdx.x;
    cp_async_wait_group<STAGES - 2>();
    __syncthreads();
    if (is_later_job || at.step) {
      ahead.load(p), load_tokens(p, ahead);
      cp_async_commit_group(), ahead.advance();
    }
    if (is_later_job && at.step == 0) finish(p, Job(p, at.job - gridDim.x));
    if (at.job >= p.jobs) return;
    multiply(at, sums);
    if (kSteps == 1) __syncthreads();
    if (at.step + 1 == kSteps) hand_over(sums);
  }
}
