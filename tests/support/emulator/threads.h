// A block's threads as coroutines. Warps advance in a random order, so that they drift apart.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "cuda.h"

dim3 threadIdx, blockIdx, gridDim;
alignas(1024) char memory[227 << 10];

namespace emulator {

using Task = std::function<void()>;

// Work that has been started, in groups. It is done as late as the kernel's waits allow.
struct Groups {
  std::vector<Task> open;
  std::deque<std::vector<Task>> committed;

  void commit() { committed.push_back(std::move(open)), open.clear(); }
  void wait(size_t pending) {
    for (; committed.size() > pending; committed.pop_front())
      for (Task& task : committed.front()) task();
  }
};

struct Thread {
  jmp_buf place;
  bool has_started = false, has_ended = false;
  unsigned exchanges = 0;
  Groups wgmmas, copies, stores;
};

struct Warp {
  unsigned words[2][32], arrivals = 0;
};

struct Barrier {
  int arrivals = 0, phase = 0;
  bool votes[2] = {};
};

int block_threads;
std::vector<Thread> threads;
std::vector<Warp> warps;
std::vector<Barrier> barriers;
std::vector<Task> in_flight;  // each ends at some later time
std::string failure;
Task kernel;
jmp_buf scheduler;
long progress;

Thread& self() { return threads[threadIdx.x]; }

[[noreturn]] void fail(const std::string& why) {
  failure = why + ", in thread " + std::to_string(threadIdx.x);
  _longjmp(scheduler, 1);
}

template <class Condition> void wait_until(Condition is_met) {
  while (!is_met())
    if (!_setjmp(self().place)) _longjmp(scheduler, 1);
  ++progress;
}

const unsigned* exchange(unsigned word) {
  Warp& warp = warps[threadIdx.x / 32];
  const unsigned round = self().exchanges++;
  warp.words[round % 2][threadIdx.x % 32] = word, ++warp.arrivals, ++progress;
  wait_until([&] { return warp.arrivals >= 32 * (round + 1); });
  return warp.words[round % 2];
}

bool barrier(int number, int count, bool waits, bool vote) {
  Barrier& own = barriers[number];
  const int phase = own.phase;
  own.votes[phase % 2] = (own.arrivals && own.votes[phase % 2]) || vote, ++progress;
  if (++own.arrivals == count) own.arrivals = 0, ++own.phase;
  wait_until([&] { return !waits || own.phase != phase; });
  return own.votes[phase % 2];
}

void resume() {
  constexpr size_t kStackBytes = 1 << 17;
  static std::vector<char> stacks(1024 * kStackBytes);
  if (_setjmp(scheduler)) return;
  if (self().has_started) _longjmp(self().place, 1);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {&stacks[threadIdx.x * kStackBytes], 0, kStackBytes};
  makecontext(
      &start, [] { kernel(), self().has_ended = true, ++progress, _longjmp(scheduler, 1); }, 0);
  self().has_started = true;
  setcontext(&start);
}

void run_block(std::mt19937& random) {
  threads.assign(block_threads, {}), warps.assign(block_threads / 32, {}), barriers.assign(16, {});
  std::fill(std::begin(memory), std::end(memory), 0xff);
  for (int idle = 0; failure.empty();) {
    const long before = progress;
    const unsigned resting = idle ? 0 : random();
    for (threadIdx.x = 0; threadIdx.x < threads.size() && failure.empty(); ++threadIdx.x)
      if (!self().has_ended && !(resting >> threadIdx.x / 32 & 1)) resume();
    if (!in_flight.empty() && (progress == before || random() % 4 == 0)) {
      std::swap(in_flight[random() % in_flight.size()], in_flight.back());
      in_flight.back()(), in_flight.pop_back(), ++progress;
    }
    if (std::all_of(threads.begin(), threads.end(), [](Thread& x) { return x.has_ended; })) break;
    idle = progress == before ? idle + 1 : 0;
    if (idle > 2) failure = "every thread waits for another";
  }
  if (failure.empty() && !in_flight.empty()) failure = "a block ended before its loads";
  in_flight.clear();
}

}  // namespace emulator
