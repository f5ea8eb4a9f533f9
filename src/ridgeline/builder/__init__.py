"""For authors: build, check, publish and pack kernels."""
