"""The products that `ridgeline bench gemm` knows: inputs, contenders and references."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, TypeAlias
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional

from .. import math as fused
from .. import ops, settings
from ..accuracy import Reference, check_close, random_rows, references
from ..fusion.once import epilogue
from ..ops.matmul.config import GemmConfig
from ..ops.matmul.planning import heuristics
from ..ops.matmul.planning.cost_model import Workload
from ..ops.matmul.planning.traits import OperandTraits
from ..system.cuda import Gpu
from .machine import input_sets
from .suites import OURS

Shape: TypeAlias = tuple[int, int, int]
# Whether A and B are stored transposed: a Linear's forward, and its two gradients.
Layout: TypeAlias = Literal["nt", "nn", "tn"]
TypeKind: TypeAlias = Literal["float8", "int8", "tf32", "3xtf32", "float32", "float64"]
ConvKind: TypeAlias = Literal["forward", "dgrad", "wgrad", "bias_residual_relu"]
FusedKind: TypeAlias = Literal["bias_gelu_tanh", "bias_gelu", "swiglu"]
Kind: TypeAlias = Literal["gemm", "portable"] | FusedKind | TypeKind | ConvKind

LAYOUTS: tuple[Layout, ...] = ("nt", "nn", "tn")
LARGE = (
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (4096, 14336, 4096),
    (4096, 4096, 14336),
    (8192, 4096, 1024),
    (4096, 28672, 4096),
)
SMALL = (*((m, n, 4096) for m in (1, 16, 128) for n in (4096, 14336)), (1024, 1024, 1024))
UNALIGNED = (4096, 50257, 768)
FUSED = (*LARGE[-2:], (16, 4096, 4096))

_CHECKED_AT_ONCE = 2**24  # elements


@epilogue
def swiglu(gate: Any, up: Any) -> Any:
    return fused.silu(gate) * up


def _eager_swiglu(a: Tensor, b: Tensor, *_: Tensor) -> Tensor:
    gate, up = (a @ b).chunk(2, -1)
    return functional.silu(gate) * up


def _portable(a: Tensor, b: Tensor) -> Any:
    with patch.dict("os.environ", RIDGELINE_PORTABLE="1"):
        return ops.gemm(a, b, split_k=1)  # which also keeps its plan apart from the usual one


def _with_gelu(approximate: str) -> dict[str, Callable[..., Any]]:
    activation = "gelu_tanh" if approximate == "tanh" else "gelu"
    return {
        OURS: lambda a, b, bias: ops.gemm(a, b, bias=bias, activation=activation),
        "eager": lambda a, b, bias: functional.gelu(
            torch.addmm(bias, a, b), approximate=approximate
        ),
    }


_CONTENDERS: dict[str, dict[str, Callable[..., Any]]] = {
    "gemm": {OURS: ops.gemm, "eager": torch.matmul},
    "portable": {OURS: _portable, "eager": torch.matmul},
    "bias_gelu": _with_gelu("none"),
    "bias_gelu_tanh": {
        **_with_gelu("tanh"),
        "cublaslt": lambda a, b, bias: torch._addmm_activation(bias, a, b, use_gelu=True),
    },
    "swiglu": {
        OURS: lambda a, _, *halves: ops.gemm(a, halves, epilogue=swiglu),
        "eager": _eager_swiglu,
    },
}


@dataclass(frozen=True)
class GemmCase:
    """With "swiglu", N counts both halves."""

    kind: Kind
    shape: Shape
    layout: Layout
    dtype: torch.dtype
    device: torch.device

    is_captured: ClassVar[bool] = True  # in a CUDA graph, to be timed

    def __str__(self) -> str:
        name, layout, shape = self.label
        return f"{name} {layout} {' x '.join(map(str, shape))}"

    @property
    def label(self) -> tuple[str, str, Sequence[int]]:
        """The op, the layout and the shape, as a report gives them."""
        return self.name, self.layout, self.shape

    @property
    def contenders(self) -> dict[str, Callable[..., Any]]:
        return _CONTENDERS[self.kind]

    @property
    def name(self) -> str:
        return self.kind

    @property
    def units(self) -> str:
        """Cases that use the same arithmetic units share their best rate as a limit."""
        return ""

    @property
    def workload(self) -> Workload:
        sides = OperandTraits(1, self.layout == "tn"), OperandTraits(1, self.layout != "nt")
        return Workload(1, *self.shape, *sides)

    def configs(self, gpu: Gpu) -> list[GemmConfig]:
        """Those that the op would consider."""
        return heuristics.candidates(self.workload, gpu, None, settings.portable())

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.shape)

    @property
    def bytes_moved(self) -> int:
        m, n, k = self.shape
        return ((m + n) * k + m * n // (1 + (self.kind == "swiglu"))) * self.dtype.itemsize

    @property
    def bytes_read(self) -> int:
        m, n, k = self.shape
        return (m + n) * k * self.dtype.itemsize

    def inputs(self, scales: tuple[float, float] = (1, 1)) -> list[Tensor]:
        """`scales` are those of A's rows. B is scaled as weights are."""
        (m, n, k), draw = self.shape, partial(random_rows, dtype=self.dtype, device=self.device)
        a, b = draw((m, k), scales=scales), draw((n, k), scales=(k**-0.5, k**-0.5)).T
        bias = [draw((n,), scales=(1, 1))] if self.kind.startswith("bias") else []
        b = b if self.layout == "nt" else b.contiguous()
        halves = b.chunk(2, -1) if self.kind == "swiglu" else ()
        return [a.T.contiguous().T if self.layout == "tn" else a, b, *bias, *halves]

    def input_sets(self) -> list[list[Tensor]]:
        """Enough to outgrow the cache, so that each call reads from memory."""
        if self.device.type != "cuda":  # where arithmetic, not memory, bounds a GEMM
            return [self.inputs()]
        return input_sets(self.inputs, self.bytes_read, self.device, gpu_calls=4)

    def _reference(self, a: Tensor, b: Tensor, *more: Tensor) -> Reference:
        value, terms, magnitude, _ = references.matmul(a, b)
        assert magnitude is not None
        if self.kind.startswith("bias"):
            activation = fused.gelu_tanh if self.kind == "bias_gelu_tanh" else fused.gelu
            return Reference(activation(value + more[0]), terms, magnitude + more[0].abs())
        if self.kind == "swiglu":
            (gate, up), (of_gate, of_up) = value.chunk(2, -1), magnitude.chunk(2, -1)
            return Reference(swiglu(gate, up), terms, of_gate * up.abs() + gate.abs() * of_up)
        return Reference(value, terms, magnitude)

    def verify(self, function: Callable[..., Any], rounds_between: bool = False) -> None:
        """Raises AccuracyError unless each element is right. A peer may round between steps."""
        a, *others = self.inputs(scales=(1e-3, 1e1 if self.kind == "swiglu" else 1e2))
        function(a, *others).fill_(math.nan)  # the next call is likely to get this memory
        result, step = function(a, *others), max(1, _CHECKED_AT_ONCE // self.shape[1])
        for rows, part in zip(a.split(step), result.split(step), strict=True):
            reference = self._reference(rows, *others)
            check_close(part, reference, str(self), rounds_between=rounds_between)
