// Launches a cubin through the CUDA driver, in the primary context of the call's device.
#pragma once
#include <tvm/ffi/extra/c_env_api.h>

#include "ridgeline/backend.h"

#define RL_DEVICE_TYPE kDLCUDA

// The driver's ABI, declared here so that a launcher builds with no CUDA toolkit.
typedef struct {
  int id;
  _Alignas(8) unsigned value[16];
} rl_cu_attribute;
typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  rl_cu_attribute* attributes;
  unsigned attribute_count;
} rl_cu_config;

enum { RL_LAUNCH_CLUSTER = 4, RL_LAUNCH_PDL = 6, RL_DEVICE_MAX_SHARED = 97 };
enum { RL_NOT_INITIALIZED = 3 };
enum {
  RL_MAX_THREADS = 0,
  RL_STATIC_SHARED = 1,
  RL_MAX_DYNAMIC_SHARED = 8,
  RL_LARGE_CLUSTERS = 14
};

int cuCtxGetCurrent(void** context);
int cuCtxGetDevice(int* device);
int cuCtxPopCurrent_v2(void** context);
int cuCtxPushCurrent_v2(void* context);
int cuDeviceGetAttribute(int* value, int attribute, int device);
int cuDevicePrimaryCtxRetain(void** context, int device);
int cuFuncGetAttribute(int* value, int attribute, void* function);
int cuFuncSetAttribute(void* function, int attribute, int value);
int cuGetErrorString(int status, const char** text);
int cuKernelGetFunction(void** function, void* kernel);
int cuLaunchKernelEx(const rl_cu_config* config, void* function, void** args, void** extra);
int cuMemsetD8Async(void* address, unsigned char value, size_t bytes, void* stream);

enum { RL_MAX_DEVICES = 64, RL_PORTABLE_CLUSTER = 8 };

// Filled on a device's first call. Threads that race store the same values, `function` last.
typedef struct {
  _Atomic(void*) context, function;
  _Atomic int max_threads, max_shared_bytes;
} rl_on_device;

typedef struct {
  void* entry;  // a CUkernel
  rl_on_device on[RL_MAX_DEVICES];
} rl_code;

static int rl_driver(const rl_call* call, const char* step, int status) {
  if (!status) return 0;
  const char* text = NULL;
  cuGetErrorString(status, &text);
  const char* advice = status == RL_NOT_INITIALIZED
                           ? ". A process that was forked after CUDA had started cannot use it: "
                             "start it with multiprocessing's \"spawn\" method"
                           : "";
  return rl_refuse(call, RL_LAUNCH_ERROR, "the CUDA driver failed to %s: %s (error %d)%s", step,
                   text ? text : "unknown error", status, advice);
}

static inline void* rl_current_stream(rl_call* call) {
  // With no tensor to say, the thread's own device; the first if it has none.
  if (!call->first_tensor) cuCtxGetDevice(&call->device.device_id);
  return TVMFFIEnvGetStream(kDLCUDA, call->device.device_id);
}

static int rl_prepare(const rl_call* call, void* kernel, rl_on_device* on) {
  void* function;
  int threads, used, limit;
  const char* step = "prepare the kernel";
  RL_TRY(rl_driver(call, step, cuKernelGetFunction(&function, kernel)));
  RL_TRY(rl_driver(call, step, cuFuncGetAttribute(&threads, RL_MAX_THREADS, function)));
  RL_TRY(rl_driver(call, step, cuFuncGetAttribute(&used, RL_STATIC_SHARED, function)));
  RL_TRY(rl_driver(call, step,
                   cuDeviceGetAttribute(&limit, RL_DEVICE_MAX_SHARED, call->device.device_id)));
  RL_TRY(rl_driver(call, step, cuFuncSetAttribute(function, RL_MAX_DYNAMIC_SHARED, limit - used)));
  on->max_threads = threads;
  on->max_shared_bytes = limit - used;
  on->function = function;
  return 0;
}

static int rl_check_within(const rl_call* call, const char* what, int64_t value, int64_t least,
                           int64_t most) {
  if (least <= value && value <= most) return 0;
  return rl_refuse(call, RL_VALUE_ERROR, "%s: expected %ld to %ld, got %ld", what, least, most,
                   value);
}

static int rl_check_geometry(const rl_call* call, const rl_job* job, const rl_on_device* on) {
  static const char* const grid[] = {"grid[0]", "grid[1]", "grid[2]"};
  static const char* const block[] = {"block[0]", "block[1]", "block[2]"};
  static const char* const cluster[] = {"cluster[0]", "cluster[1]", "cluster[2]"};
  for (int axis = 0; axis < 3; ++axis) {
    RL_TRY(rl_check_within(call, grid[axis], job->grid[axis], 0, axis ? 65535 : INT32_MAX));
    RL_TRY(rl_check_within(call, block[axis], job->block[axis], 1, axis < 2 ? 1024 : 64));
    RL_TRY(rl_check_within(call, cluster[axis], job->cluster[axis], 1, 16));
    if (job->cluster[axis] > 1 && job->grid[axis] % job->cluster[axis])
      return rl_refuse(call, RL_VALUE_ERROR, "%s: expected a multiple of %ld (%s), got %ld",
                       grid[axis], job->cluster[axis], cluster[axis], job->grid[axis]);
  }
  RL_TRY(rl_check_within(call, "threads in a block", job->block[0] * job->block[1] * job->block[2],
                         1, on->max_threads));
  return rl_check_within(call, "shared_memory", job->shared_bytes, 0, on->max_shared_bytes);
}

static int rl_launch_in_context(const rl_call* call, void* kernel, const rl_job* job,
                                rl_on_device* on) {
  if (!on->function) RL_TRY(rl_prepare(call, kernel, on));
  bool idle = job->nothing_to_write || !job->grid[0] || !job->grid[1] || !job->grid[2];
  if (!idle) RL_TRY(rl_check_geometry(call, job, on));
  for (rl_tensor** tensor = job->zeroed; *tensor; ++tensor) {
    size_t bytes = (*tensor)->count * (*tensor)->element_bytes;
    if (bytes)
      RL_TRY(rl_driver(call, "zero an output",
                       cuMemsetD8Async((*tensor)->data, 0, bytes, job->stream)));
  }
  if (idle) return 0;

  rl_cu_attribute attributes[2];
  rl_cu_config config = {{job->grid[0], job->grid[1], job->grid[2]},
                         {job->block[0], job->block[1], job->block[2]},
                         job->shared_bytes,
                         job->stream,
                         attributes,
                         0};
  int64_t cluster_blocks = job->cluster[0] * job->cluster[1] * job->cluster[2];
  if (cluster_blocks > RL_PORTABLE_CLUSTER)
    RL_TRY(rl_driver(call, "allow a large cluster",
                     cuFuncSetAttribute(on->function, RL_LARGE_CLUSTERS, 1)));
  if (cluster_blocks > 1)
    attributes[config.attribute_count++] =
        (rl_cu_attribute){RL_LAUNCH_CLUSTER, {job->cluster[0], job->cluster[1], job->cluster[2]}};
  if (job->pdl) attributes[config.attribute_count++] = (rl_cu_attribute){RL_LAUNCH_PDL, {1}};
  return rl_driver(call, "launch the kernel",
                   cuLaunchKernelEx(&config, on->function, job->args, NULL));
}

// Makes the device's context current. If that was a switch, the caller has to pop it.
static int rl_enter(const rl_call* call, rl_code* code, bool* switched) {
  RL_TRY(rl_check_within(call, "device index", call->device.device_id, 0, RL_MAX_DEVICES - 1));
  rl_on_device* on = &code->on[call->device.device_id];
  void *context = on->context, *current = NULL;
  if (!context) {
    RL_TRY(rl_driver(call, "open the device",
                     cuDevicePrimaryCtxRetain(&context, call->device.device_id)));
    on->context = context;
  }
  // A new thread has no context, and another device's may be current.
  RL_TRY(rl_driver(call, "read the context", cuCtxGetCurrent(&current)));
  *switched = current != context;
  return *switched ? rl_driver(call, "switch the context", cuCtxPushCurrent_v2(context)) : 0;
}

static inline int rl_leave(bool switched, int status) {
  void* context;
  if (switched) cuCtxPopCurrent_v2(&context);
  return status;
}

static int rl_launch(rl_call* call, rl_code* code, const rl_job* job) {
  bool switched;
  RL_TRY(rl_enter(call, code, &switched));
  rl_on_device* on = &code->on[call->device.device_id];
  return rl_leave(switched, rl_launch_in_context(call, code->entry, job, on));
}
