// Atomic additions to global memory that give nothing back, and so need no wait.
#pragma once

namespace ptx {

// Adds to two floats that start on 8 bytes.
inline void red_add(float* target, float first, float second) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(target)),
               "f"(first), "f"(second)
               : "memory");
#else
  atomicAdd(target, first), atomicAdd(target + 1, second);
#endif
}

}  // namespace ptx
