// What a launcher hands to a back end once every check has passed.
//
// A back end defines RL_DEVICE_TYPE, `rl_code` with an `entry`, and `rl_launch`.
#pragma once
#include "ridgeline/arguments.h"

typedef struct {
  void** args;
  rl_tensor** zeroed;  // ends with NULL
  bool nothing_to_write;
  void* stream;
  int64_t grid[3], block[3], cluster[3], shared_bytes, pdl;
} rl_job;
