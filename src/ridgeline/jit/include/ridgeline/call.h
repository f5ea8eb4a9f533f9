// The state of one launcher call, how it refuses, and its integer arithmetic.
#pragma once
#include <stdarg.h>
#include <stdio.h>
#include <tvm/ffi/c_api.h>

#include "ridgeline/types.h"

#define RL_TYPE_ERROR "ArgumentTypeError"
#define RL_VALUE_ERROR "ArgumentValueError"
#define RL_LAUNCH_ERROR "LaunchError"

// Functions here return 0, or -1 with an error raised.
#define RL_TRY(call) \
  if (call) return -1

typedef struct {
  const char* owner;  // the copy of Ridgeline whose error types are raised
  const char* signature;
  DLDevice device;
  const char* first_tensor;  // the argument that settled the device
  bool bad_arithmetic;       // an expression overflowed or divided by zero
} rl_call;

// One argument of the C function. A narrower type lies in the low bytes.
typedef union {
  int64_t integer;
  double float64;
  float float32;
  void* pointer;
} rl_value;

typedef struct {
  int64_t value;
  const char* source;  // where it was bound, or NULL
  const char* name;
  DLDataType dtype;
  int64_t divisibility;
} rl_var;

__attribute__((cold, noinline, format(printf, 3, 4))) static int rl_refuse(const rl_call* call,
                                                                           const char* kind,
                                                                           const char* format,
                                                                           ...) {
  char problem[1024], type[320];
  va_list values;
  va_start(values, format);
  vsnprintf(problem, sizeof problem, format, values);
  va_end(values);
  const char* parts[] = {call->signature, ": ", problem};
  snprintf(type, sizeof type, "%s.%s", call->owner, kind);
  TVMFFIErrorSetRaisedFromCStrParts(type, parts, 3);
  return -1;
}

// The bytes of a str or bytes value. They are followed by a zero.
static TVMFFIByteArray rl_bytes(const TVMFFIAny* any) {
  if (any->type_index == kTVMFFISmallStr || any->type_index == kTVMFFISmallBytes)
    return (TVMFFIByteArray){any->v_bytes, any->small_str_len};
  return *(const TVMFFIByteArray*)(any->v_obj + 1);
}

typedef struct {
  char text[32];
} rl_name;

static rl_name rl_dtype_name(DLDataType dtype) {
  rl_name name = {"an unknown dtype"};
  TVMFFIAny text = {0};
  if (TVMFFIDataTypeToString(&dtype, &text)) return name;
  snprintf(name.text, sizeof name.text, "%.*s", (int)rl_bytes(&text).size, rl_bytes(&text).data);
  if (text.type_index >= kTVMFFIStaticObjectBegin) TVMFFIObjectDecRef(text.v_obj);
  return name;
}

// A dtype travels in the launcher's table as one integer.
static inline DLDataType rl_dtype(int64_t packed) {
  return (DLDataType){(uint8_t)packed, (uint8_t)(packed >> 8), (uint16_t)(packed >> 16)};
}

static int rl_check_arithmetic(const rl_call* call, const char* what) {
  if (!call->bad_arithmetic) return 0;
  return rl_refuse(call, RL_VALUE_ERROR,
                   "%s: expected a value that fits int64, got an overflow or a division by zero",
                   what);
}

static int rl_check_range(const rl_call* call, const char* what, int64_t value, DLDataType dtype) {
  RL_TRY(rl_check_arithmetic(call, what));
  bool fits = dtype.code == kDLUInt ? value >= 0 && (dtype.bits == 64 || value >> dtype.bits == 0)
                                    : value >> (dtype.bits - 1) == (value < 0 ? -1 : 0);
  if (fits) return 0;
  return rl_refuse(call, RL_VALUE_ERROR, "%s: expected a value that fits %s, got %ld", what,
                   rl_dtype_name(dtype).text, value);
}

// `expression` is the text that `expected` came from, or NULL for a plain number.
static int rl_expect(const rl_call* call, const char* what, int64_t value, int64_t expected,
                     const char* expression) {
  RL_TRY(rl_check_arithmetic(call, what));
  if (value == expected) return 0;
  if (!expression)
    return rl_refuse(call, RL_VALUE_ERROR, "%s: expected %ld, got %ld", what, expected, value);
  return rl_refuse(call, RL_VALUE_ERROR, "%s: expected %ld (%s), got %ld", what, expected,
                   expression, value);
}

// Binds `var` to `value * factor`, or compares if it is bound. The factor is 2 for fp4 pairs.
static int rl_bind(const rl_call* call, rl_var* var, const char* what, int64_t value, int factor) {
  if (var->source) {
    if (var->value == value * factor) return 0;
    if (var->value % factor)
      return rl_refuse(call, RL_VALUE_ERROR, "%s: expected an even %s for %s, got %ld", var->source,
                       var->name, what, var->value);
    return rl_refuse(call, RL_VALUE_ERROR, "%s: expected %ld (%s%s, from %s), got %ld", what,
                     var->value / factor, var->name, factor == 2 ? " // 2" : "", var->source,
                     value);
  }
  RL_TRY(rl_check_range(call, what, value * factor, var->dtype));
  if (var->divisibility > 1 && value * factor % var->divisibility)
    return rl_refuse(call, RL_VALUE_ERROR, "%s: expected a multiple of %ld, got %ld", what,
                     var->divisibility / factor, value);
  var->value = value * factor;
  var->source = what;
  return 0;
}

// The upper half of uint64 can be passed on, but not computed with.
static inline int64_t rl_operand(rl_call* call, const rl_var* var) {
  call->bad_arithmetic |= var->dtype.code == kDLUInt && var->value < 0;
  return var->value;
}

#define RL_CHECKED(name, builtin)                                          \
  static inline int64_t name(rl_call* call, int64_t left, int64_t right) { \
    int64_t result;                                                        \
    call->bad_arithmetic |= builtin(left, right, &result);                 \
    return result;                                                         \
  }
RL_CHECKED(rl_add, __builtin_add_overflow)
RL_CHECKED(rl_subtract, __builtin_sub_overflow)
RL_CHECKED(rl_multiply, __builtin_mul_overflow)

static inline int64_t rl_floor_div(rl_call* call, int64_t left, int64_t right) {
  if (right == 0 || (right == -1 && left == INT64_MIN)) return call->bad_arithmetic = true;
  return left / right - (left % right != 0 && (left < 0) != (right < 0));
}

static inline int64_t rl_modulo(rl_call* call, int64_t left, int64_t right) {
  if (right == 0) return call->bad_arithmetic = true;
  int64_t rest = right == -1 ? 0 : left % right;
  return rest != 0 && (rest < 0) != (right < 0) ? rest + right : rest;
}

static inline int64_t rl_ceil_div(rl_call* call, int64_t left, int64_t right) {
  return rl_floor_div(call, left, right) + (rl_modulo(call, left, right) != 0);
}

static inline int64_t rl_minimum(rl_call* call, int64_t left, int64_t right) {
  return left < right ? left : right;
}

static inline int64_t rl_maximum(rl_call* call, int64_t left, int64_t right) {
  return left > right ? left : right;
}
