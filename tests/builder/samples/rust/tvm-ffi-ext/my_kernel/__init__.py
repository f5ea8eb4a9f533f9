from ._ops import ops


def scale(x):
    ops.scale(x)
    return x
