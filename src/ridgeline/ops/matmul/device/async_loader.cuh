// Fills an operand's part of a stage by cp.async, in the layout that TMA would give it.
#pragma once
#include "operands.cuh"
#include "ridgeline/ptx/cp_async.cuh"

// Away from an edge, a copy finds its line with one 32-bit multiply.
inline bool has_long_strides(const Params& params) {
  uint64_t strides = 0;
  UNROLL for (int i = 0; i < A_SOURCES + B_SOURCES; ++i) {
    strides |= params.operands[i].row_stride | params.operands[i].column_stride;
  }
  return strides >= (1ull << 32) / sizeof(T);
}

template <int rows, int sources, bool transposed, int side> class AsyncLoader {
  using Element = StorageOf<side>;
  static constexpr int kPiece = kPieceOf<side>;
  static constexpr int kSourceRows = rows / sources, kLinesAtOnce = THREADS / 8;
  static constexpr int kCopies = rows / kLinesAtOnce;  // by each thread, for each stage
  static_assert(kSourceRows % kLinesAtOnce == 0);

  const Element* next_[sources];
  int64_t line_stride_[sources];
  uint32_t line_bytes_[sources];
  int rows_left_, k_left_;  // from this thread's first element

 public:
  AsyncLoader(const Params& params, const Tile& tile) {
    const Matrix* matrices = params.operands + side * A_SOURCES;
    const int first_row = side ? tile.column() : tile.row();
    const int line = threadIdx.x / 8, along = threadIdx.x % 8 * kPiece;
    const int row = first_row + (transposed ? along : line);
    const int k = tile.k(tile.first_step) + (transposed ? line : along);
    UNROLL for (int source = 0; source < sources; ++source) {
      const Matrix& matrix = matrices[source];
      line_stride_[source] = transposed ? matrix.column_stride : matrix.row_stride;
      // After a shuffle it stays in a register; the compiler would load it anew for each copy.
      line_bytes_[source] = __shfl_sync(~0u, uint32_t(line_stride_[source] * sizeof(Element)), 0);
      next_[source] = matrix.at<Element>(tile.outer, tile.inner, 0, 0) + (transposed ? row : k) +
                      (transposed ? k : row) * line_stride_[source];
    }
    rows_left_ = (side ? int(params.n) : tile.end_row(params)) - row;
    k_left_ = tile.end_k(params) - k;
  }

  // Issues one of `parts` shares of a stage's copies. At an `edge`, what lies outside becomes 0.
  template <bool edge> void load(uint32_t stage, int part, int parts) const {
    const uint32_t first = stage + swizzled(threadIdx.x / 8, threadIdx.x % 8);
    UNROLL for (int copy = 0; copy < kCopies; ++copy) {
      if (copy * parts / kCopies != part) continue;
      const int source = copy * kLinesAtOnce / kSourceRows;
      const int within = copy * kLinesAtOnce % kSourceRows;
      const int line = transposed ? within % kTileK : within, along = within - line;
      const uint32_t target = first + copy * kLinesAtOnce * kLineBytes;
      if constexpr (edge) {
        const Element* address = next_[source] + line * line_stride_[source] + along;
        const int length = min(max((transposed ? rows_left_ : k_left_) - along, 0), kPiece);
        const int bytes = line < (transposed ? k_left_ : rows_left_) ? length * sizeof(Element) : 0;
        cp_async(target, address, bytes);
      } else {
        const Element* address = next_[source];
        if (line)
          asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(line_bytes_[source]), "r"(line));
        cp_async(target, address + along);
      }
    }
  }

  void advance() {
    UNROLL for (int source = 0; source < sources; ++source) {
      next_[source] += kTileK * (transposed ? line_stride_[source] : 1);
    }
    k_left_ -= kTileK;
  }
};
