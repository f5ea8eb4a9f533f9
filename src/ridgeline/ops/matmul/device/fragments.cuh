// The portable kernels' math. A fragment is what a warp holds of an operand's 16 rows, for one
// round of a step. `multiply` adds 16 x 8 products to a thread's four sums: it takes one `half` of
// B's. `load` takes the warp's `first` row, and a constant number of `rows` past it. Within a line
// the two have no bit in common, so an address is the thread's own, one XOR and a constant.
#pragma once
#include "operands.cuh"
#include "ridgeline/ptx/mma.cuh"

constexpr int kRounds = kMath == Math::kFloat32 ? 8 : 4;

inline void load_shared(uint32_t address, uint32_t& word) {
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
}

inline void load_shared(uint32_t address, float4& four) {
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
               : "r"(address));
}

inline void load_shared(uint32_t address, double& one) {
  asm volatile("ld.shared.f64 %0, [%1];" : "=d"(one) : "r"(address));
}

// 32 bytes of K, as four matrices of 8 rows by 16 bytes: mma.sync lays out every type alike. It
// wants those of A down first, and those of B along K first.
template <Math math, bool of_a> struct Fragment {
  static constexpr bool kTransposed = of_a ? A_TRANSPOSED : B_TRANSPOSED;
  uint32_t words[4];

  void load_matrices(uint32_t operand, int first, int rows, int round) {
    const int low = lane() / 8 % 2 * 8, high = lane() / 16 * 8;
    const unsigned k = of_a ? high : low, row = first + (of_a ? low : high);  // k counts halves
    if constexpr (kTransposed) {
      const uint32_t own = (row / 64 * 64 + k) * kLineBytes + swizzled(lane() % 8, row % 64 / 8);
      const int later = (rows / 64 * 64 + 16 * round) * kLineBytes;
      ldmatrix<true>((operand + own ^ rows % 64 * 2) + later, words);
    } else {
      const uint32_t own = row * kLineBytes + swizzled(lane() % 8, k / 8);
      ldmatrix<false>((operand + own ^ 32 * round) + rows * kLineBytes, words);
    }
  }

  // ldmatrix cannot turn floats. If both operands may, they take K in an order without conflicts.
  void load_floats(uint32_t operand, unsigned first, int rows, int round) {
    UNROLL for (int j = 0; j < 4; ++j) {
      const int row = rows + (of_a ? j % 2 : j / 2) * 8, later = of_a ? j / 2 : j % 2;
      const int k = A_TRANSPOSED && B_TRANSPOSED ? lane() % 4 * 2 + later : lane() % 4 + 4 * later;
      const uint32_t own = (swizzled(k, lane() / 16) ^ first % 32 * 4) + lane() / 4 % 4 * 4 +
                           first / 32 * 32 * kLineBytes;
      load_shared((operand + own ^ row % 32 * 4) + (row / 32 * 32 + 8 * round) * kLineBytes,
                  words[j]);
    }
  }

  void load(uint32_t operand, int first, int rows, int round) {
    if constexpr (kTransposed && sizeof(T) == 4)
      load_floats(operand, first, rows, round);
    else
      load_matrices(operand, first, rows, round);
    if constexpr (math == Math::kTf32) {
      UNROLL for (uint32_t& word : words) word = cvt_tf32(__uint_as_float(word));
    }
  }

  template <class Value> void multiply(Value* sum, const Fragment<math, false>& b, int half) const {
    mma_sync<ElementOf<0>, ElementOf<1>>(sum, words, &b.words[2 * half]);
  }
};

// Each float is the sum of two TF32 values. The product of the two small ones is left out.
template <bool of_a> struct Fragment<Math::kTripleTf32, of_a> : Fragment<Math::kHalf, of_a> {
  void split(uint32_t (&large)[4], uint32_t (&small)[4]) const {
    UNROLL for (int j = 0; j < 4; ++j) {
      large[j] = (this->words[j] + 0x1000) & 0xffffe000;  // a NaN lives on in the small one
      small[j] = __float_as_uint(__uint_as_float(this->words[j]) - __uint_as_float(large[j]));
    }
  }

  // The tensor cores round their sums towards 0, so the long sum is kept outside them.
  template <class Value, class B> void multiply(Value* sum, const B& b, int half) const {
    uint32_t large[4], small[4], b_large[4], b_small[4];
    split(large, small), b.split(b_large, b_small);  // the compiler does each only once
    Value part[4] = {};
    mma_sync<float>(part, small, &b_large[2 * half]);
    mma_sync<float>(part, large, &b_small[2 * half]);
    mma_sync<float>(part, large, &b_large[2 * half]);
    UNROLL for (int i = 0; i < 4; ++i) sum[i] += part[i];
  }
};

// No tensor core multiplies whole floats. A thread loads four of K for each of its rows or columns.
template <bool of_a> struct Fragment<Math::kFloat32, of_a> {
  float4 lines[of_a ? 2 : 4];

  void load(uint32_t operand, int first, int rows, int round) {
    UNROLL for (int j = 0; j < (of_a ? 2 : 4); ++j) {
      const int eight = of_a ? j : j / 2, line = of_a ? lane() / 4 : lane() % 4 * 2 + j % 2;
      const uint32_t piece = (operand + first * kLineBytes + swizzled(line, 0)) ^ 16 * round;
      load_shared(piece + (rows + 8 * eight) * kLineBytes, lines[j]);
    }
  }

  template <class Value, class B> void multiply(Value* sum, const B& b, int half) const {
    UNROLL for (int i = 0; i < 4; ++i) {
      const float4 left = lines[i / 2], right = b.lines[2 * half + i % 2];
      sum[i] += left.x * right.x, sum[i] += left.y * right.y;
      sum[i] += left.z * right.z, sum[i] += left.w * right.w;
    }
  }
};

// Where the tensor cores are as fast on doubles, they take a quarter of the shared loads above.
template <bool of_a> struct Fragment<Math::kWidened, of_a> : Fragment<Math::kHalf, of_a> {
  double at(int j) const { return __uint_as_float(this->words[j]); }

  template <class Value, class B> void multiply(Value* sum, const B& b, int half) const {
    const double left[] = {at(0), at(1), at(2), at(3)};  // the compiler widens each only once
    const double right[] = {b.at(2 * half), b.at(2 * half + 1)};
    mma_sync(sum, left, right);
  }
};

// A thread has one of K, in two rows. A round takes two pieces of a line that are 64 bytes apart,
// since neighbours would meet in the same banks.
template <bool of_a> struct Fragment<Math::kFloat64, of_a> {
  double values[2];

  void load(uint32_t operand, int first, int rows, int round) {
    const uint32_t place = swizzled(lane() / 4, lane() % 4 / 2 * 4 + round) + lane() % 2 * 8;
    UNROLL for (int j = 0; j < 2; ++j) {
      load_shared(operand + (first + rows + 8 * j) * kLineBytes + place, values[j]);
    }
  }

  template <class Value, class B> void multiply(Value* sum, const B& b, int half) const {
    mma_sync(sum, values, b.values[half]);
  }
};
