"""The fused parts of a transformer, for PyTorch. They take tensors and records, never modules."""

from .activations import ACTIVATIONS, gated_activation
from .backward import takes_own_backward
from .formats import FourBits
from .linear import Adapter, Format, Linear, product_dtype
from .loss import PendingLogits, linear_loss
from .mlp import activated_linear, gated_mlp
from .norms import KERNEL_DTYPES, Norm, add_norm, can_add, norm, norm_beside_input
from .products import FEWEST_RESULTS, is_tuned, pays_to_fuse
from .projections import projected
from .rope import rotate, rotated_heads

__all__ = [
    "ACTIVATIONS",
    "FEWEST_RESULTS",
    "KERNEL_DTYPES",
    "Adapter",
    "Format",
    "FourBits",
    "Linear",
    "Norm",
    "PendingLogits",
    "activated_linear",
    "add_norm",
    "can_add",
    "gated_activation",
    "gated_mlp",
    "is_tuned",
    "linear_loss",
    "norm",
    "norm_beside_input",
    "pays_to_fuse",
    "product_dtype",
    "projected",
    "rotate",
    "rotated_heads",
    "takes_own_backward",
]
