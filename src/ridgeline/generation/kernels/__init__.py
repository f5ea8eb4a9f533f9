"""The fused steps of decoding. Each has a kernel for 16-bit tensors on a GPU, and a formula."""
