// The backward's mathematics. It makes the weights again, from each query's log-sum-exp. A logit's
// gradient is then its weight times how far the weight's gradient is from the query's delta.
#pragma once
#include "fragments.cuh"
#include "ridgeline/ptx/cp_async.cuh"
#include "statistics.cuh"

namespace sdpa {

struct Four {
  Statistics of[4];
};

// If it `weighs`, it gives the weights in `words`, and leaves them in `logits` too, times the soft
// cap's derivative. If it `differentiates`, it gives the logits' gradients in `dwords`, but for the
// scale, which is applied to their sums. `of` gives the statistics for four logits from i on.
template <bool weighs, bool differentiates, int from = 0, int to = kLogits, class StatisticsOf>
__forceinline__ void backward(const Params& p, StatisticsOf of, Logits& logits,
                              const Logits& dweights, Words& words, Words& dwords) {
  const float factor = to_base_2(p);
#pragma unroll
  for (int first = from; first < to; first += 4) {
    const Four statistics = of(first);
#pragma unroll
    for (int i = first; i < first + 4; i += 2) {
      float weights[2], gradients[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const auto [lse, delta] = statistics.of[i % 4 + j];
        float& x = logits[i + j];
        if (weighs) weights[j] = ex2(fmaf(x, factor, -lse));
        if (weighs) x = SOFTCAP ? weights[j] * __saturatef(fmaf(-x, x, 1)) : weights[j];
        if (differentiates) gradients[j] = x * (dweights[i + j] - delta);
      }
      if (weighs) words[i / 8][i / 2 % 4] = pack<T>(weights[0], weights[1]);
      if (differentiates) dwords[i / 8][i / 2 % 4] = pack<T>(gradients[0], gradients[1]);
    }
  }
}

// A warp's 16 queries. It leaves their statistics for the gradient of the keys.
class QueryGradient : public QueryRows {
  Statistics statistics_[2];

 public:
  QueryGradient() = default;
  QueryGradient(const Params& p, const Job& job, int first) : QueryRows(job, first) {
    const Query at[] = {query(p, 0), query(p, 1)};
#pragma unroll
    for (int half = 0; half < 2; ++half)
      statistics_[half] = statistics_of(p, job.item, at[half].token, at[half].head);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      if (at[half].is_real)
        *p.statistics_at(job.item, at[half].token, at[half].head) = statistics_[half];
  }

  // Gives the gradients of the logits for the keys from `column` on.
  __forceinline__ void differentiate(const Params& p, Logits& logits, Logits& dweights, int column,
                                     Words& words) const {
    Words unused;
    const Four four{statistics_[0], statistics_[0], statistics_[1], statistics_[1]};
    to_logits(p, mask, column, logits);
    backward<true, true>(p, [&](int) { return four; }, logits, dweights, unused, words);
  }

  void store(const Params& p, const Sums<WIDTH>& sums) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Query at = query(p, half);
      T* row = at.is_real ? p.dq.at(job->item, at.token, at.head) : nullptr;
      store_row<WIDTH>(row, sums, half, p.scale + job->poison());
    }
  }
};

// The statistics of a step's queries, in shared memory. Those past the last query are zeros.
struct alignas(16) ColumnStatistics {
  Statistics columns[COLUMNS];

  // By cp.async, for `threads` of which this is number `thread`.
  template <int threads>
  void load(const Params& p, const Job& job, int column, int head, int thread) {
    const Statistics* source = p.statistics_at(job.item, job.first_query + column, head);
    const int count = job.band.columns - column;
#pragma unroll
    for (int first = 0; first < COLUMNS; first += threads) {
      const int i = first + thread, bytes = i < count ? sizeof(Statistics) : 0;
      if (first + threads > COLUMNS && i >= COLUMNS) continue;
      cp_async<sizeof(Statistics)>(shared_address(columns + i), source + (bytes ? i : 0), bytes);
    }
  }

  // For a thread whose lane % 4 is `place`.
  auto reader(int place) const {
    return [pairs = reinterpret_cast<const float4*>(columns) + place](int i) {
      const float4 pair = pairs[i];
      const Statistics first{pair.x, pair.y}, second{pair.z, pair.w};
      return Four{first, second, first, second};
    };
  }
};

// A warp's 16 keys, from row `first` of the tile. It asks what the `together` rows around them see.
template <int together> struct KeyGradient {
  const Job* job;
  int row;
  Mask<8> mask;

  KeyGradient() = default;
  KeyGradient(const Job& of, int first) : job(&of), row(of.row + first + lane() / 4) {
    const int top = of.row + first / together * together;
    mask = {of.band, top, top + together - 1, row};
  }

  template <int width>
  void store(const Params& p, const Heads<T>& parts, const Sums<width>& sums, float factor) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = row + 8 * half, head = job->key_head * int(p.parts) + job->part;
      const bool is_real = own >= job->stored.begin && own < job->stored.end;
      T* target = is_real ? parts.at(job->item, job->first_key + own, head) : nullptr;
      store_row<width>(target, sums, half, factor + job->poison());
    }
  }
};

// The first query of a step. Going backwards, a head's jobs ask L2 for the same queries at about
// the same time. Those that add to the queries' gradient go forwards, to keep out of each other's
// way.
inline int column_of(int first, int steps, int step) {
  return first + (FUSED ? step : steps - 1 - step) * COLUMNS;
}

}  // namespace sdpa
