"""Which GPUs the kernels run on. A model may be moved to another after `kernelize`."""

import torch

from ..arrays.opaque import constant
from ..system import cuda
from ..system.targets import OLDEST_GPU


@constant
def obstacle_on(gpu: torch.device) -> str | None:
    """Why the kernels cannot run there. PyTorch calls AMD's GPUs "cuda" too."""
    if torch.version.hip:
        return "the kernels need an NVIDIA GPU"
    if (capability := cuda.gpu(gpu.index).capability) < OLDEST_GPU:
        return f"the kernels need sm_{OLDEST_GPU} or later, got sm_{capability}"
    return None
