"""The ops that `ridgeline bench` knows: shapes, inputs, references and contenders."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from .. import ops
from ..accuracy import Reference, references

Function: TypeAlias = Callable[..., Tensor]
Shape: TypeAlias = tuple[int, int]

OURS = "ridgeline"
CONTENDERS = (OURS, "eager", "compile", "liger", "quack")
_PACKAGES = {"liger": "liger_kernel", "quack": "quack"}
_EPS = 1e-6


@dataclass(frozen=True)
class Suite:
    gpu_shapes: tuple[Shape, ...]
    cpu_shapes: tuple[Shape, ...]
    matrices: int  # inputs of the case's shape
    has_weight: bool
    output_share: float  # the output's width over an input's
    reference: Callable[..., list[Reference]]
    functions: Mapping[str, Function]

    def elements_moved(self, shape: Shape, backward: bool) -> float:
        """The fewest: the backward reads the inputs and dy, and writes the inputs' gradients."""
        forward = self.matrices + self.output_share
        return shape[0] * shape[1] * (forward + backward * (forward + self.matrices))

    def contender(self, name: str, device: torch.device) -> Function | None:
        """Nothing if it is not installed, or has no such op on this device."""
        if name == "compile":
            torch.compiler.reset()  # each shape gets its own best code
            return torch.compile(self.functions["eager"], dynamic=False, fullgraph=True)
        if name in _PACKAGES and not (device.type == "cuda" and find_spec(_PACKAGES[name])):
            return None
        return self.functions.get(name)


def _liger_rms_norm(x: Tensor, weight: Tensor) -> Any:
    from liger_kernel.transformers.functional import liger_rms_norm

    return liger_rms_norm(x, weight, _EPS, in_place=False)


def _liger_swiglu(gate: Tensor, up: Tensor) -> Any:
    from liger_kernel.transformers.functional import liger_swiglu

    if gate.requires_grad:
        raise NotImplementedError("its backward overwrites its inputs, so it cannot be repeated")
    return liger_swiglu(gate, up)


def _quack_rms_norm(x: Tensor, weight: Tensor) -> Any:
    from quack import rmsnorm

    return rmsnorm(x, weight, eps=_EPS)


def _eager_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


SUITES = {
    "rms_norm": Suite(
        gpu_shapes=(
            *((1, 4096), (64, 4096), (2048, 4096), (32768, 1024), (32768, 4096), (16384, 8192)),
            *((4096, 32768), (4096, 50257), (2048, 131072)),
        ),
        cpu_shapes=((1, 4096), (512, 1024), (4096, 4096)),
        matrices=1,
        has_weight=True,
        output_share=1,
        reference=references.rms_norm,
        functions={
            OURS: ops.rms_norm,
            "eager": lambda x, weight: functional.rms_norm(x, weight.shape, weight, _EPS),
            "liger": _liger_rms_norm,
            "quack": _quack_rms_norm,
        },
    ),
    "silu_and_mul": Suite(
        gpu_shapes=((8192, 2048), (16384, 4096), (32768, 8192)),
        cpu_shapes=((512, 2048), (4096, 4096)),
        matrices=1,
        has_weight=False,
        output_share=0.5,
        reference=references.silu_and_mul,
        functions={OURS: ops.silu_and_mul, "eager": lambda x: _eager_swiglu(*x.chunk(2, -1))},
    ),
    "swiglu": Suite(
        gpu_shapes=((8192, 1024), (16384, 2048), (32768, 4096)),
        cpu_shapes=((512, 1024), (4096, 2048)),
        matrices=2,
        has_weight=False,
        output_share=1,
        reference=references.swiglu,
        functions={OURS: ops.swiglu, "eager": _eager_swiglu, "liger": _liger_swiglu},
    ),
}
