// Copies between two layouts of five axes. The unused axes come first, and have an extent of 1.

struct Place {
  int64_t read, write;
};

// Takes the innermost coordinate off `rest`.
template <class Index>
__device__ void step(Index& rest, Place& place, int64_t extent, int64_t read, int64_t write) {
  if (extent == 1) return;
  Index outer = rest / Index(extent);
  int64_t coordinate = rest - outer * Index(extent);
  place.read += coordinate * read;
  place.write += coordinate * write;
  rest = outer;
}

__global__ void strided_copy(const Word* source, Word* target, int64_t count, int64_t extent1,
                             int64_t extent2, int64_t extent3, int64_t extent4, int64_t read0,
                             int64_t read1, int64_t read2, int64_t read3, int64_t read4,
                             int64_t write0, int64_t write1, int64_t write2, int64_t write3,
                             int64_t write4) {
  auto locate = [&](auto rest) {
    Place place = {0, 0};
    step(rest, place, extent4, read4, write4);
    step(rest, place, extent3, read3, write3);
    step(rest, place, extent2, read2, write2);
    step(rest, place, extent1, read1, write1);
    return Place{place.read + int64_t(rest) * read0, place.write + int64_t(rest) * write0};
  };
  int64_t first = int64_t(blockIdx.x) * (BLOCK * ITEMS) + threadIdx.x, writes[ITEMS];
  Word words[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    int64_t index = first + item * BLOCK;
    if (index >= count) break;
    // A division of 64 bits takes several times as long.
    Place place = count >> 32 ? locate(uint64_t(index)) : locate(uint32_t(index));
    words[item] = source[place.read];
    writes[item] = place.write;
  }
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)
    if (first + item * BLOCK < count) target[writes[item]] = words[item];
}
