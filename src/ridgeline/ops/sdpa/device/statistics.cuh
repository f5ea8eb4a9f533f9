// What the backward needs to know of a query.
#pragma once
#include "params.cuh"

namespace sdpa {

// For a whole warp, four threads a query.
inline Statistics statistics_of(const Params& p, int item, int token, int head) {
  const T *out = p.out.at(item, token, head), *dout = p.dout.at(item, token, head);
  const float lse = *p.lse.at(item, token, head) * kLog2e;
  float delta = p.dlse.data ? *p.dlse.at(item, token, head) / -4 : 0;
#pragma unroll
  for (int first = 0; first < VALUE_WIDTH; first += 32) {
    const int column = first + lane() % 4 * 8;
    if (first + 32 > VALUE_WIDTH && column >= VALUE_WIDTH) continue;
    const Piece left = *reinterpret_cast<const Piece*>(out + column);
    const Piece right = *reinterpret_cast<const Piece*>(dout + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) delta = fmaf(left.elements[i], right.elements[i], delta);
  }
  // A query that sees no key has all its logits masked, so any finite number will do.
  return {lse == -infinity() ? 0 : lse, sum_over_row(delta)};
}

}  // namespace sdpa
