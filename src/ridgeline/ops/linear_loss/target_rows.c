// Adds factor * x to the row of `total` that each target names.

void add_to_target_rows(const T* x, const I* targets, const float* factors, float* total,
                        int64_t rows, int64_t width, int64_t classes) {
  for (int64_t row = 0; row < rows; ++row) {
    if (targets[row] < 0 || targets[row] >= classes) continue;
    for (int64_t column = 0; column < width; ++column)
      total[targets[row] * width + column] += factors[row] * rl_to_float(x[row * width + column]);
  }
}
