// SwiGLU: y = silu(gate) * up. `up_offset` lets both be halves of one array.
#include "skeleton.cuh"

using namespace rows;

#if HALVES
using U = G;
#endif

// The hardware's approximations are far within the rounding of a 16-bit result.
template <class Result> Floats sigmoid(const Floats& values) {
  return map(values, [](float x) {
    return sizeof(Result) == 2 ? __fdividef(1.0f, 1.0f + __expf(-x)) : 1.0f / (1.0f + expf(-x));
  });
}

#if !BACKWARD

ROW_KERNEL swiglu_forward(const G* gates, int64_t gate_stride, const U* ups, int64_t up_stride,
                          int64_t up_offset, Y* ys, int64_t y_stride, int64_t count,
                          int64_t width) {
  begin();
  const Tile tile = tile_of(count, width);
  const Input<G> gate(tile, gates + tile.index * gate_stride + tile.start);
  const Input<U> up(tile, ups + tile.index * up_stride + up_offset + tile.start);
  Y* y = ys + tile.index * y_stride + tile.start;
  tile.each(
      [&](Slot slot) { store(y + slot.column, gate[slot] * sigmoid<Y>(gate[slot]) * up[slot]); });
}

#else

ROW_KERNEL swiglu_backward(const G* gates, int64_t gate_stride, const U* ups, int64_t up_stride,
                           int64_t up_offset, const Y* dys, int64_t dy_stride, G* dgates, U* dups,
                           int64_t grad_stride, int64_t count, int64_t width) {
  begin();
  const Tile tile = tile_of(count, width);
  const Input<G> gate(tile, gates + tile.index * gate_stride + tile.start);
  const Input<U> up(tile, ups + tile.index * up_stride + up_offset + tile.start);
  const Input<Y> dy(tile, dys + tile.index * dy_stride + tile.start);
  const int64_t first = tile.index * grad_stride + tile.start;
  tile.each([&](Slot slot) {
    const Floats g = gate[slot];
    const Floats open = sizeof(G) > sizeof(U) ? sigmoid<G>(g) : sigmoid<U>(g);
    store(dgates + first + slot.column, dy[slot] * up[slot] * (open * (1.0f + g * (1.0f - open))));
    store(dups + first + up_offset + slot.column, dy[slot] * (g * open));
  });
}

#endif
