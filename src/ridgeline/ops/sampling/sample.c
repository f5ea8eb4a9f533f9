// As sample.cuh, on one thread.
#include <string.h>

#include "sample.h"

enum { BINS = 2048 };

typedef struct {
  uint32_t key, missing, weight;
} Cut;

#define EACH_LOGIT(...)                      \
  for (int64_t i = 0; i < job->width; ++i) { \
    const float x = rl_to_float(logits[i]);  \
    const uint32_t key = key_of(x);          \
    __VA_ARGS__;                             \
  }

// For top-k if the factor is 0, and else for top-p.
static Cut cut(const Job* job, const T* logits, const Filter* filter, float factor) {
  uint32_t lowest = filter->key, highest = key_of(filter->top), missing = 0, bins[BINS];
  for (;;) {
    int shift = 0;
    while ((highest - lowest) >> shift >= BINS) ++shift;
    uint64_t total = 0;
    memset(bins, 0, sizeof bins);
    EACH_LOGIT(if (key >= lowest && key <= highest) {
      const uint32_t weight = factor ? rounded(factor * odds_of(filter, x)) : 1;
      bins[(highest - key) >> shift] += weight, total += weight;
    })
    if (!missing) missing = factor ? nucleus_of(total, job->top_p) : (uint32_t)job->top_k;
    uint32_t bin = 0;
    while (bins[bin] < missing) missing -= bins[bin++];
    highest -= bin << shift;
    if (shift == 0) return (Cut){highest, missing, bins[bin]};
    if (highest - lowest >= 1u << shift) lowest = highest - (1u << shift) + 1;
  }
}

static uint64_t kept_weight(const Filter* filter, float x, uint32_t key, uint32_t* ties) {
  const bool is_kept = key == filter->key ? ++*ties > filter->skipped_ties : key > filter->key;
  return is_kept ? weight_of(filter, x) : 0;
}

static int64_t choose(const Job* job, const T* logits, double uniform) {
  uint32_t highest = 0, ties = 0;
  int64_t likeliest = 0;
  EACH_LOGIT(if (key > highest) highest = key, likeliest = i)
  if (job->temperature == 0) return likeliest;
  if (!can_draw(highest, uniform)) return -1;

  Filter filter = unfiltered(job, highest);
  if (job->top_k < job->width) filter.key = cut(job, logits, &filter, 0).key;
  if (job->top_p < 1) {
    uint64_t total = 0;
    EACH_LOGIT(if (key >= filter.key) total += fixed(odds_of(&filter, x)))
    const float factor = share_factor(total);
    const Cut found = cut(job, logits, &filter, factor);
    const uint32_t each = rounded(factor * odds_of(&filter, logit_of(found.key)));
    filter.key = found.key, filter.skipped_ties = (found.weight - found.missing) / each;
  }
  uint64_t total = 0, sum = 0;
  EACH_LOGIT(total += kept_weight(&filter, x, key, &ties))
  const uint64_t target = share_of(total, uniform);
  ties = 0;
  EACH_LOGIT(if ((sum += kept_weight(&filter, x, key, &ties)) > target) return i)
  return likeliest;
}

void sample(Job job) {
  for (int64_t row = 0; row < job.rows; ++row)
    job.tokens[row] = (I)choose(&job, job.logits + row * job.stride, job.uniform[row]);
}
