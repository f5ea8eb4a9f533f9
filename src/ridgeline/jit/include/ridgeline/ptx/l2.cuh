// Copies of data that is read only once, and so should not push other data out of L2.
#pragma once
#include "ridgeline/ptx/shared.cuh"

namespace ptx {

inline uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// As in cp_async.cuh: it reads so many bytes, and fills up to 16 with zeros.
inline void cp_async_with(uint64_t policy, uint32_t target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(target),
               "l"(source), "r"(bytes), "l"(policy));
}

}  // namespace ptx
