// Sums over the threads that share a row: warp, then block, then cluster.
// The order is fixed, so results repeat bit for bit, and every thread gets the same total.
#pragma once
#include "ridgeline/types.cuh"

namespace rows {

template <int lanes> float sum_over_lanes(float value) {
#pragma unroll
  for (int step = lanes / 2; step > 0; step /= 2)
    value += __shfl_xor_sync(0xffffffffu, value, step);
  return value;
}

inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

#if CLUSTER > 1
// Counts the bytes that the cluster's blocks send to this one.
struct Mailbox {
  uint64_t barrier;

  void init() {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(this)) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  void expect(uint32_t bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // Writes `*place` in the block of rank `peer`, and counts it in that block's mailbox.
  void send(int peer, float* place, float value) {
    asm volatile(
        "{ .reg .b32 place, barrier;\n"
        "  mapa.shared::cluster.u32 place, %0, %2;\n"
        "  mapa.shared::cluster.u32 barrier, %1, %2;\n"
        "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [place], %3, [barrier]; "
        "}" ::"r"(shared_address(place)),
        "r"(shared_address(this)), "r"(peer), "f"(value)
        : "memory");
  }

  void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "  again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "  @!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};
#endif

// Sums `count` values at a time. Every thread of the block has to construct it and call it alike.
template <int count> class RowSum {
  static constexpr int kWarps = THREADS > 32 ? THREADS / 32 : 1;
  static constexpr int kPartials = kWarps * CLUSTER;

  // Rounds alternate between two sets, so that one barrier a round is enough: no warp can start
  // round r + 2 before every warp has read round r and contributed to r + 1.
  struct Shared {
    float partials[2][count][ROWS][kPartials];
#if CLUSTER > 1
    Mailbox mailbox[2];
#endif
  };

  static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  uint32_t round = 0;

 public:
  RowSum() {
#if CLUSTER > 1
    if (threadIdx.x < 2) shared().mailbox[threadIdx.x].init();
    // The matching wait comes just before the first send, behind the row's loads.
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }

  void operator()(float (&values)[count]) {
#pragma unroll
    for (int i = 0; i < count; ++i)
      values[i] = sum_over_lanes<(THREADS < 32 ? THREADS : 32)>(values[i]);
    if constexpr (kPartials > 1) exchange(values);
  }

 private:
  void exchange(float (&values)[count]) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x % THREADS / 32;
    const int row = threadIdx.x / THREADS;
    auto& partials = shared().partials[round % 2];
#if CLUSTER > 1
    Mailbox& mailbox = shared().mailbox[round % 2];
    if (round == 0) asm volatile("barrier.cluster.wait;" ::: "memory");
    if (threadIdx.x == 0) mailbox.expect(sizeof partials);
#pragma unroll
    for (int i = 0; i < count; ++i)
      if (lane < CLUSTER)
        mailbox.send(lane, &partials[i][row][blockIdx.x % CLUSTER * kWarps + warp], values[i]);
    mailbox.wait(round / 2 % 2);
#else
#pragma unroll
    for (int i = 0; i < count; ++i)
      if (lane == 0) partials[i][row][warp] = values[i];
    __syncthreads();
#endif
    constexpr int kLanes = kPartials < 32 ? kPartials : 32;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      float sum = 0;
#pragma unroll
      for (int first = 0; first < kPartials; first += kLanes)
        sum += partials[i][row][first + lane % kLanes];
      values[i] = sum_over_lanes<kLanes>(sum);
    }
    ++round;
  }
};

}  // namespace rows
