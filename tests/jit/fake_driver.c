// A stand-in for libcuda with two GPUs, which records what a launcher asks of it.
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static __thread long contexts[8], depth;
long launch_context, launch_attributes, loads, ptx_capability, cluster_queries;

static int setting(const char* name, int usual) {
  return getenv(name) ? atoi(getenv(name)) : usual;
}

// Like the real one, it serves only the process that started it.
static int starter;
static int if_forked(void) { return starter && starter != getpid() ? 3 : 0; }

int cuInit(int flags) {
  if (!starter) starter = getpid();
  return setting("FAKE_INIT_STATUS", if_forked());
}
int cuDriverGetVersion(int* version) {
  *version = setting("FAKE_VERSION", 99000);
  return 0;
}
int cuDeviceGetCount(int* count) {
  *count = 2;
  return 0;
}
int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return if_forked();
}
int cuDeviceGetName(char* name, int size, int device) {
  strcpy(name, "Fake GPU");
  return 0;
}
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75   ? setting("FAKE_MAJOR", 9)
           : attribute == 76 ? setting("FAKE_MINOR", 0)
           : attribute == 16 ? setting("FAKE_SMS", 132)
                             : 100000;
  return 0;
}
int cuDevicePrimaryCtxRetain(long* context, int device) {
  *context = 100 + device;
  return 0;
}
int cuCtxGetCurrent(long* context) {
  *context = contexts[depth];
  return if_forked();
}
int cuCtxGetDevice(int* device) { return depth ? *device = contexts[depth] - 100, 0 : 201; }
int cuCtxPushCurrent_v2(long context) {
  contexts[++depth] = context;
  return 0;
}
int cuCtxPopCurrent_v2(long* context) {
  *context = contexts[depth--];
  return 0;
}
int cuLibraryLoadData(long* library, const char* image) {
  const char* target = strstr(image, ".target sm_");
  ptx_capability = target ? atoi(target + 11) : 0;
  ++loads;
  return 0;
}
int cuLibraryGetKernel(long* kernel) { return 0; }
int cuKernelGetFunction(long* function) {
  *function = contexts[depth];
  return 0;
}
int cuFuncGetAttribute(int* value) {
  *value = 1024;
  return 0;
}
int cuFuncSetAttribute(void) { return 0; }
int cuMemsetD8Async(void) { return 0; }
int cuGetErrorString(int status, const char** text) {
  *text = "fake failure";
  return 0;
}
int cuLaunchKernelEx(const int* config, long function) {
  launch_context = contexts[depth];
  launch_attributes = config[12];
  return function != launch_context ? 400 : setting("FAKE_LAUNCH_STATUS", 0);
}
// Each group has FAKE_GROUP SMs. The config is read as cuda.h lays it out.
int cuOccupancyMaxActiveClusters(int* count, long function, const int* config) {
  const int* attribute = ((const int* const*)config)[5];
  int group = setting("FAKE_GROUP", 16), size = attribute[2];
  ++cluster_queries;
  if (!depth || config[12] != 1 || attribute[0] != 4 || config[0] % size) return 1;
  *count = setting("FAKE_SMS", 132) / group * (group / size);
  return setting("FAKE_CLUSTER_STATUS", size > group ? 912 : 0);
}
