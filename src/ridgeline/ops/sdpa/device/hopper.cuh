// What Hopper's main loops share. A block stays on its SM and takes one job after another. Three
// warps of its first warpgroup load by TMA, and each other warpgroup multiplies 64 rows by wgmma.
#pragma once
#include "fragments.cuh"
#include "ridgeline/ptx/pipeline.cuh"
#include "ridgeline/ptx/ragged.cuh"
#include "ridgeline/ptx/wgmma.cuh"

struct Maps {
  ptx::TensorMap q, k, v;
#if BACKWARD
  ptx::TensorMap dout;
#endif
#if BACKWARD && !OF_KEYS
  ptx::TensorMap out;
#endif
};

namespace sdpa {

constexpr int kConsumers = THREADS / 128 - 1, kConsumerWarps = 4 * kConsumers;

// Makes ptxas keep a value in a register. It would read the lane's number again on each step, and
// that waits behind the wgmmas' own reads.
inline int kept(int value) { return __shfl_sync(~0u, value, lane()); }

// Only the barriers: each ring's own would leave a gap before the next one's aligned tiles.
struct Nothing {};
template <int depth> using Ring = Pipeline<Nothing, depth>;

template <int depth> class Writer {
  Ring<depth>& ring_;
  typename Ring<depth>::State next_;

 public:
  struct Stage {
    unsigned number;
    Mbarrier& full;
  };

  explicit Writer(Ring<depth>& ring) : ring_(ring) {}

  Stage acquire() {
    const Stage stage{next_.stage, ring_.producer_acquire(next_)};
    next_.advance();
    return stage;
  }

  Stage acquire(int bytes) {
    const Stage stage = acquire();
    stage.full.arrive_expect_tx(bytes);
    return stage;
  }
};

// It may hold several stages, and releases the oldest. Unless `each_arrives`, a warp arrives as
// one.
template <int depth, bool each_arrives = false> class Reader {
  Ring<depth>& ring_;
  typename Ring<depth>::State next_, oldest_;

 public:
  explicit Reader(Ring<depth>& ring) : ring_(ring) {}

  unsigned wait() {
    const unsigned stage = next_.stage;
    ring_.consumer_wait(next_);
    next_.advance();
    return stage;
  }

  unsigned oldest() const { return oldest_.stage; }

  void release() {
    if (!each_arrives) __syncwarp();
    if (each_arrives || elect_sync()) ring_.consumer_release(oldest_.stage);
    oldest_.advance();
  }
};

// One loader works out the block's jobs, and all others read them here. The last does not exist.
struct Jobs {
  static constexpr int kDepth = 4;
  Ring<kDepth> ring;
  Job jobs[kDepth];

  void init(int loading_threads) { ring.init(1, 128 * kConsumers + loading_threads); }

  // It takes a job only once it has started the last one's loads, so that long ones spread evenly.
  template <class JobOf, class Load> void deal(const Params& p, JobOf job_of, Load load) {
    Writer<kDepth> writer(ring);
    for (int number = blockIdx.x;;) {
      const bool is_done = number >= p.jobs;
      if (const Job job = is_done ? Job::none() : job_of(number); job.exists() || is_done) {
        const auto stage = writer.acquire();
        jobs[stage.number] = job;
        stage.full.arrive();
        if (is_done) return;
        load(jobs[stage.number]);
      }
      number = gridDim.x + (p.counter ? atomicAdd(p.counter, 1) : number);
    }
  }

  template <bool is_alone, class Work> void for_each(Work work) {
    for (Reader<kDepth, true> reader(ring);; reader.release()) {
      const Job& job = jobs[reader.wait()];
      if ((is_alone ? job.steps : uniform(job.steps)) < 0) return;
      work(job);
    }
  }
};

// So many tokens of an array's head, and of those after it in the map's box.
class Source : RaggedView {
 public:
  Source(const TensorMap& map, const Heads<T>& array, int item, int token, int head, int tokens)
      : RaggedView(map, sizeof(T) * array.offset(item, token, head), sizeof(T) * array.token_stride,
                   tokens) {}

  template <class Tile> void load(Tile& tile, int token, int head, Mbarrier& full) const {
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab)
      RaggedView::load(64 * slab, token, head, tile.address(0, 8 * slab), full);
  }

  void prefetch(int width, int token, int head) const {
    for (int first = 0; first < width; first += 64) RaggedView::prefetch(first, token, head);
  }
};

// The warpgroups pass through a part of their loop one at a time. That keeps them out of step, so
// that one's exponentials hide behind another's products.
class Turns {
  const int consumer_;

 public:
  explicit Turns(int consumer) : consumer_(consumer) {
    if (consumer == kConsumers - 1) pass();
  }
  void wait() const {
    if (TURNS) named_barrier_sync(1 + consumer_, 256);
  }
  void pass() const {
    if (TURNS) named_barrier_arrive(consumer_ == kConsumers - 1 ? 1 : 2 + consumer_, 256);
  }
};

// Starts the product of the rows of `left`, from `row` on, with those of `right`.
template <int rows, int width>
void start_logits(Logits& logits, const Tile<rows, width>& left, int row,
                  const Tile<COLUMNS, width>& right) {
  const SharedOperand<T, rows> a(shared_address(&left) + 128 * row);
  const SharedOperand<T, COLUMNS> b(shared_address(&right));
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < width; k += 16) wgmma(logits, a.at(0, k), b.at(0, k), k > 0);
  wgmma_commit_group();
}

// Starts adding the rows of `right`, weighted by `words`, to the sums.
template <int width>
void start_sums(Sums<width>& sums, Words& words, const Tile<COLUMNS, width>& right) {
  const SharedOperand<T, COLUMNS, true> b(shared_address(&right));
  fence_operand(sums), fence_operand(words);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < COLUMNS; k += 16) wgmma<T>(sums, words[k / 16], b.at(0, k), true);
  wgmma_commit_group();
}

// Waits for all but the latest `pending` products, and hands their registers back to the compiler.
template <int pending, class... Registers> void finish(Registers&... registers) {
  wgmma_wait_group<pending>();
  (fence_operand(registers), ...);
}

// `load` gets the warp's number, and `consume` the warpgroup's and the warp's within that.
template <class Load, class Consume> void specialize(Load load, Consume consume) {
  constexpr int kOfConsumers =
      (65536 / THREADS / 8 * 8 * (kConsumers + 1) - LOADER_REGISTERS) / kConsumers;
  const int warp = warp_index();
  if (warp < 4) {
    if constexpr (kConsumers > 1) setmaxnreg_dec<LOADER_REGISTERS>();
    load(warp);
  } else {
    if constexpr (kConsumers > 1) setmaxnreg_inc<kOfConsumers>();
    consume(warp / 4 - 1, warp % 4);
  }
}

}  // namespace sdpa
