"""Scaled dot-product attention: the op, its plans for a GPU, and its formula for a CPU."""
