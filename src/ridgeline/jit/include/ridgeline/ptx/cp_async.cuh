// Copies from global to shared memory that pass through no register. They need sm_80.
#pragma once
#include "ridgeline/ptx/shared.cuh"

namespace ptx {

// Copies 16 bytes, and has L2 fetch the 128 around them.
inline void cp_async(uint32_t target, const void* source) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(target), "l"(source));
}

// Reads so many bytes, and fills up to `size` with zeros. That is 4, 8 or 16.
template <int size = 16> void cp_async(uint32_t target, const void* source, int bytes) {
  if constexpr (size == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
                 "r"(bytes));
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source),
                 "n"(size), "r"(bytes));
}

// Copies 16 bytes, which L1 keeps, or zeros. It takes fewer instructions than a count of bytes.
inline void cp_async_if(bool is_there, uint32_t target, const void* source) {
  asm volatile(
      "{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 16, p; }" ::"r"(
          target),
      "l"(source), "r"(int(is_there)));
}

inline void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest `pending` of this thread's groups.
template <int pending> void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

inline void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace ptx
