// PTX instructions, from their text. What is asynchronous spoils its target when it starts, and
// reads its source as late as it may. So a missing wait, or an early release, gives wrong numbers.
#include <array>
#include <cmath>
#include <cstring>
#include <map>
#include <unordered_map>

#include "threads.h"

namespace emulator {

using Operands = const unsigned long*;
using Handler = std::function<void(Operands, int)>;

// The arrays of the launch, as pairs of addresses.
std::vector<unsigned long> bounds;

void check_global(unsigned long address, size_t bytes) {
  for (size_t i = 0; i < bounds.size(); i += 2)
    if (address >= bounds[i] && address + bytes <= bounds[i + 1]) return;
  fail("a copy lies outside the arrays");
}

template <class Value> Value& result(unsigned long address) { return *(Value*)address; }
float real(unsigned long bits) { return bits_as<float>(bits); }
char* shared(int address) { return memory + address; }  // a static array may lie before it
unsigned swizzle(unsigned address) { return address ^ (address >> 7 & 7) << 4; }

float widen(unsigned short bits, bool is_bfloat) {
  return is_bfloat ? bits_as<float>(unsigned(bits) << 16) : float(bits_as<_Float16>(bits));
}
unsigned narrow(float value, bool is_bfloat) {
  if (!is_bfloat) return bits_as<unsigned short>(_Float16(value));
  const unsigned bits = bits_as<unsigned>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// To nearest even, and finite. e4m3 has 3 `bits` of fraction, and e5m2 has 2.
unsigned to_fp8(float value, int bits) {
  if (value != value) return 0x7f;
  const float size = std::fmin(std::fabs(value), bits == 3 ? 448.f : 57344.f);
  const int least = bits == 3 ? -6 : -14, exponent = std::max(least, std::ilogb(size));
  const int steps = std::nearbyint(std::ldexp(size, bits - exponent));
  return std::signbit(value) << 7 | (((exponent - least) << bits) + steps);
}

struct Mbarrier {
  int arrivals, pending, bytes, parity;

  void update(int arrived, int expected) {
    pending -= arrived, bytes += expected, ++progress;
    if (!pending && !bytes) pending = arrivals, parity ^= 1;
  }
};
std::map<unsigned, Mbarrier> mbarriers;

// A ragged map, as __init__.py writes it.
struct Map {
  unsigned long data, width, line_bytes, inner_bytes, inner_extent, box_lines, box_inner;
};

void load_box(Operands x) {
  const Map& map = result<Map>(x[0]);
  const unsigned along = x[1], target = x[6], barrier = x[7], lines = map.box_lines * map.box_inner;
  std::vector<unsigned short> box(64 * lines);
  for (unsigned i = 0; i < lines; ++i) {
    const unsigned long line = unsigned(x[2]) + i % map.box_lines,
                        inner = unsigned(x[3]) + i / map.box_lines;
    if (line >= 1 << 30 || inner >= map.inner_extent || along >= map.width) continue;
    const unsigned long first =
        map.data + line * map.line_bytes + inner * map.inner_bytes + (x[4] << 4) + (x[5] << 34);
    const size_t bytes = 2 * min(map.width - along, 64ul);
    check_global(first + 2 * along, bytes);
    memcpy(&box[64 * i], (char*)first + 2 * along, bytes);
  }
  memset(shared(target), 0xff, 128 * lines);
  in_flight.push_back([=] {
    for (unsigned at = 0; at < 128 * lines; at += 16)
      memcpy(shared(swizzle(target + at)), &box[at / 2], 16);
    mbarriers[barrier].update(0, -128 * lines);
  });
}

// The 16 elements of K in a row of an operand that has a 128-byte swizzle.
std::array<float, 16> row_at(unsigned long descriptor, bool transposed, int row, bool is_bfloat) {
  const unsigned start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16;
  const unsigned stride = (descriptor >> 32 & 0x3fff) * 16;
  std::array<float, 16> values;
  for (int k = 0; k < 16; ++k) {
    const unsigned offset = transposed
                                ? row / 64 * leading + k / 8 * stride + k % 8 * 128 + row % 64 * 2
                                : row / 8 * stride + row % 8 * 128 + 2 * k;
    values[k] = widen(*(unsigned short*)shared(swizzle(start + offset)), is_bfloat);
  }
  return values;
}

// A row of K, from the word for each half of it in the four lanes from `first` on.
std::array<float, 16> row_in(unsigned low, unsigned high, int first, bool is_bfloat) {
  std::array<float, 16> values;
  for (int half = 0; half < 2; ++half) {
    const unsigned* words = exchange(half ? high : low);
    for (int k = 0; k < 8; ++k)
      values[8 * half + k] = widen(words[first + k / 2] >> k % 2 * 16, is_bfloat);
  }
  return values;
}

float dot(const std::array<float, 16>& a, const std::array<float, 16>& b) {
  float sum = 0;
  for (int k = 0; k < 16; ++k) sum += a[k] * b[k];
  return sum;
}

void wgmma(Operands given, int count, int sums, bool is_bfloat) {
  const std::vector<unsigned long> x(given, given + count);
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane / 4;
  const bool in_registers = count - sums == 7;
  std::array<std::array<float, 16>, 2> a{};
  for (int half = 0; in_registers && half < 2; ++half)
    a[half] = row_in(x[sums + half], x[sums + half + 2], lane / 4 * 4, is_bfloat);
  self().wgmmas.open.push_back([=]() mutable {
    const int b = sums + (in_registers ? 4 : 1);
    for (int half = 0; !in_registers && half < 2; ++half)
      a[half] = row_at(x[sums], x[sums + 3], row + 8 * half, is_bfloat);
    for (int own = 0; own < sums / 2; ++own) {
      const auto column =
          row_at(x[b], x[count - 1], own / 2 * 8 + lane % 4 * 2 + own % 2, is_bfloat);
      for (int half = 0; half < 2; ++half) {
        float& sum = result<float>(x[own / 2 * 4 + 2 * half + own % 2]);
        sum = (x[b + 1] ? sum : 0) + dot(a[half], column);
      }
    }
  });
}

void mma(Operands x, bool is_bfloat) {
  const int lane = threadIdx.x % 32;
  std::array<float, 16> a[2], b[2];
  for (int i = 0; i < 2; ++i) {
    a[i] = row_in(x[4 + i], x[6 + i], lane / 4 * 4, is_bfloat);
    b[i] = row_in(x[8], x[9], (lane % 4 * 2 + i) * 4, is_bfloat);
  }
  for (int i = 0; i < 4; ++i) result<float>(x[i]) += dot(a[i / 2], b[i % 2]);
}

void mma_tf32(Operands x) {
  const int lane = threadIdx.x % 32;
  float a[4][4], b[2][2][4];  // by word, and by the lane of a quad
  for (int word = 0; word < 6; ++word) {
    const unsigned* words = exchange(x[4 + word] & 0xffffe000);
    for (int k = 0; k < 4; ++k) {
      if (word < 4) a[word][k] = real(words[lane / 4 * 4 + k]);
      for (int i = 0; word >= 4 && i < 2; ++i)
        b[word - 4][i][k] = real(words[(lane % 4 * 2 + i) * 4 + k]);
    }
  }
  for (int i = 0; i < 32; ++i)
    result<float>(x[i % 4]) += a[i / 16 * 2 + i % 4 / 2][i / 4 % 4] * b[i / 16][i % 2][i / 4 % 4];
}

void move_matrices(Operands x, bool stores, bool transposed) {
  const unsigned* lines = exchange(x[4]);
  const int row = threadIdx.x % 32 / 4, first = threadIdx.x % 4 * 2;
  for (int i = 0; i < 8; ++i) {
    const int matrix = i / 2, column = first + i % 2;
    auto& element = ((unsigned short*)shared(
        lines[8 * matrix + (transposed ? column : row)]))[transposed ? row : column];
    if (stores)
      element = x[matrix] >> i % 2 * 16;
    else
      ((unsigned short*)x[matrix])[i % 2] = element;
  }
}

void cp_async(Operands x, size_t size, size_t bytes) {
  if (bytes) check_global(x[1], bytes);
  char *target = shared(x[0]), *source = (char*)x[1];
  memset(target, 0xff, size);
  self().copies.open.push_back([=] { memset(target, 0, size), memcpy(target, source, bytes); });
}

// The operands are the words, their address, and whether to load them.
void load_if(Operands x, int words) {
  if (!int(x[words + 1])) return;
  check_global(x[words], 4 * words);
  if (x[words] % (4 * words)) fail("a load is misaligned");
  for (int i = 0; i < words; ++i) result<unsigned>(x[i]) = ((const unsigned*)x[words])[i];
}

void reduce_bulk(Operands x) {
  check_global(x[0], unsigned(x[2]));
  self().stores.open.push_back(
      [target = (float*)x[0], source = (float*)shared(x[1]), bytes = int(x[2])] {
        for (int i = 0; i < bytes / 4; ++i) target[i] += source[i];
      });
}

Handler handler_of(const std::string& text) {
  const auto has = [&](const char* part) { return text.find(part) != text.npos; };
  const bool is_bfloat = has("bf16"), transposed = has(".trans");
  const int bits = has("e4m3") ? 3 : 2;
  const int sums = has("m64n") ? atoi(&text[text.find("m64n") + 4]) / 2 : 0;
#define ON(part, ...) \
  if (has(part)) return [=](Operands x, int count) { __VA_ARGS__; }
  ON("wgmma.mma_async", wgmma(x, count, sums, is_bfloat));
  ON("wgmma.commit_group", self().wgmmas.commit());
  ON("wgmma.wait_group", self().wgmmas.wait(x[0]));
  ON("mma.sync.aligned.m16n8k16", mma(x, is_bfloat));
  ON("mma.sync.aligned.m16n8k8", mma_tf32(x));
  ON("cvt.rn.tf32", result<unsigned>(x[0]) = (x[1] + 0xfff + (x[1] >> 13 & 1)) & 0xffffe000);
  ON("mad.wide.u32", result<unsigned long>(x[0]) += x[1] * x[2]);
  ON("ld.shared.u32", result<unsigned>(x[0]) = *(unsigned*)shared(x[1]));
  ON("ldmatrix", move_matrices(x, false, transposed));
  ON("stmatrix", move_matrices(x, true, transposed));
  ON("cp.async.bulk.tensor.5d", load_box(x));
  ON("@p ld.global.v", load_if(x, count - 2));
  ON("cp.reduce.async.bulk", reduce_bulk(x));
  ON("red.global.add.v2", check_global(x[0], 8), result<float>(x[0]) += real(x[1]),
     result<float>(x[0] + 4) += real(x[2]));
  ON("cp.async.bulk.commit_group", self().stores.commit());
  ON("cp.async.bulk.wait_group", self().stores.wait(x[0]));
  ON("cp.async.cg", cp_async(x, 16, count > 2 ? x[2] : 16));
  ON("cp.async.ca.shared.global [%0], [%1], 16, p", cp_async(x, 16, x[2] ? 16 : 0));
  ON("cp.async.ca", cp_async(x, x[2], x[3]));
  ON("cp.async.commit_group", self().copies.commit());
  ON("cp.async.wait_group", self().copies.wait(x[0]));
  ON("cp.async.mbarrier", self().copies.commit(), self().copies.wait(0),
     mbarriers[x[0]].update(1, 0));
  ON("mbarrier.init", mbarriers[x[0]] = {int(x[1]), int(x[1]), 0, 0});
  ON("mbarrier.arrive.expect_tx", mbarriers[x[0]].update(1, x[1]));
  ON("mbarrier.arrive.shared::cta", mbarriers[x[0]].update(1, 0));
  ON("mbarrier.try_wait", const Mbarrier& at = mbarriers[x[0]];
     wait_until([&] { return at.parity != int(x[1]); }));
  ON("bar.sync", barrier(x[0], x[1], true, false));
  ON("bar.arrive", barrier(x[0], x[1], false, false));
  ON("elect.sync", result<int>(x[0]) = threadIdx.x % 32 == 0);
  ON("satfinite",
     result<unsigned short>(x[0]) = to_fp8(real(x[1]), bits) << 8 | to_fp8(real(x[2]), bits));
  ON("x2.f32",
     result<unsigned>(x[0]) = narrow(real(x[1]), is_bfloat) << 16 | narrow(real(x[2]), is_bfloat));
  ON("f16.f32", result<unsigned short>(x[0]) = narrow(real(x[1]), is_bfloat));
  ON("cvt.f32.f16", result<float>(x[0]) = widen(x[1], false));
  ON("ex2.approx", result<float>(x[0]) = real(x[1]) < -126 ? 0 : exp2f(real(x[1])));
  ON("tanh.approx", result<float>(x[0]) = tanhf(real(x[1])));
  for (const char* hint :
       {"fence", "prefetch", "setmaxnreg", "griddepcontrol", "createpolicy", "nanosleep"})
    ON(hint);
  fail("this instruction is not emulated: " + text);
}

void instruction(const char* text, Operands operands, int count) {
  static std::unordered_map<const char*, Handler> handlers;
  if (!handlers.count(text)) handlers[text] = handler_of(text);
  handlers[text](operands, count);
}

}  // namespace emulator

// Gives what went wrong, or an empty text.
extern "C" const char* launch(void (*entry)(void**), void** args, int blocks, int threads,
                              const unsigned long* bounds, int bound_count) {
  std::mt19937 random(blocks);
  emulator::kernel = [=] { entry(args); };
  emulator::block_threads = threads, emulator::bounds.assign(bounds, bounds + bound_count);
  emulator::failure.clear();
  gridDim = {unsigned(blocks), 1, 1};
  for (blockIdx.x = 0; blockIdx.x < gridDim.x && emulator::failure.empty(); ++blockIdx.x)
    emulator::run_block(random);
  return emulator::failure.c_str();
}
