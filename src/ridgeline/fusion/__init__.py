"""Epilogues: Python functions that are traced into graphs, differentiated and written as CUDA."""
