// Compiles only if the launcher's own structs and enums are those of cuda.h.
#include <cuda.h>

// Our prototypes spell handles as void*, so they need other names here.
#define cuCtxGetCurrent our_cuCtxGetCurrent
#define cuCtxGetDevice our_cuCtxGetDevice
#define cuCtxPopCurrent_v2 our_cuCtxPopCurrent_v2
#define cuCtxPushCurrent_v2 our_cuCtxPushCurrent_v2
#define cuDeviceGetAttribute our_cuDeviceGetAttribute
#define cuDevicePrimaryCtxRetain our_cuDevicePrimaryCtxRetain
#define cuFuncGetAttribute our_cuFuncGetAttribute
#define cuFuncSetAttribute our_cuFuncSetAttribute
#define cuGetErrorString our_cuGetErrorString
#define cuKernelGetFunction our_cuKernelGetFunction
#define cuLaunchKernelEx our_cuLaunchKernelEx
#define cuMemsetD8Async our_cuMemsetD8Async
#define cuTensorMapEncodeTiled our_cuTensorMapEncodeTiled
#define cuTensorMapEncodeIm2col our_cuTensorMapEncodeIm2col
#include "ridgeline/tensor_map.h"

#define SAME(ours, theirs) _Static_assert((int)(ours) == (int)(theirs), #ours)
#define SAME_FIELD(ours, theirs) \
  SAME(offsetof(rl_cu_config, ours), offsetof(CUlaunchConfig, theirs))

SAME(sizeof(rl_cu_attribute), sizeof(CUlaunchAttribute));
SAME(offsetof(rl_cu_attribute, value), offsetof(CUlaunchAttribute, value));
SAME(sizeof(rl_cu_config), sizeof(CUlaunchConfig));
SAME_FIELD(block, blockDimX);
SAME_FIELD(shared_bytes, sharedMemBytes);
SAME_FIELD(stream, hStream);
SAME_FIELD(attributes, attrs);
SAME_FIELD(attribute_count, numAttrs);
SAME(16 * sizeof(rl_value), sizeof(CUtensorMap));

SAME(RL_LAUNCH_CLUSTER, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
SAME(RL_LAUNCH_PDL, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
SAME(RL_DEVICE_MAX_SHARED, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
SAME(RL_NOT_INITIALIZED, CUDA_ERROR_NOT_INITIALIZED);
SAME(RL_MAX_THREADS, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
SAME(RL_STATIC_SHARED, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
SAME(RL_MAX_DYNAMIC_SHARED, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
SAME(RL_LARGE_CLUSTERS, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED);
SAME(912, CUDA_ERROR_INVALID_CLUSTER_SIZE);  // system/clusters.py has the same structs, too
SAME(RL_PROMOTE_128_BYTES, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
SAME(RL_PROMOTE_256_BYTES, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
SAME(RL_MAP_TFLOAT32, CU_TENSOR_MAP_DATA_TYPE_TFLOAT32);

// These are worked out as logarithms. That fails for elements of 8 bytes, which TMA never gets.
SAME(__builtin_ctz(4), CU_TENSOR_MAP_DATA_TYPE_UINT32);
SAME(__builtin_ctz(128 / RL_LINE_ALIGNMENT), CU_TENSOR_MAP_SWIZZLE_128B);
