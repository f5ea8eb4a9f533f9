// Runs an epilogue over a warp's accumulators, a chunk at a time.
//
// A kernel's source is generated. It names the type of the sums, `Accumulator`, and that of the
// epilogue's values, `Real`. It includes this, defines `Epilogue` as a `Fused<...>` of the traced
// function, and then includes one of the main loops.
#pragma once
#include "../../../fusion/wide_primitives.cuh"
#include "inputs.cuh"
#include "poison_patch.cuh"
#include "storers.cuh"

// Ends a block of code for ptxas, by a loop that never repeats: `extent` is not negative. Otherwise
// it works on all chunks at once, runs out of registers, and stores nothing until the end.
inline void end_block(int extent, int number) {
  asm volatile(
      "{ .reg .pred p; again: setp.eq.s32 p, %0, %1;"
      "@p nanosleep.u32 1; @p bra again; }" ::"r"(extent),
      "r"(-1 - number)
      : "memory");
}

template <class... Parts> struct List {};

template <class Function, class Inputs, class Outputs> class Fused;

template <class Function, class... Inputs, class... Outputs>
class Fused<Function, List<Inputs...>, List<Outputs...>> : Inputs..., Outputs... {
  const Params& params_;
  const Patch patch_;

  // How many chunks are fetched once `done` are done. They fill the registers that are spare from
  // the start, and those that the finished chunks' accumulators have left.
  static constexpr int fetched(int done) {
    constexpr int kRegisters = (Inputs::kRegisters + ... + 0);
    const int room = SPARE_REGISTERS + done * FREED_REGISTERS;
    const int ahead = kRegisters ? room / kRegisters : kChunks;
    return done + ahead < kChunks ? done + ahead : kChunks;
  }

  void fetch(int from, int to) {
    UNROLL for (int number = 0; number < kChunks; ++number) {
      if (from <= number && number < to) (Inputs::fetch(params_, patch_, number), ...);
    }
  }

  using Integers = int64_t[kChunkValues];

  template <class Input>
  void read(Staging& staging, Chunk chunk, Values& values, Integers& integers) {
    if constexpr (same<typename Input::Read, int64_t>) Input::read(staging, chunk, integers);
    else Input::read(staging, chunk, values);
  }

 public:
  Fused(const Params& params, const Patch& patch) : params_(params), patch_(patch) {
    fetch(0, fetched(0));
    (Inputs::start(params, patch), ...);
  }

  void run(Staging& staging, Accumulators& sums, Doubts doubts = {}) {
    UNROLL for (int number = 0; number < kChunks; ++number) {
      const Chunk chunk(number);
      const int earlier = number ? max(number, fetched(number - 1)) : fetched(0);
      fetch(earlier, max(number + 1, fetched(number)));
      Values values[ARRAYS];
      Integers integers[ARRAYS];
      (read<Inputs>(staging, chunk, values[Inputs::kIndex], integers[Inputs::kIndex]), ...);
      UNROLL for (int i = 0; i < kChunkValues; ++i) {
        const Real accumulators[] = {Real(sums.at(0, chunk.slab, chunk.first + i)),
                                     Real(sums.at(kAccumulators - 1, chunk.slab, chunk.first + i))};
        Function::apply(
            accumulators, params_.numbers, [&](int array) -> Real& { return values[array][i]; },
            [&](int array) { return integers[array][i]; });
      }
      if constexpr (MAY_OVERFLOW)
        (Outputs::trap_on_overflow(patch_, chunk, values[Outputs::kIndex]), ...);
      (Outputs::take(params_, patch_, staging, chunk, values[Outputs::kIndex]), ...);
      if (number + 1 < kChunks) end_block(patch_.m, number);
    }
    claim_targets(params_, patch_);
    if constexpr (kHasOffsets || kGathersAny)
      if (doubts.of_offsets || (kGathersAny && __any_sync(~0u, doubts.of_gather)))
        poison_patch<Outputs...>(params_, patch_, doubts.of_offsets);
  }
};
