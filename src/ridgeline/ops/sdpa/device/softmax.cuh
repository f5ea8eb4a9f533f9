// The forward's mathematics: a softmax over tiles of logits as they come.
#pragma once
#include "fragments.cuh"

namespace sdpa {

// The weights are exponentials below a row's maximum so far, and `store` normalizes them.
class Softmax : public QueryRows {
  static constexpr float kLowest = -1e38f;
  float max_[2], total_[2];

  void raise_max(const Logits& logits, float factor, bool starts, Sums<VALUE_WIDTH>& sums) {
    float top[2][2] = {{logits[0], logits[1]}, {logits[2], logits[3]}}, shrink[2];
#pragma unroll
    for (int i = 4; i < kLogits; ++i)
      top[half_of(i)][i % 2] = fmaxf(top[half_of(i)][i % 2], logits[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto larger = [](float a, float b) { return fmaxf(a, b); };
      // Rounded down: beside a huge logit the weights may then overflow, but never all vanish.
      const float found = __fmul_rd(over_row(larger(top[half][0], top[half][1]), larger), factor);
      shrink[half] = ex2(max_[half] - larger(max_[half], found));
      max_[half] = larger(max_[half], found), total_[half] *= shrink[half];
    }
    if (starts || !__any_sync(~0u, shrink[0] != 1 || shrink[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < sizeof sums / sizeof(float); ++i) sums[i] *= shrink[half_of(i)];
  }

 public:
  Softmax() = default;
  Softmax(const Params& p, const Job& job, int first) : QueryRows(job, first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) max_[half] = kLowest, total_[half] = 0;
    if (!p.sinks.dtype) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sink = job.part ? -infinity() : p.sinks.real(query(p, half).head) * kLog2e;
      max_[half] = fmaxf(sink, kLowest), total_[half] = ex2(sink - max_[half]) / 4;
    }
  }

  // Gives the weights of the keys from `column` on. Unless it `starts`, `sums` are those so far.
  //
  // Most steps do not look for a new maximum, since a weight somewhat above 1 is as exact as any.
  // Only if a thread's weights average more than 2 is the step done again.
  __forceinline__ void weigh(const Params& p, Logits& logits, int column, bool starts,
                             Sums<VALUE_WIDTH>& sums, Words& words) {
    const float factor = to_base_2(p);
    for (bool raises = to_logits(p, mask, column, logits) || starts;; raises = true) {
      if (raises) raise_max(logits, factor, starts, sums);
      float own[2] = {};
#pragma unroll
      for (int i = 0; i < kLogits; i += 2) {
        const float first = ex2(fmaf(logits[i], factor, -max_[half_of(i)]));
        const float second = ex2(fmaf(logits[i + 1], factor, -max_[half_of(i)]));
        own[half_of(i)] += first + second, words[i / 8][i / 2 % 4] = pack<T>(first, second);
      }
      if (raises || !__any_sync(~0u, fmaxf(own[0], own[1]) > kLogits)) {
        total_[0] += own[0], total_[1] += own[1];
        return;
      }
    }
  }

  void store(const Params& p, const Sums<VALUE_WIDTH>& sums) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = sum_over_row(total_[half]) + job->poison();
      const float factor = total == 0 ? 0 : __fdividef(1, total);
      const float lse = (max_[half] + __log2f(total)) * (1 / kLog2e);
      const Query at = query(p, half);
      if (SPLITS && p.parts > 1) {
        if (!at.is_real) continue;
        const int head = at.head * int(p.parts) + job->part;
        *p.lse_parts.at(job->item, at.token, head) = lse;
        float* row = p.out_parts.at(job->item, at.token, head) + lane() % 4 * 2;
#pragma unroll
        for (int j = 0; j < VALUE_WIDTH / 8; ++j) {
          const int i = 4 * j + 2 * half;
          *reinterpret_cast<float2*>(row + 8 * j) = {sums[i] * factor, sums[i + 1] * factor};
        }
      } else {
        if (at.is_real && lane() % 4 == 0) *p.lse.at(job->item, at.token, at.head) = lse;
        T* row = at.is_real ? p.out.at(job->item, at.token, at.head) : nullptr;
        store_row<VALUE_WIDTH>(row, sums, half, factor);
      }
    }
  }
};

}  // namespace sdpa
