"""Convolution and its gradients, as products whose image is unfolded while it is loaded."""
