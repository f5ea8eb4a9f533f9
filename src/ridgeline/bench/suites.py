"""The ops that `ridgeline bench` knows: shapes, inputs, references and contenders."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from .. import ops
from ..accuracy import Reference, references
from . import peers

Function: TypeAlias = Callable[..., Any]
Shape: TypeAlias = tuple[int, int]
# "matrix" has the case's shape, and so has "heads", cut into heads. Only those two and "weight"
# get a gradient. "half" is a matrix of half the width.
Kind: TypeAlias = Literal["matrix", "half", "weight", "targets", "loss", "heads", "table"]

OURS = "ridgeline"
CONTENDERS = (OURS, "eager", "compile", "liger", "quack")
_PACKAGES = {"liger": "liger_kernel", "quack": "quack"}
_WIDEST_HEAD = 128


def shape_of(kind: Kind, shape: Shape) -> tuple[int, ...]:
    rows, width = shape
    head = math.gcd(width, _WIDEST_HEAD)
    return {
        "matrix": shape,
        "half": (rows, width // 2),
        "weight": (width,),
        "targets": (rows,),
        "loss": (),
        "heads": (rows, width // head, head),
        "table": (rows, 1, head // 2),
    }[kind]


@dataclass(frozen=True)
class Suite:
    inputs: Sequence[Kind]
    outputs: Sequence[Kind]
    matrices_moved: tuple[float, float]  # the fewest, by the forward and by the backward
    gpu_shapes: tuple[Shape, ...]
    reference: Callable[..., list[Reference]]
    functions: Mapping[str, Function]
    cpu_shapes: tuple[Shape, ...] = ((512, 1024), (4096, 4096))

    @property
    def needs_even_width(self) -> bool:
        return bool({"half", "heads"} & {*self.outputs})

    def elements_moved(self, shape: Shape, backward: bool) -> float:
        return shape[0] * shape[1] * sum(self.matrices_moved[: 1 + backward])

    def contender(self, name: str, device: torch.device) -> Function | None:
        """Nothing if it is not installed, or has no such op on this device."""
        if name == "compile":
            torch.compiler.reset()  # each shape gets its own best code
            return torch.compile(self.functions["eager"], dynamic=False, fullgraph=True)
        if name in _PACKAGES and not (device.type == "cuda" and find_spec(_PACKAGES[name])):
            return None
        return self.functions.get(name)


def _suite(
    op: str, *fields: Any, options: Mapping[str, Any] = {}, **more: Any
) -> tuple[str, Suite]:
    ours: Callable[..., Tensor] = getattr(ops, op)
    functions = {OURS: partial(ours, **options) if options else ours, **peers.BY_OP[op]}
    reference = partial(getattr(references, op), **options)
    inputs, outputs, moved, shapes = fields
    return op, Suite(inputs, outputs, moved, shapes, reference, functions, **more)


_ROW_SHAPES = (
    *((1, 4096), (64, 4096), (2048, 4096), (32768, 1024), (32768, 4096), (16384, 8192)),
    *((4096, 32768), (4096, 50257), (2048, 131072)),
)
_FEWER_SHAPES = ((32768, 1024), (32768, 4096), (4096, 32768), (4096, 50257))
_VOCABULARIES = ((8192, 32000), (4096, 50257), (4096, 128256), (2048, 262144))
_HALVES = ((8192, 2048), (16384, 4096), (32768, 8192))
_PAIRS = ((8192, 1024), (16384, 2048), (32768, 4096))
_ONE, _TWO = ["matrix"], ["matrix", "matrix"]
_AFFINE = ["weight", "weight"]

SUITES = dict(
    [
        _suite(
            "rms_norm",
            *([*_ONE, "weight"], _ONE, (2, 3), _ROW_SHAPES),
            cpu_shapes=((1, 4096), (512, 1024), (4096, 4096)),
        ),
        _suite("layer_norm", [*_ONE, *_AFFINE], _ONE, (2, 3), _FEWER_SHAPES),
        # Both inputs get one gradient.
        _suite("add_rms_norm", [*_TWO, "weight"], _TWO, (4, 4), _FEWER_SHAPES),
        _suite("add_layer_norm", [*_TWO, *_AFFINE], _TWO, (4, 4), _FEWER_SHAPES),
        _suite("softmax", _ONE, _ONE, (2, 3), _ROW_SHAPES),
        _suite("log_softmax", _ONE, _ONE, (2, 3), _FEWER_SHAPES),
        # The incoming gradient is not known in the forward, so the backward reads again.
        _suite("cross_entropy", [*_ONE, "targets"], ["loss"], (1, 2), _VOCABULARIES),
        _suite("rotary", ["heads", "table", "table"], ["heads"], (2, 2), _ROW_SHAPES[2:6:2]),
        _suite(
            "silu_and_mul",
            _ONE,
            ["half"],
            (1.5, 2.5),
            _HALVES,
            cpu_shapes=((512, 2048), (4096, 4096)),
        ),
        _suite("gelu_and_mul", _ONE, ["half"], (1.5, 2.5), _HALVES[1:]),
        _suite("swiglu", _TWO, _ONE, (3, 5), _PAIRS, cpu_shapes=((512, 1024), (4096, 2048))),
        _suite("geglu", _TWO, _ONE, (3, 5), _PAIRS[1:], options={"approximate": "tanh"}),
    ]
)
