"""What a recipe finds, and what every fused call asks of its tensors before it runs."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor, nn

from ..blocks import KERNEL_DTYPES
from ..blocks.gpus import obstacle_on
from ..errors import RidgelineWarning
from ..nn.autocast import widened_dtype
from ..recording.graph import Node
from ..recording.rewriting import Replacement, replacement
from .patterns import Reader

RMS_NORM, LAYER_NORM = "RMSNorm", "LayerNorm"
SWIGLU_MLP, GEGLU_MLP, GATED_MLP = "SwiGLUMLP", "GeGLUMLP", "GatedMLP"
GELU_MLP, PLAIN_MLP = "GeluMLP", "MLP"
ATTENTION, RESIDUAL, LINEAR_LOSS = "Attention", "Residual", "LinearLoss"
SOFTMAX_ATTENTION, ATTENTION_MASK, PADDING = "SoftmaxAttention", "AttentionMask", "Padding"
EXPERTS = "Experts"
NORMS = (RMS_NORM, LAYER_NORM)
MLPS = (SWIGLU_MLP, GEGLU_MLP, GATED_MLP, GELU_MLP, PLAIN_MLP)
_AROUND_ATTENTION = (SOFTMAX_ATTENTION, ATTENTION_MASK, PADDING)
OF_WHOLE_MODELS = frozenset((ATTENTION_MASK, LINEAR_LOSS, PADDING))
LAYER_NAMES = (LINEAR_LOSS, ATTENTION, RESIDUAL, EXPERTS, *MLPS, *NORMS, *_AROUND_ATTENTION)

_ORDINARY, _STRIDED = (Tensor, nn.Parameter), torch.strided
# The probe's tensors have these leading axes, and a linear layer's input is this narrow.
TOKENS, NARROW = (2, 16), 32


class Draw(Protocol):
    def __call__(self, shape: tuple[int, ...], scales: tuple[float, float] = ...) -> Tensor:
        """Random rows, whose scales cover that range."""


Sample: TypeAlias = dict[Node, Any]  # a value for each operand


def fixed(x: Tensor) -> Tensor:
    """Marks a tensor of a sample that takes no gradient."""
    return nn.Parameter(x, requires_grad=False)


class Fusion(NamedTuple):
    name: str
    replacement: Replacement
    samples: Callable[[Draw], Iterator[Sample]]
    parts: tuple["Fusion", ...] = ()  # the smaller ones that it takes in
    probed: Replacement | None = None  # what `samples` are for, if not `replacement` itself
    # Where it replaces a function that the code looks up: that call, and what it gave.
    look_up: tuple[Node, Any] | None = None
    # With it, that function may be traced too. It gives a record of all that either reads of the
    # module among the operands, and that lacks what would lead a trace into unknown code.
    excerpt: Callable[[nn.Module], Any] | None = None

    @property
    def scopes(self) -> tuple[nn.Module, ...]:
        """The members that hold all of it."""
        together = zip(*(node.scopes for node in self.replacement.nodes), strict=False)
        return tuple(each[0] for each in together if all(x is each[0] for x in each))


def fusion(
    reader: Reader,
    name: str,
    call: tuple[Any, ...],
    outputs: Iterable[Node],
    samples: Callable[[Draw], Iterator[Sample]],
    **more: Any,
) -> Fusion | None:
    """`call` is the function and its operands."""
    found = replacement(reader.graph, call[0], call[1:], *outputs)
    return found and Fusion(name, found, samples, **more)


def warn(message: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(message, RidgelineWarning, stacklevel=1)


def is_ordinary(x: Any) -> bool:
    """Quantised and sharded tensors are subclasses, which have to see their own operations."""
    return type(x) in _ORDINARY


def fit(*tensors: Any) -> bool:
    """Whether the kernels take them, None included. The model may have been moved or cast."""
    for x in tensors:
        if x is None:
            continue
        if type(x) not in _ORDINARY or x.is_nested or x.layout is not _STRIDED:
            return False
        if x.dtype not in KERNEL_DTYPES or not (x.is_cuda or x.is_cpu or x.is_meta):
            cause = f"Ridgeline has no kernel for {x.dtype} on {x.device.type}"
            warn(f"a kernelized layer runs its original code, since {cause}")
            return False
        if x.is_cuda and (obstacle := obstacle_on(x.device)):
            warn(f"a kernelized layer runs its original code, since {obstacle}")
            return False
    return True


def result_dtype(sources: tuple[Any, ...], own: torch.dtype, x: Tensor) -> torch.dtype | None:
    """From what `Formula.dtype` lists, with `own` for its None. None if no kernel writes it."""
    found = None
    dtype: torch.dtype | None
    for source in sources:
        if source is None or isinstance(source, torch.dtype):
            dtype = source or own
        elif (dtype := widened_dtype(source, x) if type(source) is str else source.dtype) is None:
            continue
        if dtype not in KERNEL_DTYPES:
            return None
        found = dtype if found is None or found == dtype else torch.float32
    return found
