"""The ops that `ridgeline bench` knows: shapes, inputs, references and contenders."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any, Literal, TypeAlias

import torch

from .. import ops
from ..accuracy.references import top_values
from .peers import BY_OP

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
    """Of an argument or a result, in a case of (rows, width)."""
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
    """A row op's arguments and results, and the shapes at which it is timed."""

    op: str
    inputs: Sequence[Kind]
    outputs: Sequence[Kind]
    matrices_moved: tuple[float, float]  # the fewest, by the forward and by the backward
    gpu_shapes: tuple[Shape, ...]
    cpu_shapes: tuple[Shape, ...] = ((512, 1024), (4096, 4096))
    options: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def functions(self) -> dict[str, Function]:
        """Each contender's form of the op."""
        ours = partial(top_values, ops.topk) if self.op == "topk" else getattr(ops, self.op)
        return {OURS: partial(ours, **self.options) if self.options else ours, **BY_OP[self.op]}

    @property
    def needs_even_width(self) -> bool:
        return bool({"half", "heads"} & {*self.outputs})

    def contender(self, name: str, device: torch.device) -> Function | None:
        """Nothing if it is not installed, or has no such op on this device."""
        if name == "compile":
            torch.compiler.reset()  # each shape gets its own best code
            return torch.compile(self.functions["eager"], dynamic=False, fullgraph=True)
        if name in _PACKAGES and not (device.type == "cuda" and find_spec(_PACKAGES[name])):
            return None
        return self.functions.get(name)


_ROW_SHAPES = (
    *((1, 4096), (64, 4096), (2048, 4096), (32768, 1024), (32768, 4096), (16384, 8192)),
    *((4096, 32768), (4096, 50257), (2048, 131072)),
)
_FEWER_SHAPES = ((32768, 1024), (32768, 4096), (4096, 32768), (4096, 50257))
_VOCABULARIES = ((8192, 32000), (4096, 50257), (4096, 128256), (2048, 262144))
_HALVES = ((8192, 2048), (16384, 4096), (32768, 8192))
_PAIRS = ((8192, 1024), (16384, 2048), (32768, 4096))
_ONE: list[Kind] = ["matrix"]
_TWO = _ONE * 2

_SUITES = (
    Suite("rms_norm", [*_ONE, "weight"], _ONE, (2, 3), _ROW_SHAPES, ((1, 4096), *Suite.cpu_shapes)),
    Suite("layer_norm", [*_ONE, "weight", "weight"], _ONE, (2, 3), _FEWER_SHAPES),
    # Both inputs get one gradient.
    Suite("add_rms_norm", [*_TWO, "weight"], _TWO, (4, 4), _FEWER_SHAPES),
    Suite("add_layer_norm", [*_TWO, "weight", "weight"], _TWO, (4, 4), _FEWER_SHAPES),
    Suite("softmax", _ONE, _ONE, (2, 3), _ROW_SHAPES),
    Suite("log_softmax", _ONE, _ONE, (2, 3), _FEWER_SHAPES),
    # The incoming gradient is not known in the forward, so the backward reads again.
    Suite("cross_entropy", [*_ONE, "targets"], ["loss"], (1, 2), _VOCABULARIES),
    Suite("rotary", ["heads", "table", "table"], ["heads"], (2, 2), _ROW_SHAPES[2:6:2]),
    Suite("silu_and_mul", _ONE, ["half"], (1.5, 2.5), _HALVES, ((512, 2048), (4096, 4096))),
    Suite("gelu_and_mul", _ONE, ["half"], (1.5, 2.5), _HALVES[1:]),
    Suite("swiglu", _TWO, _ONE, (3, 5), _PAIRS, ((512, 1024), (4096, 2048))),
    Suite("geglu", _TWO, _ONE, (3, 5), _PAIRS[1:], options={"approximate": "tanh"}),
    # Peers break ties in their own ways, so only the values are compared, and no gradient.
    Suite("topk", _ONE, [], (1, 0), ((32768, 128), (64, 128256), (4096, 128256))),
)
SUITES = {suite.op: suite for suite in _SUITES}
