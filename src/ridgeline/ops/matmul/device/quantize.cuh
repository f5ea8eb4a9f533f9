// Casts a tile of 128 x 128 to float8 in one pass: as it lies, transposed, or both. A thread holds
// 8 x 8 values in the 16-bit type H. See quantize.py for the modes and the scales.
#include "ridgeline/ptx/cp_async.cuh"
#include "ridgeline/ptx/elements.cuh"
#include "ridgeline/ptx/math.cuh"

#define INLINE inline
using real = float;
inline float exponential(float x) { return ptx::ex2(x * 1.44269504f); }
inline float reciprocal(float x) { return __fdividef(1, x); }
inline float absolute(float x) { return fabsf(x); }
inline float where(bool condition, float yes, float no) { return condition ? yes : no; }
#include "../../../fusion/activations.h"
#include "unroll.cuh"

enum { kActivations, kGradients, kWeights, kGated, kGatedGradients };
template <class Source> struct Held {
  using Type = rl_bfloat16;
};
template <> struct Held<rl_float16> {
  using Type = rl_float16;
};
using H = Held<S>::Type;

struct Cast {
  uint2* values;
  float* scales;
};

struct Params {
  const S* sources[3];
  const float* input_scales;
  Cast lying, turned, product;
  int64_t rows, across, ends[2], input_across;  // all but the first count tiles
};

inline float half_of(uint32_t word, int half) {
  if constexpr (ptx::same<H, rl_bfloat16>)
    return __uint_as_float(half ? word & 0xffff0000 : word << 16);
  H value;
  value.bits = half ? word >> 16 : word;
  return value;
}

struct Patch {
  uint32_t words[8][4];

  float at(int row, int column) const { return half_of(words[row][column / 2], column % 2); }

  void set(int row, uint4 four) {
    words[row][0] = four.x, words[row][1] = four.y, words[row][2] = four.z, words[row][3] = four.w;
  }
};

// The registers have no room for more patches. So the gated product's gradient waits here, and
// later the product and the up projection's gradient.
struct Shared {
  uint2 columns[128][16];
  float of_warps[8];
  uint4 waiting[MODE == kGatedGradients ? 16 : 1][256];
};

static_assert(sizeof(Shared) == SHARED_BYTES);

inline Shared& shared() {
  extern __shared__ __align__(16) char memory[];
  return *reinterpret_cast<Shared*>(memory);
}

inline int down_in_tile() { return threadIdx.x / 16; }
inline int along_in_tile() { return threadIdx.x % 16; }

// Rows past the last are zeros.
inline Patch load(const S* source, int64_t rows, int across, int down, int along) {
  Patch patch;
  const int64_t first = 128 * int64_t(down) + 8 * down_in_tile();
  source += (first * across + along) * 128 + 8 * along_in_tile();
  UNROLL for (int i = 0; i < 8; ++i, source += 128 * across) {
    uint4 words = {};
    if constexpr (sizeof(S) == 2) {
      if (first + i < rows) words = *reinterpret_cast<const uint4*>(source);
    } else {
      float4 a = {}, b = {};
      const float4* both = reinterpret_cast<const float4*>(source);
      if (first + i < rows) a = both[0], b = both[1];
      words = {ptx::pack<H>(a.x, a.y), ptx::pack<H>(a.z, a.w), ptx::pack<H>(b.x, b.y),
               ptx::pack<H>(b.z, b.w)};
    }
    patch.set(i, words);
  }
  return patch;
}

// Like `load`, into `waiting`.
inline void send_for(const S* source, int64_t rows, int across, int down, int along) {
  const int64_t first = 128 * int64_t(down) + 8 * down_in_tile();
  UNROLL for (int i = 0; i < 8; ++i) {
    const S* row = source + (min(first + i, rows - 1) * across + along) * 128;
    ptx::cp_async<16>(ptx::shared_address(&shared().waiting[i][threadIdx.x]),
                      row + 8 * along_in_tile(), first + i < rows ? 16 : 0);
  }
  ptx::cp_async_commit_group();
}

// The smallest power of two that brings `largest` into the type's range. The cast saturates, so an
// infinity lives on in the scale. A NaN, which no maximum sees, stays one in the cast.
template <bool is_e5m2> struct Scale {
  static constexpr uint32_t kTop = is_e5m2 ? 15 : 8;  // the largest value is 1.75 * 2^kTop
  float value, inverse;

  explicit Scale(float largest) {
    const uint32_t bits = __float_as_uint(largest);
    const uint32_t exponent = max((bits + 0x1fffff) >> 23, kTop + 1) - kTop;
    value = bits == 0x7f800000 ? largest : __uint_as_float(exponent << 23);
    inverse = __uint_as_float((254 - exponent) << 23);
  }

  template <class At> uint2 cast(At at) const {
    uint16_t pairs[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      const float low = at(2 * i) * inverse, high = at(2 * i + 1) * inverse;
      if constexpr (is_e5m2)
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(high), "f"(low));
      else
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(high), "f"(low));
    }
    return {pairs[0] | uint32_t(pairs[1]) << 16, pairs[2] | uint32_t(pairs[3]) << 16};
  }
};

// A bit for each of the thread's rows, which is clear if that token's input was all zeros.
inline uint32_t rows_that_count(const Params& params, int64_t first) {
  uint32_t bits = 0;
  for (int along = along_in_tile(); along < params.input_across; along += 16) {
    const float* scales = params.input_scales + along * params.rows;
    UNROLL for (int i = 0; i < 8; ++i) bits |=
        uint32_t(scales[min(first + i, params.rows - 1)] > 0x1p-126f) << i;
  }
  UNROLL for (int bit = 1; bit < 16; bit *= 2) bits |= __shfl_xor_sync(~0u, bits, bit);
  return bits;
}

// As the tile (`down`, `along`) of a matrix that has `across` in a row.
template <bool lies, bool turns>
void store(const Params& params, Patch& patch, int across, int down, int along) {
  constexpr bool kScalesRows = lies && MODE != kWeights,
                 kIsProduct = MODE == kGatedGradients && !lies;
  const Cast lying = params.lying, turned = kIsProduct ? params.product : params.turned;
  auto& [columns, of_warps, _] = shared();
  const int y = down_in_tile(), x = along_in_tile();
  const int64_t first = 128 * int64_t(down) + 8 * y, tiles_down = (params.rows + 127) / 128;
  const auto store_row = [&](int i, const auto& scale) {
    const uint2 bytes = scale.cast([&](int j) { return patch.at(i, j); });
    if (first + i < params.rows) lying.values[((first + i) * across + along) * 16 + x] = bytes;
  };

  const uint32_t counted = MODE == kGradients && turns ? rows_that_count(params, first) : ~0u;
  float largest = 0, own_scale = 0;
  UNROLL for (int i = 0; i < 8; ++i) {
    float of_row = 0;
    UNROLL for (int j = 0; j < 8; ++j) of_row = fmaxf(of_row, fabsf(patch.at(i, j)));
    if constexpr (kScalesRows) {
      UNROLL for (int bit = 1; bit < 16; bit *= 2) of_row =
          fmaxf(of_row, __shfl_xor_sync(~0u, of_row, bit));
      const Scale<false> scale(of_row);
      store_row(i, scale);
      if (x == i) own_scale = scale.value;
    }
    if (counted >> i & 1)
      largest = fmaxf(largest, of_row);
    else
      patch.set(i, {});
  }
  if (kScalesRows && x < 8 && first + x < params.rows)
    lying.scales[along * params.rows + first + x] = own_scale;
  if constexpr (kScalesRows && !turns) return;

  UNROLL for (int bit = kScalesRows ? 16 : 1; bit < 32; bit *= 2) largest =
      fmaxf(largest, __shfl_xor_sync(~0u, largest, bit));
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = largest;
  __syncthreads();
  UNROLL for (int warp = 0; warp < 8; ++warp) largest = fmaxf(largest, of_warps[warp]);
  const Scale<MODE == kGradients || (MODE == kGatedGradients && !kIsProduct)> scale(largest);
  if constexpr (lies && !kScalesRows) {
    UNROLL for (int i = 0; i < 8; ++i) store_row(i, scale);
    if (threadIdx.x == 0) lying.scales[along * tiles_down + down] = scale.value;
  }
  if constexpr (turns) {
    if (threadIdx.x == 0) turned.scales[along * tiles_down + down] = scale.value;
    UNROLL for (int j = 0; j < 8; ++j) columns[8 * x + j][x ^ y] =
        scale.cast([&](int i) { return patch.at(i, j); });
    __syncthreads();
    uint2* out = turned.values + ((128 * int64_t(along) + 8 * y) * tiles_down + down) * 16 + x;
    UNROLL for (int j = 0; j < 8; ++j) out[16 * j * tiles_down] = columns[8 * y + j][x ^ y];
  }
}

__global__ void __launch_bounds__(256, MODE == kGatedGradients ? 2 : 3)
    quantize(const Params params) {
  const int across = params.across, down = blockIdx.x / across, along = blockIdx.x % across;
  rl_wait_for_previous_kernel();
  rl_release_next_kernel();
  if constexpr (MODE < kGated) {
    const int at = MODE == kWeights ? down : along;
    const int part = (at >= params.ends[0]) + (at >= params.ends[1]);
    const int start = part == 0 ? 0 : part == 1 ? params.ends[0] : params.ends[1];
    const int end = part == 0 ? params.ends[0] : part == 1 ? params.ends[1] : across;
    const S* source = part == 0   ? params.sources[0]
                      : part == 1 ? params.sources[1]
                                  : params.sources[2];
    Patch patch = MODE == kWeights ? load(source, params.rows, across, down - start, along)
                                   : load(source, params.rows, end - start, down, along - start);
    store<LIES, TURNS>(params, patch, across, down, along);
  } else {
    if constexpr (MODE == kGatedGradients)
      send_for(params.sources[1], params.rows, across, down, along);
    Patch gate = load(params.sources[0], params.rows, 2 * across, down, along);
    Patch up = load(params.sources[0], params.rows, 2 * across, down, across + along);
    if constexpr (MODE == kGatedGradients) ptx::cp_async_wait_group<0>();
    UNROLL for (int i = 0; i < 8; ++i) {
      uint32_t dys[4] = {}, products[4], dups[4];
      if constexpr (MODE == kGatedGradients) {
        const uint4 four = shared().waiting[i][threadIdx.x];
        dys[0] = four.x, dys[1] = four.y, dys[2] = four.z, dys[3] = four.w;
      }
      UNROLL for (int word = 0; word < 4; ++word) {
        float product[2], dgate[2], dup[2];
        UNROLL for (int half = 0; half < 2; ++half) {
          const float x = gate.at(i, 2 * word + half), factor = up.at(i, 2 * word + half);
          const activated found = activate(x);
          const float opened = x * found.opening, dy = half_of(dys[word], half);
          product[half] = opened * factor;
          dgate[half] = dy * factor * found.derivative, dup[half] = dy * opened;
        }
        products[word] = ptx::pack<H>(product[0], product[1]);
        if constexpr (MODE == kGatedGradients) {
          gate.words[i][word] = ptx::pack<H>(dgate[0], dgate[1]);
          dups[word] = ptx::pack<H>(dup[0], dup[1]);
        }
      }
      const uint4 four = {products[0], products[1], products[2], products[3]};
      if constexpr (MODE == kGated)
        gate.set(i, four);
      else
        shared().waiting[8 + i][threadIdx.x] = {dups[0], dups[1], dups[2], dups[3]};
      if constexpr (TURNS) shared().waiting[i][threadIdx.x] = four;
    }
    if constexpr (MODE == kGated) {
      store<true, false>(params, gate, across, down, along);
    } else {
      store<true, TURNS>(params, gate, 2 * across, down, along);
      __syncwarp();  // or the compiler would pass the values on in registers
      UNROLL for (int i = 0; i < 8; ++i) up.set(i, shared().waiting[8 + i][threadIdx.x]);
      store<true, TURNS>(params, up, 2 * across, down, across + along);
      if constexpr (TURNS) {
        UNROLL for (int i = 0; i < 8; ++i) gate.set(i, shared().waiting[i][threadIdx.x]);
        store<false, true>(params, gate, across, down, along);
      }
    }
  }
}
