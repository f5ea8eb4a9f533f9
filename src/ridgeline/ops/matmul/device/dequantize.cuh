// Each byte holds two indices into a table, the first in its high half. 2^`shift` values share a
// scale. With NESTED, that is an index into a second table, times the scale of 256 such, plus an
// offset.
#include "ridgeline/ptx/elements.cuh"
#include "unroll.cuh"

struct Params {
  const uint32_t* codes;
  const float* table;
  const S* scales;
  const float *scale_table, *scale_scales, *offset;
  uint4* out;
  int64_t vectors, shift;
};

__global__ void __launch_bounds__(256) dequantize(const Params params) {
  __shared__ float table[16], scale_table[256];
  rl_wait_for_previous_kernel();
  rl_release_next_kernel();
  const int64_t first = int64_t(blockIdx.x) * 256 * VECTORS + threadIdx.x;
  uint32_t codes[VECTORS];
  S scales[VECTORS];
  float outer[VECTORS];
  UNROLL for (int i = 0; i < VECTORS; ++i) {
    const int64_t at = min(first + 256 * i, params.vectors - 1), block = at >> (params.shift - 3);
    codes[i] = params.codes[at], scales[i] = params.scales[block];
    if constexpr (NESTED) outer[i] = params.scale_scales[block / 256];
  }
  const float offset = NESTED ? *params.offset : 0;
  if (threadIdx.x < 16) table[threadIdx.x] = params.table[threadIdx.x];
  if constexpr (NESTED) scale_table[threadIdx.x] = params.scale_table[threadIdx.x];
  __syncthreads();

  UNROLL for (int i = 0; i < VECTORS; ++i) {
    const float scale = NESTED ? scale_table[int(scales[i])] * outer[i] + offset : scales[i];
    float values[8];
    UNROLL for (int j = 0; j < 8; ++j) values[j] = table[codes[i] >> 4 * (j ^ 1) & 15] * scale;
    if (first + 256 * i >= params.vectors) return;
#if IS_WIDE
    float4* out = reinterpret_cast<float4*>(params.out) + 2 * (first + 256 * i);
    out[0] = {values[0], values[1], values[2], values[3]};
    out[1] = {values[4], values[5], values[6], values[7]};
#else
    params.out[first + 256 * i] = {
        ptx::pack<T>(values[0], values[1]), ptx::pack<T>(values[2], values[3]),
        ptx::pack<T>(values[4], values[5]), ptx::pack<T>(values[6], values[7])};
#endif
  }
}
