// A warp picks one token's experts: the CHOICES largest of its logits, with their shares of the
// softmax over them all or, if IS_RENORMALIZED, over the chosen.
#include "operands.cuh"

struct Params {
  const T* logits;
  int64_t* ids;
  float* shares;
};

// It rises with the logit, NaN last, and falls with the expert's number.
inline uint32_t key_of(T logit, int expert) {
  const uint32_t order =
      logit != logit ? 0xffff : logit.bits ^ (logit.bits >> 15 ? 0xffff : 0x8000);
  return order << 16 | (0xffff - expert);
}

inline float logit_of(uint32_t key) {
  T logit;
  logit.bits = key >> 16 ^ (key >> 31 ? 0x8000 : 0xffff);
  return logit;
}

__global__ void __launch_bounds__(32) decode_route(const __grid_constant__ Params p) {
  rl_release_next_kernel();
  rl_wait_for_previous_kernel();
  constexpr int kOwn = ceil_div(EXPERTS, 32);
  const int lane = threadIdx.x;
  uint32_t keys[kOwn], chosen = 0, below = ~0u;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int expert = 32 * i + lane;
    keys[i] = expert < EXPERTS ? key_of(p.logits[blockIdx.x * EXPERTS + expert], expert) : 0;
  }
#pragma unroll
  for (int choice = 0; choice < CHOICES; ++choice) {
    uint32_t best = 0;
#pragma unroll
    for (const uint32_t key : keys) best = max(best, key <= below ? key : 0);
    best = __reduce_max_sync(~0u, best), below = best - 1;
    if (lane == choice) chosen = best;
  }

  const float top = logit_of(__shfl_sync(~0u, chosen, 0));
  const auto odds = [&](uint32_t key) { return key ? __expf(logit_of(key) - top) : 0; };
  float total = IS_RENORMALIZED ? odds(chosen) : 0;
#pragma unroll
  for (const uint32_t key : keys) total += IS_RENORMALIZED ? 0 : odds(key);
  total = warp_sum(total);
  if (lane >= CHOICES) return;
  p.ids[blockIdx.x * CHOICES + lane] = 0xffff - (chosen & 0xffff);
  p.shares[blockIdx.x * CHOICES + lane] = odds(chosen) / total;
}
