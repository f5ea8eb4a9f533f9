// A tile of keys' share of the queries' gradient: a fifth product, which saves making the logits
// and their gradients a second time. The shares are added in whatever order they come.
//
// It takes both warpgroups' gradients of the logits, and each makes 64 x 64 of the result. It runs
// a step late, so that neither has to wait for the other.
#pragma once
#include "hopper.cuh"
#include "ridgeline/ptx/mma.cuh"

namespace sdpa {

class QueryShares {
 public:
  static_assert(ROWS == 128 && WIDTH * COLUMNS == 2 * 64 * 64);
  struct Tiles {
    Tile<ROWS, COLUMNS> dlogits[2];
    float staged[kConsumerWarps][16 * 64];
  };

 private:
  Tiles& tiles_;
  Ring<2>& ring_;
  Writer<2> writer_;
  Reader<2> reader_;
  const int consumer_, warp_, own_line_;
  // Of the job: the warp's sums in global memory for column 0, the columns that those leave, and
  // the thread's place in a staged row.
  float* target_;
  int end_, own_place_;
  unsigned given_;     // the stage for this step's gradients
  int column_, head_;  // of the step whose product is still to come, if the first is not negative

  int first_query() const { return COLUMNS > 64 ? 64 * consumer_ : 0; }
  int slab() const { return WIDTH > 64 ? consumer_ : 0; }
  float* staged() const { return tiles_.staged[4 * consumer_ + warp_]; }

  template <int pending> void stage(Sums<64>& sums) {
    finish<pending>(sums);
    tma_store_wait_group_read<0>();
    __syncwarp();
    if (column_ >= 0) reader_.release();
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      float* place = staged() + (own_place_ ^ i / 4 % 4 * 8) + i / 16 * 32 + half_of(i) * 8 * 64;
      *reinterpret_cast<float2*>(place) = {sums[i], sums[i + 1]};
    }
  }

  void add_staged(const Params& p) {
    const int rows = min(end_ - column_, 16);
    float* target = target_ + (head_ * (WIDTH / 64) * p.tokens + column_) * 64;
    if (rows > 0 && elect_sync())
      cp_reduce_async_bulk(target, shared_address(staged()), 256 * rows);
    tma_store_commit_group();
  }

 public:
  QueryShares(Tiles& tiles, Ring<2>& ring, int consumer, int warp)
      : tiles_(tiles),
        ring_(ring),
        writer_(ring),
        reader_(ring),
        consumer_(consumer),
        warp_(warp),
        own_line_(kept(swizzled(64 * consumer + 16 * warp + lane() % 16, lane() / 16))) {}

  void begin_job(const Params& p, const Job& job) {
    const int first = first_query() + 16 * warp_, token = uniform(job.first_query) + first;
    target_ = p.dq_sums_at(uniform(job.item), token, uniform(job.head(p)), slab());
    end_ = uniform(job.band.columns) - first, column_ = -1;
    own_place_ = kept(lane() / 4 * 64 + (token + job.column + lane() / 4) % 4 * 8 + lane() % 4 * 2);
  }

  // A branch would serialize the wgmmas, so a job's first step multiplies the keys for nothing.
  void start(Sums<64>& sums, const Tile<ROWS, WIDTH>& k) {
    using Operand = SharedOperand<T, ROWS, true>;
    const uint32_t keys = k.address(0, 8 * slab());
    const uint32_t dlogits =
        column_ < 0 ? keys : tiles_.dlogits[reader_.wait()].address(0, first_query() / 8);
    const Operand a(dlogits), b(keys);
    wgmma_fence();
#pragma unroll
    for (int key = 0; key < ROWS; key += 16) wgmma(sums, a.at(0, key), b.at(0, key), key > 0);
    wgmma_commit_group();
  }

  void make_room() { given_ = writer_.acquire().number; }

  void give(const Words& dlogits, int slab) {
    const uint32_t tile = tiles_.dlogits[given_].address(0, 8 * slab);
#pragma unroll
    for (int i = 0; i < 4; ++i) stmatrix(tile + (own_line_ ^ 32 * i), dlogits[4 * slab + i]);
  }

  // While a later product runs, it hands on this step's gradients and the last step's share.
  void end_step(const Params& p, Sums<64>& sums, int column, int head) {
    stage<1>(sums);
    fence_proxy_async();
    __syncwarp();
    if (elect_sync()) ring_.full[given_].arrive();
    if (column_ >= 0) add_staged(p);
    column_ = column, head_ = head;
  }

  void end_job(const Params& p, const Tile<ROWS, WIDTH>& k) {
    Sums<64> sums;
    start(sums, k);
    stage<0>(sums);
    fence_proxy_async();
    __syncwarp();
    add_staged(p);
  }
};

}  // namespace sdpa
