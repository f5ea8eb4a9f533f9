"""The built-in ops. Each is written once, with no framework in it."""

from .conv.api import conv2d, conv2d_dgrad, conv2d_wgrad
from .linear_loss.divergence import linear_divergence
from .linear_loss.log_probs import linear_log_probs
from .linear_loss.op import linear_cross_entropy
from .matmul.config import GemmConfig
from .matmul.frontend.api import gemm, grouped_gemm, linear, split_k_reduce
from .mixture.api import moe
from .rows.gated import geglu, gelu_and_mul, silu_and_mul, swiglu
from .rows.loss import cross_entropy
from .rows.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from .rows.rotary import rotary
from .rows.softmax import log_softmax, softmax
from .rows.topk import topk
from .sampling.op import sample
from .sdpa.api import attention

__all__ = [
    "GemmConfig",
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "conv2d",
    "conv2d_dgrad",
    "conv2d_wgrad",
    "cross_entropy",
    "geglu",
    "gelu_and_mul",
    "gemm",
    "grouped_gemm",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_log_probs",
    "log_softmax",
    "moe",
    "rms_norm",
    "rotary",
    "sample",
    "silu_and_mul",
    "softmax",
    "split_k_reduce",
    "swiglu",
    "topk",
]
