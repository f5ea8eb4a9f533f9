// Appends each row's chosen token to its text, and hands it to the next step and to the host.
#include "operands.cuh"

struct Params {
  const int64_t *chosen, *ends;
  Int rows, end_count;
  int64_t pad;  // for the rows that have ended
  Int has_pad;
  bool* has_ended;
  int64_t *text, text_stride, *next, *on_host;
};

__global__ void __launch_bounds__(THREADS) decode_append(const __grid_constant__ Params p) {
  rl_wait_for_previous_kernel();
  for (int row = threadIdx.x; row < p.rows; row += THREADS) {
    bool has_ended = p.has_ended[row];
    const int64_t token = has_ended && p.has_pad ? p.pad : p.chosen[row];
    for (int i = 0; i < p.end_count; ++i) has_ended |= token == p.ends[i];
    p.has_ended[row] = has_ended, p.on_host[row] = token;
    // The host raises when it sees that nothing could be chosen. Until then, steps must not fault.
    p.text[row * p.text_stride] = p.next[row] = token < 0 ? 0 : token;
  }
}
