"""[torch] and [tvm-ffi] projects: C++ and CUDA sources, through ninja and the compilers."""
