// What every attention kernel is given. signature.py has the same fields, and what a kernel does
// not use is null.
#pragma once
#include "ridgeline/ptx/elements.cuh"
#include "ridgeline/ptx/math.cuh"
#include "ridgeline/ptx/warp.cuh"

namespace sdpa {
using namespace ptx;

constexpr float kLog2e = 1.44269504f;
constexpr int round_up(int value, int step) { return (value + step - 1) / step * step; }
inline int ceil_div(int value, int step) { return unsigned(value + step - 1) / unsigned(step); }
inline int clamp(int value, int low, int high) { return min(max(value, low), high); }
inline float infinity() { return __uint_as_float(0x7f800000); }
inline float not_a_number() { return __uint_as_float(0x7fffffff); }

// An array of (item, token, head, width).
template <class Element> struct Heads {
  Element* data;
  int64_t item_stride, token_stride, head_stride;

  int64_t offset(int item, int token, int head) const {
    return item * item_stride + token * token_stride + head * head_stride;
  }
  Element* at(int item, int token, int head) const { return data + offset(item, token, head); }
};

// An optional vector, whose dtype costs no kernel of its own.
struct Vector {
  enum : int64_t { kAbsent, kInt32, kInt64, kFloat32, kFloat16, kBfloat16 };
  const void* data;
  int64_t stride, dtype;

  template <class Element> Element as(int i) const {
    return static_cast<const Element*>(data)[i * stride];
  }
  int64_t integer(int i, int64_t otherwise) const {
    return !dtype ? otherwise : dtype == kInt32 ? as<int>(i) : as<int64_t>(i);
  }
  float real(int i) const {
    return dtype == kFloat32   ? as<float>(i)
           : dtype == kFloat16 ? float(as<rl_float16>(i))
                               : float(as<rl_bfloat16>(i));
  }
};

// A query's log-sum-exp in base 2, and the mean of its weights' gradients under the weights. That
// is its result times the result's gradient.
struct alignas(8) Statistics {
  float lse, delta;
};

struct Params {
  int64_t items, tokens, keys, heads, key_heads, group;  // a group of heads shares a key head
  int64_t sequences;                                     // if they are packed
  int64_t before, after;  // the keys that a query sees on either side of its own position
  int64_t parts;          // of the forward's keys, or of a group in the gradient of its keys
  int64_t tiles, jobs, last_jobs;  // see schedule.cuh
  alignas(8) float scale;
  alignas(8) float softcap;
  Vector offsets, key_start, key_end, query_start, sinks;
  Heads<T> q, k, v, out, dout, dq, dk, dv, dk_parts, dv_parts;
  Heads<float> lse, dlse, out_parts, lse_parts;
  Statistics* statistics;
  float *dq_sums, *dsinks;
  int* counter;

  Statistics* statistics_at(int item, int token, int head) const {
    return statistics + (item * heads + head) * tokens + token;
  }

  // A slab is 64 columns. Its pieces of 8 change places by the token's number, as in the shared
  // memory that they were added from.
  float* dq_sums_at(int item, int token, int head, int slab) const {
    return dq_sums + (((item * heads + head) * (WIDTH / 64) + slab) * tokens + token) * 64;
  }
};

// Eight elements: what one load or store moves.
struct alignas(16) Piece {
  T elements[8];
};

// Over the four threads that share a row.
template <class Join> float over_row(float value, Join join) {
  value = join(value, __shfl_xor_sync(~0u, value, 1));
  return join(value, __shfl_xor_sync(~0u, value, 2));
}
inline float sum_over_row(float value) {
  return over_row(value, [](float a, float b) { return a + b; });
}

inline void begin() {
  rl_wait_for_previous_kernel();
  rl_release_next_kernel();
}

}  // namespace sdpa

using sdpa::Params;
