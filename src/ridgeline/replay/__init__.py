"""A layer as one node of autograd, which replays the launches that were traced on an earlier call.

The same kernels run in the same order. What goes is the Python that chooses them, and autograd's
work between them, which is most of a small step's time.
"""
