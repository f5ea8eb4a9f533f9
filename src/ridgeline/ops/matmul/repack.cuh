// Copies a factor into lines that start on 16 bytes, as TMA and cp.async need them.
// The target is dense: (outer, inner, lines, vectors of 8 elements), with zeros past `length`.

struct alignas(16) Vector {
  T elements[8];
};

struct Source {
  const T* data;
  int64_t outer_stride, inner_stride, line_stride, step;
  int64_t inner, lines, length;
};

// blockDim.x threads share a line.
__global__ void __launch_bounds__(BLOCK)
    repack(Source source, Vector* target, int64_t all_lines, int64_t vectors) {
  const int64_t line = int64_t(blockIdx.x) * blockDim.y + threadIdx.y, matrix = line / source.lines;
  rl_wait_for_previous_kernel();
  rl_release_next_kernel();
  if (line >= all_lines) return;
  const T* start = source.data + matrix / source.inner * source.outer_stride +
                   matrix % source.inner * source.inner_stride +
                   line % source.lines * source.line_stride;
  for (int64_t index = blockIdx.y * blockDim.x + threadIdx.x; index < vectors;
       index += gridDim.y * blockDim.x) {
    Vector vector = {};
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (8 * index + i < source.length) vector.elements[i] = start[(8 * index + i) * source.step];
    target[line * vectors + index] = vector;
  }
}
