// A warp's 16 rows of a product, as both kinds of tensor core leave them: sum i of a thread is in
// row lane / 4 + 8 * half_of(i), and in column i / 4 * 8 + lane % 4 * 2 + i % 2.
#pragma once
#include "ridgeline/ptx/shared.cuh"
#include "schedule.cuh"

namespace sdpa {

// A thread's sums for a tile of logits, and for a result of so many columns.
constexpr int kLogits = COLUMNS / 2;
template <int width> using Sums = float[round_up(width, 32) / 2];
using Logits = float[kLogits];
using Words = uint32_t[kLogits / 8][4];  // logits in 16 bits, as the next product's left operand

constexpr int half_of(int i) { return i / 2 % 2; }

// Rows of a head in shared memory, as swizzled slabs of 64 columns.
template <int rows, int width> struct alignas(1024) Tile {
  static constexpr int kSlabs = (width + 63) / 64, kSlabBytes = 128 * rows;
  T elements[kSlabs * rows * 64];

  uint32_t address(int row, int piece) const {
    return shared_address(this) + piece / 8 * kSlabBytes + swizzled(row, piece % 8);
  }
};

// Tells the compiler that a whole warp has the same value, so that a branch on it cannot diverge.
inline int uniform(int value) { return __shfl_sync(~0u, value, 0); }
inline Span uniform(Span span) { return {uniform(span.begin), uniform(span.end)}; }

inline void clear(float& sum) { sum = 0; }
template <class Item, int count> void clear(Item (&items)[count]) {
#pragma unroll
  for (int i = 0; i < count; ++i) clear(items[i]);
}

// What the rows from `first` to `last` of a band see. A thread has `row`, and `row + spacing`.
template <int spacing> class Mask {
  const Band* band_;
  int row_;
  Span any_, all_;

  // The bits, from `first` on, for those of a thread's columns that lie before `column`.
  static uint32_t before(int column, int first) {
    const unsigned from_own = clamp(column - lane() % 4 * 2, 0, COLUMNS);
    return __funnelshift_lc(~0u, 0, max(int(from_own / 8 * 2 + min(from_own % 8, 2u)) - first, 0));
  }

 public:
  Mask() = default;
  Mask(const Band& band, int first, int last, int row)
      : band_(&band),
        row_(row),
        any_(uniform(band.seen_by_any(first, last))),
        all_(uniform(band.seen_by_all(first, last))) {}

  bool hides_all(int column) const { return column >= any_.end || column + COLUMNS <= any_.begin; }

  // Whether the tile lies on the band's edge. Only then does it cost a bit's test for each logit.
  bool apply(Logits& logits, int column) const {
    if (column >= all_.begin && column + COLUMNS <= all_.end) return false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Span seen = band_->seen_by_any(row_ + half * spacing, row_ + half * spacing);
#pragma unroll
      for (int first = 0; first < kLogits / 2; first += 32) {
        const uint32_t bits =
            before(seen.end - column, first) & ~before(seen.begin - column, first);
#pragma unroll
        for (int own = first; own < first + 32 && own < kLogits / 2; ++own) {
          float& logit = logits[own / 2 * 4 + 2 * half + own % 2];
          logit = bits >> (own - first) & 1 ? logit : -infinity();
        }
      }
    }
    return true;
  }
};

// Products become masked logits, but for the factor `to_base_2`, which joins the exponential's own
// multiplication. That one has to keep their order. It gives whether any may be masked.
template <class Mask>
bool to_logits(const Params& p, const Mask& mask, int column, Logits& logits) {
  const float factor = SOFTCAP ? __fdividef(p.scale, p.softcap) : p.scale;
#pragma unroll
  for (int i = 0; i < kLogits * PRESCALES; ++i)
    logits[i] = SOFTCAP ? tanh_approx(logits[i] * factor) : logits[i] * factor;
  return mask.apply(logits, column);
}
inline float to_base_2(const Params& p) {
  return kLog2e * (SOFTCAP ? p.softcap : PRESCALES ? 1 : p.scale);
}

// Rounds one of a thread's two rows, times `factor`, into `row` unless that is null. The four
// threads first swap their pairs, so that each stores 16 bytes.
template <int width> void store_row(T* row, const Sums<width>& sums, int half, float factor) {
#pragma unroll
  for (int first = 0; first < width; first += 32) {
    uint32_t words[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int i = first / 2 + 4 * j + 2 * half;
      words[j] = pack<T>(sums[i] * factor, sums[i + 1] * factor);
    }
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
      const bool is_upper = lane() & bit;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (j & bit) continue;
        const uint32_t got = __shfl_xor_sync(~0u, is_upper ? words[j] : words[j + bit], bit);
        words[j] = is_upper ? got : words[j], words[j + bit] = is_upper ? words[j + bit] : got;
      }
    }
    const int column = first + lane() % 4 * 8;
    if (row && (first + 32 <= width || column < width))
      *reinterpret_cast<uint4*>(row + column) = {words[0], words[1], words[2], words[3]};
  }
}

// Which query a row of a job's tile is. One past the sequence or the group is not real.
struct Query {
  int token, head;
  bool is_real;

  Query(const Params& p, const Job& job, unsigned row) {
    const int own = job.row + row / 64 * kTokensOf64 + row % kTokensOf64;
    const int member = row % 64 / kTokensOf64;
    is_real = own < job.band.rows && job.member + member < p.group;
    token = job.first_query + (is_real ? own : job.row),
    head = job.head(p) + (is_real ? member : 0);
  }
};

// A warp's 16 queries, from row `first` of the tile.
struct QueryRows {
  const Job* job;
  int row;
  Mask < kTokensOf64<16 ? 0 : 8> mask;

  QueryRows() = default;
  QueryRows(const Job& of, int first) : job(&of), row(first + lane() / 4) {
    const int token = of.row + first / 64 * kTokensOf64;
    const int last = min(token + kTokensOf64, of.band.rows) - 1;
    mask = {of.band, token, last, token + row % kTokensOf64};
  }

  Query query(const Params& p, int half) const { return {p, *job, unsigned(row + 8 * half)}; }
};

}  // namespace sdpa
