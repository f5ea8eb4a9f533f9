// The stand-in driver, which also tells which cubin was loaded and which stream was launched on.
#define cuLibraryLoadData untold_load
#define cuLaunchKernelEx untold_launch
#define cuDeviceGetAttribute untold_attribute
#include "../jit/fake_driver.c"
#undef cuLibraryLoadData
#undef cuLaunchKernelEx
#undef cuDeviceGetAttribute

long loaded_capability, launch_stream, launches;

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  untold_attribute(value, attribute, device);
  if (attribute == 97) *value = setting("FAKE_SHARED_KIB", 227) * 1024;
  return 0;
}
int cuLibraryLoadData(long* library, const unsigned char* elf) {
  loaded_capability = elf[8] < 8 ? elf[48] : elf[49];  // in e_flags, by the ABI's version
  return 0;
}
int cuLaunchKernelEx(const int* config, long function) {
  ++launches;
  launch_stream = ((const long*)config)[4];
  return untold_launch(config, function);
}
