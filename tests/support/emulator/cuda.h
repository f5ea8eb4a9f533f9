// What CUDA C++ has built in, for a kernel that is compiled for the CPU.
#pragma once

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes)
#define __CUDA_ARCH__ 900

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(8) int2 {
  int x, y;
};
struct alignas(16) double2 {
  double x, y;
};
struct dim3 {
  unsigned x, y, z;
};
extern dim3 threadIdx, blockIdx, gridDim;
extern char memory[];

namespace emulator {

template <class To, class From> To bits_as(From value) {
  To bits{};
  __builtin_memcpy(&bits, &value, sizeof(From) < sizeof(To) ? sizeof(From) : sizeof(To));
  return bits;
}

// Each operand is a result's address, or an input's bits.
void instruction(const char* text, const unsigned long* operands, int count);

template <class... Operands> void run(const char* text, Operands... operands) {
  const unsigned long all[] = {bits_as<unsigned long>(operands)..., 0};
  instruction(text, all, sizeof...(operands));
}

// Gives every lane's word.
const unsigned* exchange(unsigned word);
bool barrier(int number, int threads, bool waits, bool vote);
extern int block_threads;

}  // namespace emulator

template <class Value> Value __shfl_sync(unsigned, Value value, int lane, int width = 32) {
  lane += threadIdx.x % 32 / width * width;
  const unsigned long own = emulator::bits_as<unsigned long>(value);
  unsigned long other = emulator::exchange(own)[lane];
  if (sizeof value > 4) other |= (unsigned long)emulator::exchange(own >> 32)[lane] << 32;
  return emulator::bits_as<Value>(other);
}
template <class Value> Value __shfl_xor_sync(unsigned lanes, Value value, int bits) {
  return __shfl_sync(lanes, value, (threadIdx.x % 32) ^ bits);
}
inline unsigned __reduce_max_sync(unsigned, unsigned own) {
  const unsigned* words = emulator::exchange(own);
  for (int lane = 0; lane < 32; ++lane) own = words[lane] > own ? words[lane] : own;
  return own;
}
inline bool __any_sync(unsigned, bool vote) {
  const unsigned* votes = emulator::exchange(vote);
  for (int lane = 0; lane < 32; ++lane) vote |= votes[lane];
  return vote;
}
inline void __syncwarp() { emulator::exchange(0); }
inline bool __syncthreads_or(bool vote) {
  return emulator::barrier(0, emulator::block_threads, true, vote);
}
inline void __syncthreads() { __syncthreads_or(false); }

inline unsigned __cvta_generic_to_shared(const void* at) { return (const char*)at - memory; }
inline void* __cvta_shared_to_generic(int address) { return memory + address; }
inline const void* __cvta_generic_to_global(const void* at) { return at; }
template <class Count> Count atomicAdd(Count* at, long value) { return (*at += value) - value; }
inline void __threadfence() {}
template <class Value> Value __ldcg(const Value* at) { return *at; }
template <class Value> void __stcg(Value* at, Value value) { *at = value; }

template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a < b ? b : a; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long)a * b >> 32; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
  unsigned word = 0;
  for (int i = 0; i < 4; ++i)
    word |= (((unsigned long)high << 32 | low) >> 8 * (picks >> 4 * i & 7) & 0xff) << 8 * i;
  return word;
}
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long)high << 32 | low) << min(shift, 32u) >> 32;
}
inline float __uint_as_float(unsigned bits) { return emulator::bits_as<float>(bits); }
inline unsigned __float_as_uint(float x) { return emulator::bits_as<unsigned>(x); }
inline float __int_as_float(int bits) { return emulator::bits_as<float>(bits); }
extern "C" double fabs(double), sqrt(double), exp(double), log(double), tanh(double), erfc(double),
    pow(double, double);
extern "C" float logf(float), truncf(float), fminf(float, float);
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline double normcdf(double x) { return erfc(-x * rsqrt(2)) / 2; }
inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rd(float a, float b) {
  return a * b > double(a) * b ? __builtin_nextafterf(a * b, -__builtin_inff()) : a * b;
}
inline float __saturatef(float x) { return x > 0 ? min(x, 1.f) : 0; }
#define __float2int_rn __builtin_lrintf
#define __double2int_rn __builtin_lrint
#define __trap __builtin_trap
#define memcpy __builtin_memcpy
#define __log2f __builtin_log2f
#define __expf __builtin_expf
#define fabsf __builtin_fabsf
#define tanhf __builtin_tanhf
#define fmaxf __builtin_fmaxf
#define fmaf __builtin_fmaf
