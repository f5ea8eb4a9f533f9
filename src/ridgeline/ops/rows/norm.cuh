// RMS norm: y = x / sqrt(mean(x^2) + eps) * (weight + weight_offset) + bias.
#include "skeleton.cuh"

using namespace rows;

#if !HAS_WEIGHT
using W = float;
#endif

// What multiplies the normalised row.
struct Gain {
  // A weight that is wider than the data would not fit the registers that the config counts on.
  Input<W, HAS_WEIGHT && HOLDS_WEIGHT && sizeof(W) <= sizeof(X)> weight;
  float offset;

  Floats operator[](Slot slot) const { return HAS_WEIGHT ? weight[slot] + offset : 1.0f; }
};

#if !BACKWARD

#if !HAS_BIAS
using B = float;
#endif

ROW_KERNEL rms_norm_forward(const X* xs, int64_t x_stride, const W* weight, const B* biases, Y* ys,
                            int64_t y_stride, float eps, float weight_offset, int64_t count,
                            int64_t width) {
  RowSum<1> sum;
  begin();
  const Row row = row_of(team(), count, width);
  const Input<X> x(row, xs + row.index * x_stride);
  const Gain gain{{row, weight}, weight_offset};
  const Input<B, false> bias(row, biases);

  float squares[1] = {};
  row.each([&](Slot slot) { squares[0] += dot(x[slot], x[slot]); });
  sum(squares);
  const float scale = rsqrtf(squares[0] / width + eps);

  row.each([&](Slot slot) {
    const Floats y = x[slot] * scale * gain[slot];
    store(ys + row.index * y_stride + slot.column, HAS_BIAS ? y + bias[slot] : y);
  });
}

#else

// The scale is computed again, in the same pass as the other sum, so the forward saves nothing.
ROW_KERNEL rms_norm_backward(const Y* dys, int64_t dy_stride, const X* xs, int64_t x_stride,
                             const W* weight, X* dxs, float* partials, float eps,
                             float weight_offset, int64_t count, int64_t width) {
  RowSum<2> sum;
  begin();
  const Gain gain{{Row{0, Column(width)}, weight}, weight_offset};
  partials += team() * (WEIGHT_GRAD + BIAS_GRAD) * width;
  ColumnSum dweight(partials, WEIGHT_GRAD * width);
  ColumnSum dbias(partials + WEIGHT_GRAD * width, BIAS_GRAD * width);

  each_row(count, width, [&](const Row& row) {
    const Input<X> x(row, xs + row.index * x_stride);
    const Input<Y> dy(row, dys + row.index * dy_stride);

    float sums[2] = {};
    row.each([&](Slot slot) {
      sums[0] += dot(x[slot], x[slot]);
      sums[1] += dot(x[slot], dy[slot] * gain[slot]);
    });
    sum(sums);
    const float scale = rsqrtf(sums[0] / width + eps), projection = sums[1] * scale / width;

    row.each([&](Slot slot) {
      const Floats normed = x[slot] * scale, incoming = dy[slot];
      store(dxs + row.index * width + slot.column,
            (incoming * gain[slot] - normed * projection) * scale);
      if (WEIGHT_GRAD) dweight.add(slot, incoming * normed);
      if (BIAS_GRAD) dbias.add(slot, incoming);
    });
  });
  if (WEIGHT_GRAD) dweight.finish();
  if (BIAS_GRAD) dbias.finish();
}

#endif
