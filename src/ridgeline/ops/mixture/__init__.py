"""A mixture of experts: grouped GEMMs, and the small kernels that route their rows."""
