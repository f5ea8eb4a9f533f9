// Fills several small patches in one launch: each with a scaled sum of matrices of any strides, and
// with zeros around that. A thread makes one element.

struct Patch {
  const T* source;
  U* target;
  int64_t end_block, target_offset, pitch, rows, columns;
  // The sum has `height` rows and `width` columns, from column `left` on.
  int64_t height, width, left, offset, row_stride, column_stride, terms, term_stride;
  union {
    float scale;
    int64_t word;
  };
};

struct Patches {
  Patch each[PATCHES];
};

__global__ void __launch_bounds__(BLOCK) patches(const __grid_constant__ Patches given) {
  int index = 0;
  while (blockIdx.x >= given.each[index].end_block) ++index;
  const Patch& patch = given.each[index];
  const int64_t block = blockIdx.x - (index ? given.each[index - 1].end_block : 0);
  const int64_t at = block * BLOCK + threadIdx.x, row = at / patch.columns;
  const int64_t column = at - row * patch.columns, within = column - patch.left;
  rl_wait_for_previous_kernel();
  rl_release_next_kernel();
  if (row >= patch.rows) return;
  float sum = 0;
  if (row < patch.height && within >= 0 && within < patch.width) {
    const T* first =
        patch.source + patch.offset + row * patch.row_stride + within * patch.column_stride;
#pragma unroll 8
    for (int term = 0; term < int(patch.terms); ++term) sum += first[term * patch.term_stride];
  }
  patch.target[patch.target_offset + row * patch.pitch + column] = U(sum * patch.scale);
}
