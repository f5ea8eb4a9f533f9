// The reductions. A mean is a sum until it is finished.
#pragma once

struct Sum {
  static float identity() { return 0; }
  static float merge(float a, float b) { return a + b; }
};
struct Max {
  static float identity() { return __int_as_float(0xff800000); }
  static float merge(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
};
struct Min {
  static float identity() { return __int_as_float(0x7f800000); }
  static float merge(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
};
