// The frame of a generated launcher; RL_PARAMS and a back end's header come before it.
//
// One compiled launcher serves every kernel with a signature of the same form. Its export,
// `bind(owner, signature, entry, *table)`, returns the TVM-FFI function for one of them.
// The table holds what may differ: where each parameter is among the arguments, the dtypes,
// and the numbers in the launch geometry.
#pragma once
#include <stdlib.h>
#include <string.h>

typedef struct {
  rl_code code;
  char *owner, *signature;
  int64_t table[];
} rl_bound;

// The generated part.
static int rl_run(rl_call* call, rl_code* code, const int64_t* table, const TVMFFIAny* args);

static inline uint64_t rl_mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 32;
}

// A hash of all that a plan depends on: the arguments' kinds, and the arrays' layouts.
static int64_t rl_fingerprint(const TVMFFIAny* args, int count) {
  uint64_t hash = 0;
  for (const TVMFFIAny* any = args; any < args + count; ++any) {
    hash = rl_mix(hash, any->type_index);
    const DLTensor* array = rl_array_in(any);
    if (!array) continue;
    hash = rl_mix(hash, array->dtype.code | array->dtype.bits << 8 | array->dtype.lanes << 16);
    hash = rl_mix(rl_mix(hash, array->device.device_type), array->device.device_id);
    hash =
        rl_mix(rl_mix(hash, array->ndim), ((uintptr_t)array->data + array->byte_offset) % 16 == 0);
    for (int axis = 0; axis < array->ndim; ++axis)
      hash = rl_mix(rl_mix(hash, array->shape[axis]), array->strides ? array->strides[axis] : 0);
  }
  return hash;
}

// Returns the fingerprint. Given one as an extra argument, it runs only if they match, and
// otherwise returns None.
static int rl_invoke(void* handle, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  rl_bound* bound = handle;
  rl_call call = {bound->owner, bound->signature, {RL_DEVICE_TYPE, 0}};
  if (count != RL_PARAMS && count != RL_PARAMS + 1)
    return rl_refuse(&call, RL_TYPE_ERROR, "expected %d arguments, got %d", RL_PARAMS, count);
  int64_t fingerprint = rl_fingerprint(args, RL_PARAMS);
  if (count > RL_PARAMS && args[RL_PARAMS].v_int64 != fingerprint) return 0;
  RL_TRY(rl_run(&call, &bound->code, bound->table, args));
  result->type_index = kTVMFFIInt;
  result->v_int64 = fingerprint;
  return 0;
}

static void rl_release(void* handle) {
  free(((rl_bound*)handle)->owner);
  free(((rl_bound*)handle)->signature);
  free(handle);
}

TVM_FFI_DLL_EXPORT int __tvm_ffi_bind(void* handle, const TVMFFIAny* args, int32_t count,
                                      TVMFFIAny* result) {
  enum { OWNER, SIGNATURE, ENTRY, TABLE };
  rl_bound* bound = calloc(1, sizeof(rl_bound) + (count - TABLE) * sizeof(int64_t));
  if (!bound || !(bound->owner = strdup(rl_bytes(&args[OWNER]).data)) ||
      !(bound->signature = strdup(rl_bytes(&args[SIGNATURE]).data))) {
    if (bound) rl_release(bound);
    TVMFFIErrorSetRaisedFromCStr("MemoryError", "no memory for the launcher");
    return -1;
  }
  bound->code.entry = args[ENTRY].v_ptr;
  for (int index = TABLE; index < count; ++index) bound->table[index - TABLE] = args[index].v_int64;
  if (TVMFFIFunctionCreate(bound, rl_invoke, rl_release, (TVMFFIObjectHandle*)&result->v_obj)) {
    rl_release(bound);
    return -1;
  }
  result->type_index = kTVMFFIFunction;
  return 0;
}
