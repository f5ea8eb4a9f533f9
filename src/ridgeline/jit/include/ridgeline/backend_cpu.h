// Runs a kernel on the calling thread.
#pragma once
#include "ridgeline/backend.h"

#define RL_DEVICE_TYPE kDLCPU

typedef struct {
  void (*entry)(void** args);
} rl_code;

static inline void* rl_current_stream(const rl_call* call) { return NULL; }

static int rl_launch(rl_call* call, rl_code* code, const rl_job* job) {
  for (rl_tensor** tensor = job->zeroed; *tensor; ++tensor)
    if ((*tensor)->count)
      __builtin_memset((*tensor)->data, 0, (*tensor)->count * (*tensor)->element_bytes);
  if (!job->nothing_to_write) code->entry(job->args);
  return 0;
}
