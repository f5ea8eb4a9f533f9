// Puts each gradient at its index, in rows of zeros.
__global__ void topk_backward(const X* dvalues, const T* indices, X* dx, int64_t count, int64_t k,
                              int64_t width) {
  const int64_t at = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (at < count && uint64_t(indices[at]) < width) dx[at / k * width + indices[at]] = dvalues[at];
}
