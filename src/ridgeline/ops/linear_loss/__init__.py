"""`linear_cross_entropy`: a loss over chunks of tokens, made of the GEMM and the row ops."""
