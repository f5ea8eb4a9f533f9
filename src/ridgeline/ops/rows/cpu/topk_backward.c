// Puts each gradient at its index, in rows of zeros.
void topk_backward(const X* dvalues, const T* indices, X* dx, int64_t count, int64_t k,
                   int64_t width) {
  for (int64_t at = 0; at < count; ++at)
    if (indices[at] >= 0 && indices[at] < width) dx[at / k * width + indices[at]] = dvalues[at];
}
