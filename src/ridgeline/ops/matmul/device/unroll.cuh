// It goes before a loop, on the same line.
#pragma once

#define UNROLL _Pragma("unroll")
