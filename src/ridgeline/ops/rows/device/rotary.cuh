// Rotary embedding: turns pairs of columns by the angles in two tables, and copies the rest.
// A pair is two neighbours with INTERLEAVED, and else the same column of two halves.
// With WHOLE_TABLES, each column of a pair has entries of its own.
#include "skeleton.cuh"

using namespace rows;

#if !HAS_KEY
using K = Q;
using L = P;
#endif
#if !HAS_POSITIONS
using T = int64_t;
#endif

struct Tables {
  Rows<const C> cosines;
  Rows<const S> sines;
  Rows<const T> positions;
  int64_t length, half;
};

// Given a plain store to an address with this many terms, the compiler writes a word at a time.
template <class Y> void put(Y* y, const Floats<VEC>& values) {
  if constexpr (VEC * sizeof(Y) % 16 == 0) {
    const auto pack = Pack<Y, VEC>::of(values);
#pragma unroll
    for (int i = 0; i < pack.kWords; i += 4)
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(y + i * pack.kPerWord),
                   "r"(pack.word[i]), "r"(pack.word[i + 1]), "r"(pack.word[i + 2]),
                   "r"(pack.word[i + 3])
                   : "memory");
  } else {
    store(y, values);
  }
}

template <class X, class Y>
void rotate(const Grid& grid, uint32_t team, const Rows<const X>& xs, const Rows<Y>& ys,
            const Tables& tables) {
  const int64_t index = int64_t(grid.group(team)) * ROWS + Grid::row_in_group();
  const int64_t column = int64_t(team % uint32_t(grid.pieces)) * kSpan + member() * VEC;
  if (index >= grid.count || column >= grid.width) return;
  const Place place = grid.place(index);
  const int64_t half = tables.half;
  const bool turns = column < (INTERLEAVED ? 2 * half : half);
  // Without INTERLEAVED, the grid leaves out the second half, which goes with the first.
  const int64_t skipped = INTERLEAVED || turns ? 0 : half;
  const X* x = xs[place] + column + skipped;
  Y* y = ys[place] + column + skipped;
  begin();

  const auto first_pack = load<VEC>(x);
  Pack<X, VEC> second_pack;
  if (!INTERLEAVED && turns) second_pack = load<VEC>(x + half);
  const int64_t position = HAS_POSITIONS ? *tables.positions[place] : 0;
  const bool in_range = !HAS_POSITIONS || (position >= 0 && position < tables.length);
  if (!turns || !in_range) {
    const Floats<VEC> copied = in_range ? first_pack.floats() : __int_as_float(0x7fffffff);
    put(y, copied);
    if (!INTERLEAVED && turns) put(y + half, copied);
    return;
  }

  constexpr int kSharing = INTERLEAVED && !WHOLE_TABLES ? 2 : 1;  // neighbours with one entry
  constexpr int kAngles = VEC > 1 ? VEC / kSharing : 1;
  const Place at = HAS_POSITIONS ? Place{0, {0, 0, position}} : place;
  const int64_t angle = column / kSharing;
  const auto cos = load<kAngles>(tables.cosines[at] + angle).floats();
  const auto sin = load<kAngles>(tables.sines[at] + angle).floats() * (BACKWARD ? -1.0f : 1.0f);
  const Floats<VEC> first = first_pack.floats();
#if INTERLEAVED && VEC > 1
  Floats<VEC> turned;
#pragma unroll
  for (int i = 0; i < VEC; ++i) {
    const float sine = sin.lane[(BACKWARD ? i ^ 1 : i) / kSharing];
    turned.lane[i] =
        first.lane[i] * cos.lane[i / kSharing] + first.lane[i ^ 1] * (i % 2 ? sine : -sine);
  }
  put(y, turned);
#else
  if (INTERLEAVED && column % 2) return;  // one thread writes the pair, so that `out` may be x
  const int64_t apart = INTERLEAVED ? 1 : half;
  if (INTERLEAVED) second_pack = load<VEC>(x + 1);
  const Floats<VEC> second = second_pack.floats();
  auto second_cos = cos, second_sin = sin;
  if (WHOLE_TABLES) {
    second_cos = load<VEC>(tables.cosines[at] + apart + angle).floats();
    second_sin = load<VEC>(tables.sines[at] + apart + angle).floats() * (BACKWARD ? -1.0f : 1.0f);
  }
  put(y, first * cos - second * (BACKWARD ? second_sin : sin));
  put(y + apart, second * second_cos + first * (BACKWARD ? sin : second_sin));
#endif
}

// The first `query_teams` teams take the first array, and the others the second.
ROW_KERNEL rotary(Grid query_grid, Rows<const Q> queries, Rows<P> turned_queries, Grid key_grid,
                  Rows<const K> keys, Rows<L> turned_keys, Rows<const C> cosines,
                  Rows<const S> sines, Rows<const T> positions, int64_t length, int64_t half,
                  int64_t query_teams) {
  const Tables tables{cosines, sines, positions, length, half};
  if (!HAS_KEY || blockIdx.x < query_teams)
    rotate(query_grid, blockIdx.x, queries, turned_queries, tables);
  else
    rotate(key_grid, blockIdx.x - query_teams, keys, turned_keys, tables);
}
