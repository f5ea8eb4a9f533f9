"""What a kernelized model is going to be used for."""

from enum import Flag, auto


class Mode(Flag):
    """The modes of Hugging Face `kernels`. Ridgeline's own layers serve all of them."""

    FALLBACK = auto()
    TRAINING = auto()
    INFERENCE = auto()
    TORCH_COMPILE = auto()
