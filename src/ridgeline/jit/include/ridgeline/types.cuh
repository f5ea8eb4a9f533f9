// What every CUDA kernel sees: the types of Ridgeline's dtypes, and their conversions.
// It includes nothing, since NVRTC comes with no headers.
#pragma once

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long uint64_t;

// Compound assignment for a type that computes in float.
#define RL_COMPOUND_ASSIGNMENT(type)                                         \
  __device__ type& operator+=(float other) { return *this = *this + other; } \
  __device__ type& operator-=(float other) { return *this = *this - other; } \
  __device__ type& operator*=(float other) { return *this = *this * other; } \
  __device__ type& operator/=(float other) { return *this = *this / other; }

struct rl_float16 {
  uint16_t bits;

  rl_float16() = default;
  __device__ rl_float16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  RL_COMPOUND_ASSIGNMENT(rl_float16)
};

struct rl_bfloat16 {
  uint16_t bits;

  rl_bfloat16() = default;
  __device__ rl_bfloat16(float value) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const { return __uint_as_float(uint32_t(bits) << 16); }
  RL_COMPOUND_ASSIGNMENT(rl_bfloat16)
};

// The same spelling as in C, so that one body can serve both back ends.
#define rl_to_float(value) float(value)
#define rl_from_float(type, value) type(float(value))

// With Cuda(pdl=True) a kernel starts before the previous one has finished. It has to call this
// before it touches global memory.
__device__ __forceinline__ void rl_wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, if that one was launched with pdl=True.
__device__ __forceinline__ void rl_release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
