"""Losses that start from a model's last linear layer, as plans over the GEMM and the row ops."""
